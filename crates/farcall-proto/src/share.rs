//! Snapshots: which worker keeps each host's copy of one, and from where that copy is filled.
//!
//! A snapshot's bytes are cut into [`Pieces`]. A *reader* asks its host's *keeper* for some. The keeper *orders* those
//! that it lacks from the *owner*, who names a *source*: another keeper, or itself. Notes may arrive in any order.
//!
//! ```text
//! reader         keeper         owner         source
//!   |--- Fill ---->|--- Order --->|              |
//!   |              |<-- Route ----|              |
//!   |              |------------ Ask ----------->|
//!   |              |<---------- pieces ----------|
//!   |<-- Filled ---|--- Done ---->|              |
//! ```
//!
//! 1. A keeper orders only what its host's readers want. It passes each piece on as soon as it has it.
//! 2. A source has all of an order's pieces, or has them in orders that the owner heard of earlier. And each order is
//!    asked for in ascending order. So no two wait for each other.
//! 3. Whoever keeps another waiting says so at each tick, unless it is cut off from the owner. One that is lost,
//!    unreachable or silent for [`STALL`] is passed over, by its own dependants only. The owner never is.
//! 4. A reader that cannot use its host's copy keeps one of its own.
//! 5. A copy goes when the owner's does, or once nobody has used it for [`LINGER`].

mod keeper;
mod manifest;
mod note;
mod owner;
mod pieces;
mod reader;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::refs::{RefId, RefKey};
use crate::{Violation, WorkerId};
pub use manifest::{Location, Manifest, Offer, Supply};
pub use note::{Note, Source};
pub use pieces::{Pieces, span_of};

/// How long a source or a keeper may be silent while it is waited for. Ticks must be several times shorter.
pub const STALL: Duration = Duration::from_secs(2);
/// How long an unused copy stays, for the hosts that have just been sent to it.
pub const LINGER: Duration = Duration::from_secs(1);

/// What the machine needs of the host that it runs on. No method waits.
pub trait Host {
    /// A handle to the bytes of one copy.
    type Memory: Clone;

    /// Room for a copy, or why there is none.
    fn allocate(&self, size: u64) -> Result<Self::Memory, String>;

    /// Fills a part of `memory` that has never been filled, and that nobody reads yet.
    fn write(&self, memory: &Self::Memory, offset: u64, bytes: &[u8]) -> Result<(), String>;

    /// Where other processes can map `memory`, if they can.
    fn locate(&self, memory: &Self::Memory) -> Option<Location>;

    /// Whether nobody on this host uses `memory`. After a yes, nobody can begin to.
    fn retire(&self, memory: &Self::Memory) -> bool;

    /// Equal for workers that may be on one host.
    fn host_of(&self, worker: WorkerId) -> String;

    /// Whether `worker` is on this host.
    fn is_near(&self, worker: WorkerId) -> bool;
}

/// Where a reader finds the pieces that it wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Found<M> {
    /// In this worker's own copy.
    Here(M),
    /// In that of this other keeper. If it cannot be mapped, call [`Sharing::read`] again with this worker as the
    /// keeper.
    There(WorkerId, Location),
}

/// Why a read has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// There was no memory for the copy.
    Memory(String),
    /// The owner is lost, or has freed the snapshot.
    Gone,
}

/// What the agent must do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect<M> {
    /// Send a note.
    Send(WorkerId, Note),
    /// Send the piece with this index, which lies in this memory.
    Piece(WorkerId, RefKey, u32, M),
    /// Acknowledge what has come from this source. Until then it keeps its memory to send the last pieces again, and
    /// would have to fill fresh pages for the next snapshot.
    Acknowledge(WorkerId),
    /// Try to link to this worker, without losing it if that fails, and then call [`Sharing::reached`].
    Reach(WorkerId),
    /// The read with this number has ended.
    Read(u64, Result<Found<M>, Failure>),
    /// Drop the memory of a copy.
    Free(M),
}

/// One copy, for debugging.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kept {
    /// The snapshot.
    pub key: RefKey,
    /// Its bytes.
    pub size: u64,
    /// Those of them that this copy has.
    pub held: u64,
}

