//! The keeper's part: holds its host's copy, and hands it to readers and to other keepers.

mod orders;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Effect, Failure, Found, Host, LINGER, Note, Pieces, Sharing, span_of};
use crate::refs::RefKey;
use crate::{Violation, WorkerId, limits};
use orders::Order;

pub(super) struct HostCopy<M> {
    serial: u64,
    pub size: u64,
    pub held: Pieces,
    pub memory: M,
    /// No piece is in two of them.
    orders: BTreeMap<u64, Order>,
    waiters: Vec<Waiter>,
    /// What other keepers have asked for, and has not come yet.
    owed: BTreeMap<WorkerId, Pieces>,
    idle: Duration,
}

struct Waiter {
    reader: WorkerId,
    read: u64,
    missing: Pieces,
}

impl<M> HostCopy<M> {
    pub fn new(serial: u64, size: u64, held: Pieces, memory: M) -> Self {
        let (orders, waiters, owed, idle) = Default::default();
        Self { serial, size, held, memory, orders, waiters, owed, idle }
    }

    fn unordered(&self, pieces: &Pieces) -> Pieces {
        self.orders.values().fold(pieces.without(&self.held), |left, order| left.without(&order.missing))
    }

    /// The other workers that wait for it, and should go on waiting. Other hosts may do better without this one.
    fn dependants(&self) -> impl Iterator<Item = WorkerId> {
        let is_cut_off = self.orders.values().any(Order::is_cut_off);
        self.waiters.iter().map(|waiter| waiter.reader).chain(self.owed.keys().copied().filter(move |_| !is_cut_off))
    }
}

impl<H: Host> Sharing<H> {
    pub(super) fn fill(
        &mut self,
        reader: WorkerId,
        read: u64,
        key: RefKey,
        size: u64,
        pieces: Pieces,
    ) -> Result<(), Violation> {
        if !pieces.without(&Pieces::all(size)).is_empty() {
            return Err(Violation::Malformed("list of pieces"));
        }
        if let Err(failure) = self.ensure_copy(key, size) {
            self.answer(reader, read, Err(failure));
            return Ok(());
        }
        let copy = self.copies.get_mut(&key).expect("it was made above");
        let unordered = copy.unordered(&pieces);
        copy.waiters.push(Waiter { reader, read, missing: pieces.without(&copy.held) });
        copy.idle = Duration::ZERO;
        self.order(key, unordered);
        self.answer_waiters(key);
        Ok(())
    }

    fn ensure_copy(&mut self, key: RefKey, size: u64) -> Result<(), Failure> {
        if let Some(copy) = self.copies.get(&key) {
            return if copy.size == size { Ok(()) } else { Err(Failure::Gone) };
        }
        if key.owner == self.me || self.lost.contains(&key.owner) {
            return Err(Failure::Gone);
        }
        let (memory, serial) = (self.host.allocate(size).map_err(Failure::Memory)?, self.fresh_serial());
        self.copies.insert(key, HostCopy::new(serial, size, Pieces::default(), memory));
        Ok(())
    }

    fn answer_waiters(&mut self, key: RefKey) {
        let Some(copy) = self.copies.get_mut(&key) else { return };
        let served: Vec<Waiter> = copy.waiters.extract_if(.., |waiter| waiter.missing.is_empty()).collect();
        let memory = copy.memory.clone();
        for Waiter { reader, read, .. } in served {
            self.answer(reader, read, Ok(memory.clone()));
        }
    }

    fn answer(&mut self, reader: WorkerId, read: u64, outcome: Result<H::Memory, Failure>) {
        if reader == self.me {
            return self.end_read(read, outcome.map(Found::Here));
        }
        let location = outcome.ok().and_then(|memory| self.host.locate(&memory));
        self.send(reader, Note::Filled { read, location });
    }

