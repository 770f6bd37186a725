//! How messages share a byte stream.
//!
//! ```text
//! frame    = length:u32  stream:u32  bytes[length]
//! message  = envelope length:u32  part count:u32  part length:u64 ...  envelope  part ...
//! ```
//!
//! Integers are little-endian. Invariants:
//!
//! 1. A frame holds bytes of one message, and never more than [`limits::FRAME`].
//! 2. Frames of different streams may alternate, so a large message does not hold up small ones.
//! 3. Every length is checked against its limit before memory is taken for it.

use std::mem;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Violation, limits};

/// Bytes in a frame's header, and in a message's prefix.
pub const HEADER: usize = 8;

fn join(low: u32, high: u32) -> [u8; HEADER] {
    (u64::from(high) << 32 | u64::from(low)).to_le_bytes()
}

fn split(bytes: [u8; HEADER]) -> (usize, u32) {
    let word = u64::from_le_bytes(bytes);
    (word as u32 as usize, (word >> 32) as u32)
}

/// The header of a frame that carries `length` bytes of `stream`.
pub fn header(length: usize, stream: u32) -> [u8; HEADER] {
    debug_assert!((1..=limits::FRAME).contains(&length));
    join(length as u32, stream)
}

/// All of a message that comes before its parts.
pub fn head(envelope: &impl serde::Serialize, parts: impl ExactSizeIterator<Item = u64>) -> Vec<u8> {
    let count = parts.len();
    let mut head = Vec::with_capacity(128 + 32 * count);
    head.extend([0; HEADER]);
    parts.for_each(|length| head.extend(length.to_le_bytes()));
    let table_end = head.len();
    crate::encode_into(envelope, &mut head);
    let prefix = join((head.len() - table_end) as u32, count as u32);
    head[..HEADER].copy_from_slice(&prefix);
    head
}

/// A whole message, in buffers of type `B`.
#[derive(Debug)]
pub struct Message<B> {
    head: B,
    /// The message's parts, in order.
    pub parts: SmallVec<[B; 2]>,
    /// Its size on the wire, without frame headers.
    pub size: u64,
}

impl<B: AsRef<[u8]>> Message<B> {
    /// The encoded envelope.
    pub fn envelope(&self) -> &[u8] {
        &self.head.as_ref()[8 * self.parts.len()..]
    }
}

/// A message that is being filled: first its prefix, then its head, then the last of its parts.
struct Partial<B> {
    prefix: [u8; HEADER],
    message: Option<Message<B>>,
    filled: usize,
}

impl<B> Default for Partial<B> {
    fn default() -> Self {
        Self { prefix: [0; HEADER], message: None, filled: 0 }
    }
}

fn part_length(head: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(head[8 * index..][..8].try_into().expect("the slice has eight bytes"))
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Partial<B> {
    fn unfilled(&mut self) -> &mut [u8] {
        let whole = match &mut self.message {
            None => self.prefix.as_mut_slice(),
            Some(message) => message.parts.last_mut().unwrap_or(&mut message.head).as_mut(),
        };
        &mut whole[self.filled..]
    }

    /// Moves on past every piece that is full. Returns whether the message is whole.
    fn settle(&mut self, take: &mut impl FnMut(usize) -> Option<B>) -> Result<bool, Violation> {
        let mut take = |length: u64| usize::try_from(length).ok().and_then(&mut *take).ok_or(Violation::Memory(length));
        while self.unfilled().is_empty() {
            self.filled = 0;
            let (envelope, count) = split(self.prefix);
            let Some(Message { head, parts, size }) = &mut self.message else {
                Violation::check("an envelope size", envelope as u64, limits::ENVELOPE)?;
                Violation::check("a part count", count.into(), limits::PARTS)?;
                let head = take(8 * u64::from(count) + envelope as u64)?;
                self.message = Some(Message { head, parts: SmallVec::new(), size: 0 });
                continue;
            };
            let (head, count) = (B::as_ref(head), count as usize);
            if parts.is_empty() {
                let lengths = (0..count).map(|index| part_length(head, index));
                *size = lengths.fold((HEADER + head.len()) as u64, u64::saturating_add);
                Violation::check("a message size", *size, limits::MESSAGE)?;
                parts.reserve_exact(count);
            }
            if parts.len() == count {
                return Ok(true);
            }
            parts.push(take(part_length(head, parts.len()))?);
        }
        Ok(false)
    }
}

/// Turns a byte stream back into messages, with no copy of its own: the reader fills
/// [`target`](Self::target), then calls [`advance`](Self::advance).
pub struct Assembler<B> {
    header: [u8; HEADER],
    header_filled: usize,
    frame_left: usize,
    stream: u32,
    current: Partial<B>,
    suspended: FxHashMap<u32, Partial<B>>,
}

impl<B> Default for Assembler<B> {
    fn default() -> Self {
        Self {
            header: [0; HEADER],
            header_filled: 0,
            frame_left: 0,
            stream: 0,
            current: Partial::default(),
            suspended: FxHashMap::default(),
        }
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Assembler<B> {
    /// Where the next bytes belong. Never empty.
    pub fn target(&mut self) -> &mut [u8] {
        if self.frame_left == 0 {
            return &mut self.header[self.header_filled..];
        }
        let unfilled = self.current.unfilled();
        let length = unfilled.len().min(self.frame_left);
        &mut unfilled[..length]
    }

    /// Accepts `count` bytes written to the target. `take` gives a buffer of exactly a length.
    ///
    /// After an error the assembler must not be used again.
    pub fn advance(
        &mut self,
        count: usize,
        take: &mut impl FnMut(usize) -> Option<B>,
    ) -> Result<Option<Message<B>>, Violation> {
        if self.frame_left == 0 {
            self.header_filled += count;
            if self.header_filled == HEADER {
                self.open_frame()?;
            }
            return Ok(None);
        }
        self.frame_left -= count;
        self.current.filled += count;
        let message = if self.current.settle(take)? { self.current.message.take() } else { None };
        match (&message, self.frame_left) {
            (Some(_), 1..) => return Err(Violation::Malformed("frame: it runs past its message")),
            (None, 0) => {
                self.suspended.insert(self.stream, mem::take(&mut self.current));
                Violation::check(
                    "a count of open messages",
                    self.suspended.len() as u64,
                    limits::OPEN_MESSAGES as u64,
                )?;
            }
            _ => {}
        }
        Ok(message)
    }

    fn open_frame(&mut self) -> Result<(), Violation> {
        let (length, stream) = split(self.header);
        if length == 0 {
            return Err(Violation::Malformed("frame: it is empty"));
        }
        Violation::check("a frame size", length as u64, limits::FRAME as u64)?;
        (self.header_filled, self.frame_left, self.stream) = (0, length, stream);
        if let Some(partial) = self.suspended.remove(&stream) {
            self.current = partial;
        }
        Ok(())
    }
}
