//! What an owner says of a snapshot to each reader.
//!
//! A snapshot is a message at rest. Its parts lie one after another, each at a multiple of [`ALIGNMENT`]:
//!
//! ```text
//! | body | buffer ... | block ... |
//! `------ head -------'
//! ```

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Pieces;
use crate::envelope::Format;
use crate::tensor::Descriptor;
use crate::{Violation, WorkerId, limits};

/// As torch aligns its own tensors.
const ALIGNMENT: u64 = 64;

/// All of a snapshot but its bytes and its references.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The body's encoding.
    pub format: Format,
    /// The size of each part.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ limits::PARTS }, _, _, _>")]
    pub lengths: Vec<u64>,
    /// How many of them are buffers.
    pub buffers: u32,
    /// Views of the blocks.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ limits::TENSORS }, _, _, _>")]
    pub tensors: Vec<Descriptor>,
    /// Whether decoding the body reads no block, so that a reader may want only some of them.
    pub is_divisible: bool,
}

impl Manifest {
    /// Checks what a peer has sent. The other methods rely on it.
    pub fn validate(&self) -> Result<(), Violation> {
        let sum = self.lengths.iter().fold(0, |sum: u64, length| sum.saturating_add(*length));
        Violation::check("a snapshot size", sum, limits::MESSAGE)?;
        let malformed = || Violation::Malformed("snapshot: parts are missing");
        let blocks = self.lengths.get(1 + self.buffers as usize..).ok_or_else(malformed)?;
        for tensor in &self.tensors {
            tensor.validate(*blocks.get(tensor.block as usize).ok_or_else(malformed)?)?;
        }
        Ok(())
    }

    /// Where each part lies.
    pub fn spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.lengths.iter().scan(0, |end: &mut u64, length| {
            let start = end.next_multiple_of(ALIGNMENT);
            *end = start + length;
            Some(start..*end)
        })
    }

    /// Bytes in the snapshot.
    pub fn size(&self) -> u64 {
        self.spans().last().map_or(0, |last| last.end)
    }

    /// What a reader gets that has asked for these pieces.
    pub fn needed_for(&self, asked: &Pieces) -> Pieces {
        let (all, head) = (Pieces::all(self.size()), Pieces::covering(self.spans().take(1 + self.buffers as usize)));
        if self.is_divisible { all.common(asked).with(&head) } else { all }
    }
}

/// Where a process of the same host finds a copy: an open file of its keeper's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// The keeper's process.
    pub pid: u32,
    /// Its descriptor.
    pub descriptor: u32,
    /// The file's device and inode. In another namespace, the same process id means another process.
    pub file: (u64, u64),
    /// What the file ends with for as long as it holds this copy.
    pub stamp: u64,
}

/// How a reader comes by a snapshot's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Supply {
    /// They are the reply's only buffer.
    Attached,
    /// The owner has them all, on the reader's host.
    Mapped(Location),
    /// This worker keeps the copy of the reader's host.
    Kept(WorkerId),
}

/// The body of a reply in [`Format::Snapshot`]. The reply's references are the snapshot itself, and then its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer<M = Manifest> {
    /// The snapshot's manifest.
    pub manifest: M,
    /// The pieces that the reader needs.
    pub pieces: Pieces,
    /// Where they are.
    pub supply: Supply,
}
