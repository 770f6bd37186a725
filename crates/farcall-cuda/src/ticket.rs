//! What a sender says to its receiver.

use std::io;

use serde::{Deserialize, Serialize};

/// Bytes of pattern at the start of each buffer.
pub const PATTERN: u64 = 4096;

/// All that it takes to open a buffer. The first one is the greeting.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Label {
    /// Drawn at random, so that a handle which has come to mean other memory is found out.
    pub id: u64,
    pub size: u64,
    pub handle: [[u8; 32]; 2],
}

impl Label {
    pub fn pattern(&self) -> Vec<u8> {
        let word = |index: u64| (self.id ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
        (0..PATTERN / 8).flat_map(word).collect()
    }
}

/// A block's parcel is a list of these, in order.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    pub buffer: Label,
    pub offset: u64,
    pub length: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// Blocks will lie in this buffer. Once it is open they outlive the sender, even if their calls are still queued.
    Open(Label),
    /// No block lies in the buffer with this id any more.
    Close(u64),
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> io::Result<T> {
    farcall_proto::decode(bytes, "parcel").map_err(io::Error::other)
}
