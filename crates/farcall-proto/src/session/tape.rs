//! The frames of a session in their final order, from the first byte that the peer has not acknowledged.
//!
//! ```text
//!     acknowledged            written                 end
//! ---------|-------------------|-----------------------|
//!          `-- kept to resend -'`-- still to write ---'
//! ```
//!
//! Headers and small messages are copied onto the tape. A frame of a large message is only named on it.

use std::collections::VecDeque;

use super::MessageId;
use crate::Violation;

/// Dead bytes at the front of the copies are not worth moving the rest for until there are so many.
const WORTH_MOVING: usize = 64 << 10;
/// An idle tape keeps room for this many copied bytes.
const IDLE_CAPACITY: usize = 256 << 10;

/// Consecutive bytes of the tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stretch {
    pub length: u64,
    /// The message that they lie in and their offset there, or `None` if they are the next of the copies.
    pub place: Option<(MessageId, u64)>,
}

#[derive(Default)]
struct Stretches(VecDeque<Stretch>);

impl Stretches {
    fn push(&mut self, stretch: Stretch) {
        match self.0.back_mut() {
            Some(last) if last.place.map(|(id, offset)| (id, offset + last.length)) == stretch.place => {
                last.length += stretch.length;
            }
            _ => self.0.push_back(stretch),
        }
    }

    /// Takes at most `most` bytes from the front, where there must be some.
    fn pop(&mut self, most: u64) -> Stretch {
        let first = &mut self.0[0];
        let taken = Stretch { length: first.length.min(most), ..*first };
        first.length -= taken.length;
        if first.length == 0 {
            self.0.pop_front();
        } else if let Some((_, offset)) = &mut first.place {
            *offset += taken.length;
        }
        taken
    }
}

#[derive(Default)]
pub(super) struct Tape {
    kept: Stretches,
    unwritten: Stretches,
    copies: Vec<u8>,
    /// Indices into `copies`.
    first_kept: usize,
    first_unwritten: usize,
    /// Positions in the session's byte stream.
    acknowledged: u64,
    written: u64,
    end: u64,
}

impl Tape {
    pub fn unwritten_size(&self) -> u64 {
        self.end - self.written
    }

    pub fn unacknowledged_size(&self) -> u64 {
        self.end - self.acknowledged
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Makes room to copy `size` bytes, and says whether the system gave it.
    pub fn reserve(&mut self, size: usize) -> bool {
        self.copies.try_reserve(size).is_ok()
    }

    /// Adds whatever `append` appends.
    pub fn copy(&mut self, append: impl FnOnce(&mut Vec<u8>)) {
        let before = self.copies.len();
        append(&mut self.copies);
        self.add(Stretch { length: (self.copies.len() - before) as u64, place: None });
    }

    pub fn add(&mut self, stretch: Stretch) {
        self.end += stretch.length;
        self.unwritten.push(stretch);
    }

    /// What is still to write: each stretch, with its bytes if they are copies.
    pub fn unwritten(&self) -> impl Iterator<Item = (Stretch, &[u8])> {
        let mut copies = &self.copies[self.first_unwritten..];
        self.unwritten.0.iter().map(move |stretch| {
            let (own, later) = copies.split_at(if stretch.place.is_none() { stretch.length as usize } else { 0 });
            copies = later;
            (*stretch, own)
        })
    }

    /// Notes that `count` more bytes were written. `each` sees the message and the end offset of those in place.
    pub fn advance(&mut self, mut count: u64, mut each: impl FnMut(MessageId, u64)) {
        self.written += count;
        while count > 0 {
            let stretch = self.unwritten.pop(count);
            count -= stretch.length;
            match stretch.place {
                Some((id, offset)) => each(id, offset + stretch.length),
                None => self.first_unwritten += stretch.length as usize,
            }
            self.kept.push(stretch);
        }
    }

    /// Drops what lies before `position`. `each` sees the message and the length of what was in place.
    pub fn acknowledge(&mut self, position: u64, mut each: impl FnMut(MessageId, u64)) -> Result<(), Violation> {
        if position > self.written {
            return Err(Violation::Malformed("acknowledgement: it covers bytes that were never sent"));
        }
        while self.acknowledged < position {
            let stretch = self.kept.pop(position - self.acknowledged);
            self.acknowledged += stretch.length;
            match stretch.place {
                Some((id, _)) => each(id, stretch.length),
                None => self.first_kept += stretch.length as usize,
            }
        }
        if self.first_kept == self.copies.len() || self.first_kept >= WORTH_MOVING.max(self.copies.len() / 2) {
            self.copies.drain(..self.first_kept);
            (self.first_kept, self.first_unwritten) = (0, self.first_unwritten - self.first_kept);
        }
        Ok(())
    }

    /// Writes from `position` again, which must be the last that was acknowledged.
    pub fn rewind(&mut self, position: u64) -> Result<(), Violation> {
        if position != self.acknowledged {
            return Err(Violation::Malformed("bookmark: it lies before bytes that were acknowledged"));
        }
        self.kept.0.append(&mut self.unwritten.0);
        std::mem::swap(&mut self.kept, &mut self.unwritten);
        (self.written, self.first_unwritten) = (self.acknowledged, self.first_kept);
        Ok(())
    }

    /// Gives back the memory of a burst that has passed.
    pub fn trim(&mut self) {
        if self.copies.len() < IDLE_CAPACITY {
            self.copies.shrink_to(IDLE_CAPACITY);
        }
    }
}