/// One worker's part in every snapshot.
pub struct Sharing<H: Host> {
    me: WorkerId,
    host: H,
    effects: Vec<Effect<H::Memory>>,
    /// Notes to this worker itself.
    own_notes: VecDeque<Note>,
    /// The workers that have shown since the last tick that they are at work.
    heard: BTreeSet<WorkerId>,
    lost: BTreeSet<WorkerId>,
    /// Numbers this worker's copies and orders.
    serial: u64,

    directories: BTreeMap<RefId, owner::Directory>,
    /// For each reader, the reads of this worker's snapshots that it has not finished.
    unfinished: BTreeMap<WorkerId, u64>,
    copies: BTreeMap<RefKey, keeper::HostCopy<H::Memory>>,
    reads: BTreeMap<u64, reader::Read>,
}

impl<H: Host> Sharing<H> {
    /// Empty tables for the worker `me`.
    pub fn new(me: WorkerId, host: H) -> Self {
        let (effects, own_notes, heard, lost, directories, unfinished, copies, reads) = Default::default();
        Self { me, host, effects, own_notes, heard, lost, serial: 0, directories, unfinished, copies, reads }
    }

    /// Takes what the agent must do.
    pub fn effects(&mut self) -> Vec<Effect<H::Memory>> {
        while let Some(note) = self.own_notes.pop_front() {
            self.receive(self.me, note).expect("this worker keeps to the protocol");
        }
        std::mem::take(&mut self.effects)
    }

    /// Acts on a note from a worker that is not lost.
    pub fn receive(&mut self, from: WorkerId, note: Note) -> Result<(), Violation> {
        let senders = |id| RefKey { owner: from, id };
        match note {
            Note::Locate { read, id, avoid } => self.replace_keeper(from, read, id, avoid),
            Note::Keeper { read, keeper } => self.take_keeper(from, read, keeper),
            Note::Fill { read, key, size, pieces } => self.fill(from, read, key, size, pieces)?,
            Note::Filled { read, location } => self.take_filled(from, read, location),
            Note::Order { id, copy, order, pieces } => {
                self.take_order(Source { worker: from, copy }, id, order, pieces)
            }
            Note::Reorder { id, order } => self.reroute(from, id, order),
            Note::Route { id, order, source } => self.take_route(senders(id), order, source),
            Note::Done { id, order } => self.close_order(from, id, order),
            Note::Dropped { id, copy } => self.unlist(Source { worker: from, copy }, id),
            Note::Forget(id) => self.drop_copy(senders(id), &Failure::Gone),
            Note::Ask { key, copy, pieces } => self.serve(from, key, copy, pieces)?,
            Note::Lacking(key) => self.pass_over(|concerned, source| concerned == key && source == from),
            Note::Finished => self.note_finished(from),
            Note::Busy => drop(self.heard.insert(from)),
        }
        Ok(())
    }

    /// Lets `step` pass.
    pub fn tick(&mut self, step: Duration) {
        let heard = std::mem::take(&mut self.heard);
        self.tick_as_reader(step, &heard);
        self.tick_as_keeper(step, &heard);
    }

    /// Notes that `worker` is gone for good.
    pub fn lose(&mut self, worker: WorkerId) {
        if worker != self.me && self.lost.insert(worker) {
            self.lose_as_reader(worker);
            self.lose_as_keeper(worker);
            self.lose_as_owner(worker);
        }
    }

    /// Forgets that `worker` is lost. If anything names it later, the agent must report it lost again.
    pub fn forget(&mut self, worker: WorkerId) {
        self.lost.remove(&worker);
    }

    /// The copies that this worker keeps, as an owner too.
    pub fn kept(&self) -> impl Iterator<Item = Kept> {
        self.copies.iter().map(|(key, copy)| Kept { key: *key, size: copy.size, held: copy.held.bytes(copy.size) })
    }

    /// Forgets everything, and frees every copy.
    pub fn clear(&mut self) {
        self.directories.clear();
        self.reads.clear();
        self.effects.extend(std::mem::take(&mut self.copies).into_values().map(|copy| Effect::Free(copy.memory)));
    }

    fn send(&mut self, to: WorkerId, note: Note) {
        if to == self.me {
            self.own_notes.push_back(note);
        } else if !self.lost.contains(&to) {
            self.effects.push(Effect::Send(to, note));
        }
    }

    fn fresh_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }
}
