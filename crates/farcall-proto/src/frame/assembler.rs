//! The reading half of a session: turns its byte stream back into messages.
//!
//! 1. It copies nothing: the reader fills [`Assembler::target`], and then calls [`Assembler::advance`].
//! 2. Every length is checked against its limit before memory is taken for it.
//! 3. It outlives links. One may end at any byte, and the next goes on from [`Assembler::position`].

use std::mem;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{HEADER, Header, Kind, PREFIX, is_sealed};
use crate::{Violation, limits};

/// Where arriving bytes are put. Each buffer must have exactly the length asked for.
pub trait Memory {
    /// A piece of it.
    type Buffer: AsRef<[u8]> + AsMut<[u8]>;

    /// Room for a message's head. With `None` the session's input waits, and this is asked again.
    fn for_head(&mut self, length: usize) -> Option<Self::Buffer>;

    /// Room for one part of the message with this envelope. `None` refuses the message.
    fn for_part(&mut self, envelope: &[u8], index: usize, length: usize) -> Option<Self::Buffer>;
}

/// What became of a message's parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// They are all here.
    Whole,
    /// The sender gave the message up: its call was cancelled, or there was no memory to keep it.
    Withdrawn,
    /// This end gave no memory for them.
    Refused,
}

/// A message that has ended, in buffers of type `B`.
#[derive(Debug)]
pub struct Message<B> {
    head: B,
    part_count: usize,
    /// Its parts in order, or none unless it is whole.
    pub parts: SmallVec<[B; 2]>,
    /// The size that its head declares, without frame headers or seal.
    pub size: u64,
    /// What became of its parts.
    pub fate: Fate,
}

impl<B: AsRef<[u8]>> Message<B> {
    /// The encoded envelope.
    pub fn envelope(&self) -> &[u8] {
        &self.head.as_ref()[8 * self.part_count..]
    }

    fn part_length(&self, index: usize) -> u64 {
        u64::from_le_bytes(self.head.as_ref()[8 * index..][..8].try_into().expect("the slice has eight bytes"))
    }

    /// Bytes in the parts from number `first` on.
    fn length_from(&self, first: usize) -> u64 {
        (first..self.part_count).map(|index| self.part_length(index)).fold(0, u64::saturating_add)
    }

    fn give_up(&mut self, fate: Fate) {
        (self.parts, self.fate) = (SmallVec::new(), fate);
    }
}

/// What to do with the next bytes.
#[derive(Debug, PartialEq, Eq)]
pub enum Target<'a> {
    /// Read some into this, which is never empty.
    Fill(&'a mut [u8]),
    /// Read at most so many, and drop them.
    Skip(usize),
    /// Leave them: there is no memory for a head of this many bytes.
    Wait(usize),
}

/// The piece of a message that is being read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Piece {
    #[default]
    Prefix,
    Head,
    /// The last of the message's `parts`.
    Part,
    /// So many bytes of a refused message.
    Skipped(u64),
    Seal,
}

/// A message that has begun.
struct Partial<B> {
    piece: Piece,
    filled: usize,
    /// Holds the prefix, and later the seal.
    scratch: [u8; PREFIX],
    /// Set once there is memory for the head.
    message: Option<Message<B>>,
}

