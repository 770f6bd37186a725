//! Which autograd contexts a worker keeps.
//!
//! 1. A worker that meets a context tells its creator, however the context reached it.
//! 2. The creator releases the context on each worker that told it, at once if it has already ended.
//! 3. A worker drops the contexts of a creator that it loses.
//!
//! So a release depends on no worker in between, and a message that outlives its context leaks nothing.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Names a context across the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ContextId {
    /// The number that users see. Its top 16 bits are the creator's rank, unless that is a client.
    pub number: u64,
    /// The worker that opened the context.
    pub creator: WorkerId,
}

/// What workers tell each other about contexts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// To the creator: this context has reached me.
    Reached(u64),
    /// From the creator: drop it.
    Release(u64),
}

#[derive(Debug)]
struct Entry<T> {
    creator: WorkerId,
    reached: BTreeSet<WorkerId>,
    state: T,
}

/// One worker's contexts, each with its state `T`.
#[derive(Debug)]
pub struct Contexts<T> {
    me: WorkerId,
    entries: BTreeMap<u64, Entry<T>>,
    notes: Vec<(WorkerId, Note)>,
}

impl<T> Contexts<T> {
    /// An empty table for the worker `me`.
    pub fn new(me: WorkerId) -> Self {
        Self { me, entries: BTreeMap::new(), notes: Vec::new() }
    }

    /// Takes the notes to send.
    pub fn notes(&mut self) -> Vec<(WorkerId, Note)> {
        std::mem::take(&mut self.notes)
    }

    /// The state of every context.
    pub fn states(&self) -> impl ExactSizeIterator<Item = &T> {
        self.entries.values().map(|entry| &entry.state)
    }

    /// The state of a context.
    pub fn get(&self, number: u64) -> Option<&T> {
        self.entries.get(&number).map(|entry| &entry.state)
    }

    /// Opens a context of this worker's own.
    pub fn open(&mut self, number: u64, state: T) {
        self.entries.insert(number, Entry { creator: self.me, reached: BTreeSet::new(), state });
    }

    /// The state of a context that a message carries, made if need be. `None` if it is this
    /// worker's own and has ended, or if another incarnation's context has its number. The creator
    /// must not be lost.
    pub fn meet(&mut self, id: ContextId, state: impl FnOnce() -> T) -> Option<&T> {
        if id.creator != self.me && !self.entries.contains_key(&id.number) {
            self.entries.insert(id.number, Entry { creator: id.creator, reached: BTreeSet::new(), state: state() });
            self.notes.push((id.creator, Note::Reached(id.number)));
        }
        self.entries.get(&id.number).filter(|entry| entry.creator == id.creator).map(|entry| &entry.state)
    }

    /// Ends a context here, and everywhere if it is this worker's own. Returns its state to drop.
    pub fn release(&mut self, number: u64) -> Option<T> {
        let entry = self.entries.remove(&number)?;
        self.notes.extend(entry.reached.into_iter().map(|worker| (worker, Note::Release(number))));
        Some(entry.state)
    }

    /// Acts on a note. Returns a state to drop.
    pub fn receive(&mut self, from: WorkerId, note: Note) -> Option<T> {
        match note {
            Note::Release(number) if self.entries.get(&number)?.creator == from => return self.release(number),
            Note::Release(_) => {}
            Note::Reached(number) => match self.entries.get_mut(&number) {
                Some(entry) => drop(entry.reached.insert(from)),
                None => self.notes.push((from, Note::Release(number))),
            },
        }
        None
    }

    /// Ends the contexts whose creator `is_lost`. Returns their states to drop.
    pub fn lose(&mut self, is_lost: impl Fn(WorkerId) -> bool) -> Vec<T> {
        let numbers: Vec<u64> = self.entries.iter().filter(|(_, e)| is_lost(e.creator)).map(|(n, _)| *n).collect();
        numbers.into_iter().filter_map(|number| Some(self.entries.remove(&number)?.state)).collect()
    }
}