    pub(super) fn serve(&mut self, to: WorkerId, key: RefKey, serial: u64, pieces: Pieces) -> Result<(), Violation> {
        Violation::check("a count of pieces asked for", pieces.count(), limits::PIECES_ASKED)?;
        let can_serve = |copy: &&mut HostCopy<_>| copy.serial == serial && copy.unordered(&pieces).is_empty();
        let Some(copy) = self.copies.get_mut(&key).filter(can_serve) else {
            self.send(to, Note::Lacking(key));
            return Ok(());
        };
        copy.idle = Duration::ZERO;
        let (at_hand, later) = (pieces.common(&copy.held), pieces.without(&copy.held));
        self.effects.extend(at_hand.iter().map(|piece| Effect::Piece(to, key, piece, copy.memory.clone())));
        if !later.is_empty() {
            let owed = copy.owed.entry(to).or_default();
            *owed = owed.with(&later);
        }
        Ok(())
    }

    /// Takes in a piece. `bytes` is the reason instead if there was no memory to receive it.
    pub fn take_piece(
        &mut self,
        from: WorkerId,
        key: RefKey,
        piece: u32,
        bytes: Result<&[u8], String>,
    ) -> Result<(), Violation> {
        self.heard.insert(from);
        // A source that was passed over may yet send what another has sent meanwhile.
        let Some(copy) = self.copies.get_mut(&key) else { return Ok(()) };
        let Some(order) = copy.order_of(piece) else { return Ok(()) };
        let span = span_of(piece, copy.size);
        if bytes.as_ref().is_ok_and(|bytes| bytes.len() as u64 != span.end - span.start) {
            return Err(Violation::Malformed("piece: it has the wrong size"));
        }
        if let Err(reason) = bytes.and_then(|bytes| self.host.write(&copy.memory, span.start, bytes)) {
            self.give_up_copy(key, &Failure::Memory(reason));
            return Ok(());
        }
        copy.held.insert(piece);
        copy.idle = Duration::ZERO;
        copy.owed.retain(|keeper, owed| {
            if owed.remove(piece) {
                self.effects.push(Effect::Piece(*keeper, key, piece, copy.memory.clone()));
            }
            !owed.is_empty()
        });
        for waiter in &mut copy.waiters {
            waiter.missing.remove(piece);
        }
        self.note_arrival(key, order, piece);
        self.answer_waiters(key);
        Ok(())
    }

    /// Drops a copy of which the owner still knows.
    fn give_up_copy(&mut self, key: RefKey, failure: &Failure) {
        if let Some(copy) = self.copies.get(&key) {
            self.send(key.owner, Note::Dropped { id: key.id, copy: copy.serial });
            self.drop_copy(key, failure);
        }
    }

    pub(super) fn drop_copy(&mut self, key: RefKey, failure: &Failure) {
        let Some(HostCopy { memory, waiters, owed, .. }) = self.copies.remove(&key) else { return };
        self.effects.push(Effect::Free(memory));
        for Waiter { reader, read, .. } in waiters {
            self.answer(reader, read, Err(failure.clone()));
        }
        for keeper in owed.into_keys() {
            self.send(keeper, Note::Lacking(key));
        }
    }

    pub(super) fn tick_as_keeper(&mut self, step: Duration, heard: &BTreeSet<WorkerId>) {
        self.pass_over_the_silent(step, heard);
        let (mut dependants, mut unused) = (BTreeSet::new(), Vec::new());
        for (key, copy) in self.copies.iter_mut().filter(|(key, _)| key.owner != self.me) {
            dependants.extend(copy.dependants());
            // Part of this step lay before the copy was last used.
            let has_lingered = copy.idle >= LINGER;
            copy.idle += step;
            if has_lingered && copy.orders.is_empty() && self.host.retire(&copy.memory) {
                unused.push(*key);
            }
        }
        for worker in dependants {
            self.send(worker, Note::Busy);
        }
        for key in unused {
            self.give_up_copy(key, &Failure::Gone);
        }
    }

    pub(super) fn lose_as_keeper(&mut self, worker: WorkerId) {
        let orphans: Vec<RefKey> = self.copies.keys().filter(|key| key.owner == worker).copied().collect();
        for key in orphans {
            self.drop_copy(key, &Failure::Gone);
        }
        for copy in self.copies.values_mut() {
            copy.waiters.retain(|waiter| waiter.reader != worker);
            copy.owed.remove(&worker);
        }
        self.pass_over(|_, source| source == worker);
    }
}
