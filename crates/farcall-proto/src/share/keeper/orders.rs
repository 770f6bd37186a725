//! How a keeper gets the pieces that it lacks.

use std::collections::BTreeSet;
use std::time::Duration;

use super::HostCopy;
use crate::refs::RefKey;
use crate::share::{Effect, Host, Note, Pieces, STALL, Sharing, Source};
use crate::{WorkerId, limits};

pub(super) struct Order {
    pub missing: Pieces,
    /// `None` while the owner is asked for one.
    source: Option<Source>,
    /// Those of the missing pieces that the source has not been asked for. `None` until it has been reached.
    unasked: Option<Pieces>,
    silence: Duration,
}

impl Order {
    fn unrouted(missing: Pieces) -> Self {
        Self { missing, source: None, unasked: None, silence: Duration::ZERO }
    }

    /// Whether it has long waited for the owner, since any other source would have been passed over by now.
    pub fn is_cut_off(&self) -> bool {
        self.silence >= 2 * STALL
    }

    /// What to ask the source for now. That is done in batches, each when half of the window is free.
    fn next_batch(&mut self) -> Option<(Source, Pieces)> {
        let (source, unasked) = (self.source?, self.unasked.as_mut().filter(|unasked| !unasked.is_empty())?);
        let asked = self.missing.count() - unasked.count();
        (asked <= limits::PIECES_ASKED / 2).then(|| (source, unasked.take_first(limits::PIECES_ASKED - asked)))
    }
}

impl<M> HostCopy<M> {
    /// The number of the order in which `piece` is missing.
    pub(super) fn order_of(&self, piece: u32) -> Option<u64> {
        self.orders.iter().find(|(_, order)| order.missing.contains(piece)).map(|(number, _)| *number)
    }
}

impl<H: Host> Sharing<H> {
    pub(super) fn order(&mut self, key: RefKey, pieces: Pieces) {
        let number = self.fresh_serial();
        let Some(copy) = self.copies.get_mut(&key).filter(|_| !pieces.is_empty()) else { return };
        copy.orders.insert(number, Order::unrouted(pieces.clone()));
        let note = Note::Order { id: key.id, copy: copy.serial, order: number, pieces };
        self.send(key.owner, note);
    }

    fn order_mut(&mut self, key: RefKey, number: u64) -> Option<&mut Order> {
        self.copies.get_mut(&key)?.orders.get_mut(&number)
    }

    /// The orders for which `concerns` is true, given the snapshot and the order.
    fn orders_where(&mut self, mut concerns: impl FnMut(RefKey, &mut Order) -> bool) -> Vec<(RefKey, u64)> {
        let mut found = Vec::new();
        for (key, copy) in &mut self.copies {
            for (number, order) in &mut copy.orders {
                if concerns(*key, order) {
                    found.push((*key, *number));
                }
            }
        }
        found
    }

    pub(in crate::share) fn take_route(&mut self, key: RefKey, number: u64, source: Source) {
        let is_useless = source.worker == self.me || self.lost.contains(&source.worker);
        let Some(order) = self.order_mut(key, number).filter(|order| order.source.is_none()) else { return };
        (order.source, order.silence) = (Some(source), Duration::ZERO);
        if is_useless {
            self.reorder(key, number);
        } else if source.worker == key.owner {
            self.begin_asking(key, number);
        } else {
            self.effects.push(Effect::Reach(source.worker));
        }
    }

    /// Takes the outcome of [`Effect::Reach`].
    pub fn reached(&mut self, worker: WorkerId, is_linked: bool) {
        let awaits = |order: &Order| order.unasked.is_none() && order.source.is_some_and(|from| from.worker == worker);
        for (key, number) in self.orders_where(|_, order| awaits(order)) {
            if is_linked { self.begin_asking(key, number) } else { self.reorder(key, number) }
        }
    }

    fn begin_asking(&mut self, key: RefKey, number: u64) {
        if let Some(order) = self.order_mut(key, number) {
            (order.unasked, order.silence) = (Some(order.missing.clone()), Duration::ZERO);
            self.ask(key, number);
        }
    }

    fn ask(&mut self, key: RefKey, number: u64) {
        if let Some((source, pieces)) = self.order_mut(key, number).and_then(Order::next_batch) {
            self.send(source.worker, Note::Ask { key, copy: source.copy, pieces });
        }
    }

    pub(super) fn note_arrival(&mut self, key: RefKey, number: u64, piece: u32) {
        let Some(copy) = self.copies.get_mut(&key) else { return };
        let Some(order) = copy.orders.get_mut(&number) else { return };
        order.missing.remove(piece);
        if let Some(unasked) = &mut order.unasked {
            unasked.remove(piece);
        }
        if order.missing.is_empty() {
            // The owner gets a note, which acknowledges too.
            if let Some(source) = order.source.filter(|source| source.worker != key.owner) {
                self.effects.push(Effect::Acknowledge(source.worker));
            }
            copy.orders.remove(&number);
            self.send(key.owner, Note::Done { id: key.id, order: number });
        } else {
            self.ask(key, number);
        }
    }

    fn reorder(&mut self, key: RefKey, number: u64) {
        if let Some(order) = self.order_mut(key, number) {
            *order = Order::unrouted(std::mem::take(&mut order.missing));
            self.send(key.owner, Note::Reorder { id: key.id, order: number });
        }
    }

    /// Asks for another source for each order whose snapshot and source `has_failed`.
    pub(in crate::share) fn pass_over(&mut self, has_failed: impl Fn(RefKey, WorkerId) -> bool) {
        let concerns = |key, order: &mut Order| order.source.is_some_and(|source| has_failed(key, source.worker));
        for (key, number) in self.orders_where(concerns) {
            self.reorder(key, number);
        }
    }

    pub(super) fn pass_over_the_silent(&mut self, step: Duration, heard: &BTreeSet<WorkerId>) {
        let has_stalled = |key: RefKey, order: &mut Order| {
            let awaited = order.source.map_or(key.owner, |source| source.worker);
            order.silence = if heard.contains(&awaited) { Duration::ZERO } else { order.silence + step };
            awaited != key.owner && order.silence >= STALL
        };
        for (key, number) in self.orders_where(has_stalled) {
            self.reorder(key, number);
        }
    }
}
