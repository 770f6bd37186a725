//! Distributed reference counting. Notes and messages may arrive in any order.
//!
//! 1. The owner keeps a balance for each holder: the holds that it granted less those released, and
//!    the references that the holder sent home less those that arrived. A value is freed when every
//!    balance is zero and no local handle is left.
//! 2. A holder that forwards a reference to a third worker pins its own hold until that worker says
//!    that the owner has counted it (`Add`, `Confirm`, `Landed`).
//! 3. A reference is not used or forwarded before it is confirmed, so every forwarder is a holder
//!    that the owner knows, or the creator. Only the creator's own messages make a value's entry.
//! 4. A lost holder may have forwards in flight. Its balance stays until every live member has
//!    swept: taken in all that it will ever get from that holder, and had it confirmed.
//! 5. A forwarder that loses the receiver cannot tell whether the reference arrived, and keeps its
//!    pin until the owner has had the receiver sweep (`Doubt`, `Cleared`).
//!
//! The agent must deliver nothing from a worker after reporting it lost, and loss must become mutual
//! between workers that watch each other.

mod holder;
mod owner;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Names a value across the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RefId {
    /// The worker that made the first reference.
    pub creator: WorkerId,
    /// Unique among that worker's references.
    pub serial: u64,
}

/// A value and where it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RefKey {
    /// The worker that keeps the value.
    pub owner: WorkerId,
    /// The value.
    pub id: RefId,
}

/// What workers tell each other about references.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Note {
    /// To the owner: count me as a holder; this worker forwarded the reference.
    Add(RefId, WorkerId),
    /// From the owner: you are counted, or (`false`) the value is gone.
    Confirm(RefId, bool),
    /// To a forwarder: one pin can go.
    Landed(RefKey),
    /// To the owner: my last handle is gone.
    Release {
        /// The value.
        id: RefId,
        /// Holds that the owner granted.
        weight: u32,
        /// References sent to the owner meanwhile.
        homing: u32,
    },
    /// From an owner: answer once nothing more can come to you from this worker.
    Sweep(WorkerId),
    /// The answer to `Sweep`.
    Swept(WorkerId),
    /// To a suspect: answer once you have lost this owner, and all that you sent me of its has landed.
    Drain(WorkerId),
    /// The answer to `Drain`.
    Drained(WorkerId),
    /// To an owner: I lost this worker with forwards to it in flight.
    Doubt(WorkerId),
    /// The answer to `Doubt`.
    Cleared(WorkerId),
}

/// What the agent must do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Effect<T> {
    /// Send a note.
    Send(WorkerId, Note),
    /// Find out, sooner or later, if this worker is lost.
    Watch(WorkerId),
    /// Drop the value. It is already out of the table, since its finalizer may re-enter.
    Free(RefId, T),
    /// The value will never be made, since its creator was lost first.
    Orphan(RefId, T),
}

/// Whether a handle can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// The owner has not counted this holder yet.
    Unconfirmed,
    /// The value is kept for this holder.
    Live,
    /// The owner is lost, or has no value since it lost the worker that forwarded the reference.
    Gone,
}

/// One worker's references. `T` is a handle to the place where an owned value is kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refs<T> {
    me: WorkerId,
    lost: BTreeSet<WorkerId>,
    effects: Vec<Effect<T>>,

    owned: BTreeMap<RefId, owner::Entry<T>>,
    /// Holders whose `Add` waits for the request that creates the value.
    early: BTreeMap<RefId, Vec<WorkerId>>,
    /// Sweeps that this owner waits for: (suspect, member asked).
    sweeps: BTreeSet<(WorkerId, WorkerId)>,

    held: BTreeMap<RefKey, holder::Hold>,
    /// The forwarders that wait for each unconfirmed hold.
    adding: BTreeMap<RefKey, Vec<WorkerId>>,
    /// Forwards that have not landed, by (receiver, owner).
    pins: BTreeMap<(WorkerId, WorkerId), BTreeMap<RefId, u32>>,
    /// Sweeps that this worker owes, by (owner, suspect), and whether the suspect has drained.
    sweeping: BTreeMap<(WorkerId, WorkerId), bool>,
    /// Drains that this worker owes: (asker, owner).
    draining: BTreeSet<(WorkerId, WorkerId)>,
}

/// Sizes of the tables, for debugging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Values kept here.
    pub owned: usize,
    /// Those of them that another worker holds.
    pub shared: usize,
    /// Pairs of a value kept here and another worker that holds it.
    pub holders: usize,
    /// Values elsewhere that this worker holds.
    pub held: usize,
    /// Those of them whose owner has not confirmed it.
    pub unconfirmed: usize,
    /// Forwards that have not landed.
    pub pins: usize,
}

impl<T: Clone + Default> Refs<T> {
    /// Empty tables for the worker `me`.
    pub fn new(me: WorkerId) -> Self {
        let (lost, effects, owned, early, sweeps, held, adding, pins, sweeping, draining) = Default::default();
        Self { me, lost, effects, owned, early, sweeps, held, adding, pins, sweeping, draining }
    }

