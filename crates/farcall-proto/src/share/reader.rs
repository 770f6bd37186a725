//! The reader's part: waits for its host's keeper, and finds another if that fails.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Effect, Failure, Found, Host, Location, Note, Pieces, STALL, Sharing};
use crate::WorkerId;
use crate::refs::RefKey;

pub(super) struct Read {
    key: RefKey,
    size: u64,
    pieces: Pieces,
    /// `None` while the owner is asked for one.
    keeper: Option<WorkerId>,
    silence: Duration,
}

impl<H: Host> Sharing<H> {
    /// Begins to read these `pieces` of a snapshot of `size` bytes, from the `keeper` that its owner has named. It
    /// ends with one [`Effect::Read`] of this `number`.
    pub fn read(&mut self, number: u64, key: RefKey, size: u64, pieces: &Pieces, keeper: WorkerId) {
        if self.lost.contains(&key.owner) {
            return self.effects.push(Effect::Read(number, Err(Failure::Gone)));
        }
        let pieces = pieces.common(&Pieces::all(size));
        self.reads.insert(number, Read { key, size, pieces, keeper: None, silence: Duration::ZERO });
        if self.lost.contains(&keeper) { self.avoid_keeper(number, keeper) } else { self.turn_to(number, keeper) }
    }

    fn turn_to(&mut self, number: u64, keeper: WorkerId) {
        let is_usable = self.host.is_near(keeper) && !self.lost.contains(&keeper);
        let keeper = if is_usable { keeper } else { self.me };
        let Some(read) = self.reads.get_mut(&number) else { return };
        (read.keeper, read.silence) = (Some(keeper), Duration::ZERO);
        let note = Note::Fill { read: number, key: read.key, size: read.size, pieces: read.pieces.clone() };
        self.send(keeper, note);
    }

    fn avoid_keeper(&mut self, number: u64, avoid: WorkerId) {
        let Some(read) = self.reads.get_mut(&number) else { return };
        read.keeper = None;
        let RefKey { owner, id } = read.key;
        self.send(owner, Note::Locate { read: number, id, avoid });
    }

    pub(super) fn take_keeper(&mut self, from: WorkerId, number: u64, keeper: WorkerId) {
        if self.reads.get(&number).is_some_and(|read| read.key.owner == from && read.keeper.is_none()) {
            self.turn_to(number, keeper);
        }
    }

    pub(super) fn take_filled(&mut self, from: WorkerId, number: u64, location: Option<Location>) {
        if self.reads.get(&number).is_some_and(|read| read.keeper == Some(from)) {
            match location {
                Some(location) => self.end_read(number, Ok(Found::There(from, location))),
                None => self.avoid_keeper(number, from),
            }
        }
    }

    pub(super) fn end_read(&mut self, number: u64, outcome: Result<Found<H::Memory>, Failure>) {
        if self.reads.remove(&number).is_some() {
            self.effects.push(Effect::Read(number, outcome));
        }
    }

    pub(super) fn tick_as_reader(&mut self, step: Duration, heard: &BTreeSet<WorkerId>) {
        let mut stalled = Vec::new();
        for (number, read) in &mut self.reads {
            let Some(keeper) = read.keeper.filter(|keeper| ![self.me, read.key.owner].contains(keeper)) else {
                continue;
            };
            read.silence = if heard.contains(&keeper) { Duration::ZERO } else { read.silence + step };
            if read.silence >= STALL {
                stalled.push((*number, keeper));
            }
        }
        for (number, keeper) in stalled {
            self.avoid_keeper(number, keeper);
        }
    }

    pub(super) fn lose_as_reader(&mut self, worker: WorkerId) {
        let reads: Vec<_> = self.reads.iter().map(|(number, read)| (*number, read.key.owner, read.keeper)).collect();
        for (number, owner, keeper) in reads {
            if owner == worker {
                self.end_read(number, Err(Failure::Gone));
            } else if keeper == Some(worker) {
                self.avoid_keeper(number, worker);
            }
        }
    }
}
