//! What workers tell each other about snapshots.

use serde::{Deserialize, Serialize};

use super::{Location, Pieces};
use crate::WorkerId;
use crate::refs::{RefId, RefKey};

/// One copy of a snapshot. A keeper that drops its copy and makes another gives that a higher number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Its keeper.
    pub worker: WorkerId,
    /// Its number there. The owner's is 0.
    pub copy: u64,
}

/// In each, `read` is the reader's number for a read, `order` the keeper's for an order, and `copy` as in [`Source`].
/// `id` or `key` is the snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are described above")]
pub enum Note {
    /// Reader to owner: name a keeper for my host other than this one.
    Locate { read: u64, id: RefId, avoid: WorkerId },
    /// The answer to `Locate`.
    Keeper { read: u64, keeper: WorkerId },
    /// Reader to keeper: tell me when your copy of this snapshot of `size` bytes has these pieces.
    Fill { read: u64, key: RefKey, size: u64, pieces: Pieces },
    /// The answer to `Fill`. Without a location, the reader needs another keeper.
    Filled { read: u64, location: Option<Location> },
    /// Keeper to owner: name a source for these pieces.
    Order { id: RefId, copy: u64, order: u64, pieces: Pieces },
    /// Keeper to owner: name another source for this order.
    Reorder { id: RefId, order: u64 },
    /// The answer to `Order` and `Reorder`.
    Route { id: RefId, order: u64, source: Source },
    /// Keeper to owner: I have all of this order.
    Done { id: RefId, order: u64 },
    /// Keeper to owner: this copy is gone.
    Dropped { id: RefId, copy: u64 },
    /// Owner to keeper: the snapshot is gone.
    Forget(RefId),
    /// Keeper to source: send these pieces, each when you have it.
    Ask { key: RefKey, copy: u64, pieces: Pieces },
    /// Source to keeper: what you asked for will not come.
    Lacking(RefKey),
    /// To whoever waits for pieces: I wait for them too.
    Busy,
    /// Reader to owner: one read needs you no more.
    Finished,
}