    /// Takes what the agent must do.
    pub fn effects(&mut self) -> Vec<Effect<T>> {
        std::mem::take(&mut self.effects)
    }

    fn send(&mut self, to: WorkerId, note: Note) {
        if !self.lost.contains(&to) {
            self.effects.push(Effect::Send(to, note));
        }
    }

    /// Makes the first handle to a new value. If another worker owns it, the request that creates it
    /// must follow, carrying the reference; its owner then calls [`created`](Self::created).
    pub fn create(&mut self, key: RefKey) {
        if key.owner == self.me {
            self.entry(key.id).handles += 1;
        } else if !self.lost.contains(&key.owner) {
            self.held.insert(key, holder::Hold::first());
        }
    }

    /// Notes that a message to `to` carries a live handle's reference. `false` means that it must
    /// travel as a dead one, which the receiver does not import.
    pub fn export(&mut self, key: RefKey, to: WorkerId) -> bool {
        if self.status(key) != Status::Live || self.lost.contains(&to) {
            return false;
        }
        if key.owner == self.me {
            self.grant(key.id, to)
        } else {
            self.forward(key, to)
        }
        true
    }

    /// Makes a handle of a reference that arrived from `from`.
    pub fn import(&mut self, key: RefKey, from: WorkerId) {
        if from == self.me {
            // Exporting it has already counted the new handle.
        } else if key.owner == self.me {
            self.come_home(key.id, from);
        } else {
            self.hold(key, from);
        }
    }

    /// Drops one handle.
    pub fn drop_handle(&mut self, key: RefKey) {
        if key.owner == self.me { self.drop_owned(key.id) } else { self.drop_held(key, 1) }
    }

    /// Whether a handle can be used.
    pub fn status(&self, key: RefKey) -> Status {
        match key.owner == self.me {
            true if self.owned.contains_key(&key.id) => Status::Live,
            true => Status::Gone,
            false => self.held.get(&key).map_or(Status::Gone, |hold| hold.status),
        }
    }

    /// Acts on a note from a worker that is not lost.
    pub fn receive(&mut self, from: WorkerId, note: Note) {
        match note {
            Note::Add(id, forwarder) => self.add(id, from, forwarder),
            Note::Release { id, weight, homing } => self.release(id, from, weight, homing),
            Note::Doubt(receiver) => self.doubt(from, receiver),
            Note::Swept(suspect) => self.swept(suspect, from),
            Note::Confirm(id, live) => self.confirm(RefKey { owner: from, id }, live),
            Note::Landed(key) => self.landed(key, from),
            Note::Cleared(receiver) => self.unpin_all(receiver, from),
            Note::Sweep(suspect) => self.sweep(from, suspect),
            Note::Drain(owner) => self.drain(from, owner),
            Note::Drained(owner) => self.drained(owner, from),
        }
        self.answer_what_is_due();
    }

    /// Notes that `worker` is gone for good. `members` are those that it may have forwarded
    /// references to: the live ones, or none if it left with no forward in flight.
    pub fn lose(&mut self, worker: WorkerId, members: impl IntoIterator<Item = WorkerId>) {
        if worker != self.me && self.lost.insert(worker) {
            self.lose_as_holder(worker);
            self.lose_as_owner(worker, members);
            self.answer_what_is_due();
        }
    }

    /// Forgets that `worker` is lost, unless its references are still being settled. Returns whether it did. If
    /// anything names it later, the agent must report it lost again.
    pub fn forget(&mut self, worker: WorkerId) -> bool {
        let mut pairs = self.sweeps.iter().chain(self.pins.keys()).chain(self.sweeping.keys()).chain(&self.draining);
        let is_settled = pairs.all(|(one, other)| *one != worker && *other != worker);
        if is_settled {
            self.lost.remove(&worker);
        }
        is_settled
    }

    /// Whether every reference that this worker forwarded has landed.
    pub fn is_settled(&self) -> bool {
        self.is_settled_with(|_| true)
    }

    /// The same for those that it forwarded to one of the `concerned`.
    pub fn is_settled_with(&self, concerned: impl Fn(WorkerId) -> bool) -> bool {
        !self.pins.keys().any(|(receiver, _)| concerned(*receiver))
    }

    /// Counts the tables' entries.
    pub fn counts(&self) -> Counts {
        let holders = self.owned.values().map(owner::Entry::holders);
        Counts {
            owned: self.owned.len(),
            shared: holders.clone().filter(|&count| count > 0).count(),
            holders: holders.sum(),
            held: self.held.len(),
            unconfirmed: self.adding.len(),
            pins: self.pins.values().map(BTreeMap::len).sum(),
        }
    }

    /// Forgets every reference, and frees every value.
    pub fn clear(&mut self) {
        let owned = std::mem::replace(self, Self::new(self.me)).owned;
        self.effects.extend(owned.into_iter().map(|(id, entry)| Effect::Free(id, entry.place)));
    }
}
