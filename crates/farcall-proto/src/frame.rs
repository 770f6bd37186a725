//! How messages share a session's byte stream.
//!
//! ```text
//! frame    = length:u24  kind:u8  stream:u32  read:u64  bytes[length]
//! message  = envelope length:u32  part count:u32  part length:u64 ...  envelope  part ...  [seal:u8]
//!            `------------------------------ head -----------------------------'
//! ```
//!
//! Integers are little-endian. Invariants:
//!
//! 1. A frame holds bytes of one message, and never more than [`limits::FRAME`].
//! 2. Frames of different streams may alternate, so a large message does not hold up small ones.
//! 3. Every frame acknowledges: `read` counts the bytes that its sender has read, over all links.
//! 4. A message's head always arrives, even if the rest does not. So the receiver can always release
//!    its references and return its credit.
//! 5. A message above [`limits::SMALL`] ends in a seal of 1. A sender that has lost the bytes which it must
//!    send again sends zeros, and the seal then tells the receiver to drop them.

mod assembler;

pub use assembler::{Assembler, Fate, Memory, Message, Progress, Target};

use crate::{Violation, limits};

/// Bytes in a frame's header.
pub const HEADER: usize = 16;
/// Bytes in a message before its table of parts.
pub const PREFIX: usize = 8;

/// What a frame does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Carries at least one byte of a message.
    Data = 0,
    /// Only acknowledges. It is also the heartbeat.
    Ack = 1,
    /// Ends a message that its sender has given up. It carries whatever is left of the head.
    Withdraw = 2,
}

/// What precedes a frame's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the frame does.
    pub kind: Kind,
    /// How many bytes follow.
    pub length: usize,
    /// Tells apart the messages that are partly sent.
    pub stream: u32,
    /// How many bytes the frame's sender has read.
    pub read: u64,
}

impl Header {
    /// The header's bytes.
    pub fn encode(self) -> [u8; HEADER] {
        debug_assert!(self.length <= limits::FRAME);
        let first = self.length as u64 | (self.kind as u64) << 24 | u64::from(self.stream) << 32;
        (u128::from(first) | u128::from(self.read) << 64).to_le_bytes()
    }

    /// Reads and checks a header.
    pub fn decode(bytes: [u8; HEADER]) -> Result<Self, Violation> {
        let bits = u128::from_le_bytes(bytes);
        let length = bits as usize & 0xff_ffff;
        Violation::check("a frame size", length as u64, limits::FRAME as u64)?;
        let kind = match ((bits >> 24) as u8, length) {
            (0, 0) => return Err(Violation::Malformed("frame: it is empty")),
            (0, _) => Kind::Data,
            (1, 0) => Kind::Ack,
            (1, _) => return Err(Violation::Malformed("frame: an acknowledgement has bytes")),
            (2, _) => Kind::Withdraw,
            _ => return Err(Violation::Malformed("frame: its kind is unknown")),
        };
        Ok(Self { kind, length, stream: (bits >> 32) as u32, read: (bits >> 64) as u64 })
    }
}

/// All of a message that comes before its parts. The envelope's encoding must not be empty.
pub fn head(envelope: &impl serde::Serialize, parts: impl ExactSizeIterator<Item = u64>) -> Vec<u8> {
    let count = parts.len();
    let mut head = Vec::with_capacity(128 + 32 * count);
    head.extend([0; PREFIX]);
    for length in parts {
        head.extend(length.to_le_bytes());
    }
    let table_end = head.len();
    crate::encode_into(envelope, &mut head);
    let prefix = (head.len() - table_end) as u64 | (count as u64) << 32;
    head[..PREFIX].copy_from_slice(&prefix.to_le_bytes());
    head
}

/// Whether a message of `size` bytes is followed by a seal.
pub(crate) fn is_sealed(size: u64) -> bool {
    size > limits::SMALL
}