impl<B> Default for Partial<B> {
    fn default() -> Self {
        Self { piece: Piece::Prefix, filled: 0, scratch: [0; PREFIX], message: None }
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Partial<B> {
    /// The envelope's length and the count of parts.
    fn prefix(&self) -> (u64, u64) {
        let bits = u64::from_le_bytes(self.scratch);
        (bits & 0xffff_ffff, bits >> 32)
    }

    fn target(&mut self, most: usize, memory: &mut impl Memory<Buffer = B>) -> Target<'_> {
        if self.piece == Piece::Head && self.message.is_none() {
            let (envelope, count) = self.prefix();
            let length = (8 * count + envelope) as usize;
            let Some(head) = memory.for_head(length) else { return Target::Wait(length) };
            let part_count = count as usize;
            self.message = Some(Message { head, part_count, parts: SmallVec::new(), size: 0, fate: Fate::Whole });
        }
        let whole = match (self.piece, &mut self.message) {
            (Piece::Skipped(left), _) => return Target::Skip(left.min(most as u64) as usize),
            (Piece::Seal, _) => &mut self.scratch[..1],
            (_, Some(message)) => message.parts.last_mut().unwrap_or(&mut message.head).as_mut(),
            (_, None) => &mut self.scratch[..],
        };
        let unfilled = &mut whole[self.filled..];
        let length = unfilled.len().min(most);
        Target::Fill(&mut unfilled[..length])
    }

    /// Takes in `count` bytes. Returns whether they end the message.
    fn advance(&mut self, count: usize, memory: &mut impl Memory<Buffer = B>) -> Result<bool, Violation> {
        self.filled += count;
        let Some(message) = &mut self.message else {
            if self.filled == PREFIX {
                self.check_prefix()?;
                (self.piece, self.filled) = (Piece::Head, 0);
            }
            return Ok(false);
        };
        let next = match self.piece {
            Piece::Head if self.filled == message.head.as_ref().len() => {
                message.size = message.length_from(0).saturating_add((PREFIX + self.filled) as u64);
                Violation::check("a message size", message.size, limits::MESSAGE)?;
                Self::next_part(message, memory)
            }
            Piece::Part if message.parts.last().is_some_and(|part| self.filled == part.as_ref().len()) => {
                Self::next_part(message, memory)
            }
            Piece::Skipped(left) => Some(Piece::Skipped(left - count as u64)),
            Piece::Seal => {
                match self.scratch[0] {
                    0 => message.give_up(Fate::Withdrawn),
                    1 => {}
                    _ => return Err(Violation::Malformed("message: its seal is unknown")),
                }
                return Ok(true);
            }
            _ => return Ok(false),
        };
        self.filled = 0;
        self.piece = match next {
            None | Some(Piece::Skipped(0)) if is_sealed(message.size) => Piece::Seal,
            None | Some(Piece::Skipped(0)) => return Ok(true),
            Some(piece) => piece,
        };
        Ok(false)
    }

    fn check_prefix(&self) -> Result<(), Violation> {
        let (envelope, count) = self.prefix();
        if envelope == 0 {
            return Err(Violation::Malformed("envelope: it is empty"));
        }
        Violation::check("an envelope size", envelope, limits::ENVELOPE)?;
        Violation::check("a part count", count, limits::PARTS)
    }

    /// Takes memory for the parts up to the next that has bytes, if there is one.
    fn next_part(message: &mut Message<B>, memory: &mut impl Memory<Buffer = B>) -> Option<Piece> {
        while message.parts.len() < message.part_count {
            let index = message.parts.len();
            let length = message.part_length(index) as usize;
            let listed = message.parts.try_reserve_exact(message.part_count - index).is_ok();
            let Some(part) = listed.then(|| memory.for_part(message.envelope(), index, length)).flatten() else {
                message.give_up(Fate::Refused);
                return Some(Piece::Skipped(message.length_from(index)));
            };
            message.parts.push(part);
            if length > 0 {
                return Some(Piece::Part);
            }
        }
        None
    }
}

/// Turns a byte stream back into messages. After an error it must not be used again.
pub struct Assembler<M: Memory> {
    memory: M,
    header_bytes: [u8; HEADER],
    header_filled: usize,
    /// The latest frame. Its length counts down as its bytes come.
    frame: Header,
    current: Partial<M::Buffer>,
    suspended: FxHashMap<u32, Partial<M::Buffer>>,
    progress: Progress,
}

/// How far the reading half has come. The rest of the session is told after each spell of reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Bytes read.
    pub read: u64,
    /// The same, up to the last byte that was part of a message.
    pub read_of_messages: u64,
    /// The most that the peer has said that it has read.
    pub acknowledged: u64,
}

impl<M: Memory> Assembler<M> {
    /// An assembler at the start of a session.
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            header_bytes: [0; HEADER],
            header_filled: 0,
            frame: Header { kind: Kind::Ack, length: 0, stream: 0, read: 0 },
            current: Partial::default(),
            suspended: FxHashMap::default(),
            progress: Progress::default(),
        }
    }

    /// How many bytes it has taken in.
    pub fn position(&self) -> u64 {
        self.progress.read
    }

    /// What the rest of the session needs to know.
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Where the next bytes belong.
    pub fn target(&mut self) -> Target<'_> {
        match self.frame.length {
            0 => Target::Fill(&mut self.header_bytes[self.header_filled..]),
            left => self.current.target(left, &mut self.memory),
        }
    }

    /// Accepts `count` bytes, at least one, that were read for the target. Gives the message that they end.
    pub fn advance(&mut self, count: usize) -> Result<Option<Message<M::Buffer>>, Violation> {
        self.progress.read += count as u64;
        let ended = if self.frame.length > 0 {
            self.frame.length -= count;
            self.current.advance(count, &mut self.memory)?
        } else {
            self.header_filled += count;
            if self.header_filled < HEADER {
                return Ok(None);
            }
            self.open_frame()?;
            if self.frame.kind == Kind::Ack {
                return Ok(None);
            }
            false
        };
        self.progress.read_of_messages = self.progress.read;
        match self.frame.length {
            0 => self.close_frame(ended),
            _ if ended => Err(Violation::Malformed("frame: it runs past its message")),
            _ => Ok(None),
        }
    }

    fn open_frame(&mut self) -> Result<(), Violation> {
        (self.frame, self.header_filled) = (Header::decode(self.header_bytes)?, 0);
        // A frame that is sent again says what was true when it was first sent.
        self.progress.acknowledged = self.progress.acknowledged.max(self.frame.read);
        if self.frame.kind != Kind::Ack
            && !self.suspended.is_empty()
            && let Some(partial) = self.suspended.remove(&self.frame.stream)
        {
            self.current = partial;
        }
        Ok(())
    }

    fn close_frame(&mut self, ended: bool) -> Result<Option<Message<M::Buffer>>, Violation> {
        let partial = mem::take(&mut self.current);
        if self.frame.kind == Kind::Withdraw {
            let has_head = ended || !matches!(partial.piece, Piece::Prefix | Piece::Head);
            let mut message = partial
                .message
                .filter(|_| has_head)
                .ok_or(Violation::Malformed("frame: it withdraws a message before its head"))?;
            message.give_up(Fate::Withdrawn);
            return Ok(Some(message));
        }
        if ended {
            return Ok(partial.message);
        }
        self.suspended.insert(self.frame.stream, partial);
        Violation::check("a count of open messages", self.suspended.len() as u64, limits::OPEN_MESSAGES as u64)?;
        Ok(None)
    }
}
