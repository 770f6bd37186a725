//! The bytes of one outgoing message, read where they lie.

use std::ops::ControlFlow;
use std::sync::Arc;

use crate::frame::is_sealed;

static ZEROS: [u8; 16 << 10] = [0; 16 << 10];

/// One part of an outgoing message: a sequence of bytes in one or more runs.
pub trait Bytes {
    /// How many bytes there are.
    fn size(&self) -> u64;

    /// How many runs they lie in.
    fn run_count(&self) -> u64;

    /// Whether the sender wants the memory back.
    fn is_borrowed(&self) -> bool;

    /// Shows `each` the bytes from `from` on, a run at a time, until it breaks.
    fn visit<'s>(&'s self, from: u64, each: impl FnMut(&'s [u8]) -> ControlFlow<()>) -> ControlFlow<()>;

    /// Fills `target` with the bytes from `from` on, and returns how many there were.
    fn read_at(&self, from: u64, target: &mut [u8]) -> usize;
}

/// Parts that lie end to end in a message, each with the offset at which it ends.
type Parts<P> = Arc<[(u64, P)]>;

/// The part that holds the byte at `offset` and those after it, each with the offset to read it from.
fn parts_from<P: Bytes>(parts: &[(u64, P)], offset: u64) -> impl Iterator<Item = (&P, u64)> {
    let first = parts.partition_point(|(end, _)| *end <= offset);
    parts[first..].iter().map(move |(end, part)| (part, offset.saturating_sub(end - part.size())))
}

fn read_parts<P: Bytes>(parts: &[(u64, P)], offset: u64, mut target: &mut [u8]) {
    for (part, from) in parts_from(parts, offset) {
        if target.is_empty() {
            break;
        }
        let count = part.read_at(from, target);
        target = &mut target[count..];
    }
}

/// A head, the parts, and a seal if the message needs one.
pub(super) struct Body<P> {
    /// The head, and with it the parts of a small message.
    front: Vec<u8>,
    /// `None` once they have been given up. They then read as zeros, and so does the seal.
    parts: Option<Parts<P>>,
    /// Without the seal.
    size: u64,
}

impl<P: Bytes> Body<P> {
    pub fn new(front: Vec<u8>, parts: impl Iterator<Item = P>) -> Self {
        let mut size = front.len() as u64;
        let place = |part: P| {
            size += part.size();
            (size, part)
        };
        let parts = Some(parts.map(place).collect());
        Self { front, parts, size }
    }

    /// Bytes on the wire, without frame headers.
    pub fn length(&self) -> u64 {
        self.size + u64::from(is_sealed(self.size))
    }

    pub fn give_up_parts(&mut self) {
        self.parts = None;
    }

    /// Shows `each` the bytes from `offset` on, until it breaks.
    pub fn visit<'s>(&'s self, offset: u64, mut each: impl FnMut(&'s [u8]) -> ControlFlow<()>) -> ControlFlow<()> {
        let front_end = self.front.len() as u64;
        if offset < front_end {
            each(&self.front[offset as usize..])?;
        }
        let Some(parts) = &self.parts else {
            loop {
                each(&ZEROS)?;
            }
        };
        for (part, from) in parts_from(parts, offset.max(front_end)) {
            part.visit(from, &mut each)?;
        }
        each(&[1])
    }

    /// Fills `target` with the bytes from `offset` on. It must hold zeros.
    pub fn read(&self, offset: u64, target: &mut [u8]) {
        let front = self.front.get(offset as usize..).unwrap_or_default();
        let count = front.len().min(target.len());
        target[..count].copy_from_slice(&front[..count]);
        if let Some(parts) = &self.parts {
            read_parts(parts, offset + count as u64, &mut target[count..]);
            if let Some(seal) = target.get_mut((self.size - offset.min(self.size)) as usize) {
                *seal = 1;
            }
        }
    }

    /// The parts' bytes from `offset` on, if any of them are borrowed.
    pub fn borrowed_tail(&self, offset: u64) -> Option<Tail<P>> {
        let (parts, offset) = (self.parts.as_ref()?, offset.max(self.front.len() as u64));
        let borrows = parts_from(parts, offset).any(|(part, _)| part.is_borrowed());
        borrows.then(|| Tail { parts: parts.clone(), offset, size: self.size - offset })
    }

    /// Reads from `copy`, which holds a tail, from now on.
    pub fn replace_tail(&mut self, copy: P) {
        if let Some(parts) = &mut self.parts {
            *parts = Arc::new([(self.size, copy)]);
        }
    }
}

/// The end of a message: all of its sender's memory that the session may still need.
pub struct Tail<P> {
    parts: Parts<P>,
    offset: u64,
    size: u64,
}

impl<P: Bytes> Tail<P> {
    /// Bytes in it.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Copies it to `target`, which has its size.
    pub fn copy_to(&self, target: &mut [u8]) {
        read_parts(&self.parts, self.offset, target);
    }
}
