//! The owner's part: names each host's keeper, and each order's source.
//!
//! Hosts that want the same pieces form a chain, which uses each uplink once. When that has grown long, each host
//! serves a second one, and so they form a tree.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::keeper::HostCopy;
use super::{Failure, Host, Note, Pieces, Sharing, Source, Supply};
use crate::WorkerId;
use crate::refs::{RefId, RefKey};

/// Each host of a chain delays the next by a piece. A chain ends where that adds a quarter to an order's time, and
/// here at the latest, since its slowest host sets the pace of all behind it.
const LONGEST_CHAIN: u64 = 64;
/// After so many sources have failed an order, the owner serves it. Perhaps its keeper can reach nobody else.
const MOST_FAILURES: u32 = 2;

/// What the owner knows of one snapshot's copies.
pub(super) struct Directory {
    all: Pieces,
    /// By host.
    keepers: BTreeMap<String, WorkerId>,
    /// The owner's own too.
    listings: BTreeMap<WorkerId, Listing>,
    /// How many orders there have been.
    ranks: u64,
}

#[derive(Default)]
struct Listing {
    copy: u64,
    host: String,
    held: Pieces,
    orders: BTreeMap<u64, Routed>,
    /// Set from when it has failed another until it is heard from.
    is_passed_over: bool,
}

/// An order that is not done.
struct Routed {
    /// Its place among all orders of the snapshot.
    rank: u64,
    pieces: Pieces,
    source: Option<WorkerId>,
    /// How many hosts a piece passes on its way from one that has it already.
    depth: u64,
    failures: u32,
}

impl Listing {
    /// The depth at which it gets all of an order's pieces, if it does so by earlier orders.
    fn depth_for(&self, order: &Routed) -> Option<u64> {
        let (mut lacking, mut depth) = (order.pieces.without(&self.held), 0);
        for earlier in self.orders.values().filter(|earlier| earlier.rank < order.rank) {
            let left = lacking.without(&earlier.pieces);
            if left != lacking {
                (lacking, depth) = (left, depth.max(earlier.depth));
            }
        }
        lacking.is_empty().then_some(depth)
    }
}

impl Directory {
    /// For each source, how many pieces are ordered from it.
    fn loads(&self) -> BTreeMap<WorkerId, u64> {
        let mut loads = BTreeMap::new();
        for order in self.listings.values().flat_map(|listing| listing.orders.values()) {
            if let Some(source) = order.source {
                *loads.entry(source).or_default() += order.pieces.count();
            }
        }
        loads
    }

    /// The best source for an order of `keeper`'s, and its depth.
    fn choose(&self, keeper: WorkerId, order: &Routed) -> Option<(Source, u64)> {
        let (loads, count) = (self.loads(), order.pieces.count().max(1));
        let (host, longest_chain) = (&self.listings.get(&keeper)?.host, (count / 4).clamp(2, LONGEST_CHAIN));
        let rate = |(worker, listing): (&WorkerId, &Listing)| {
            let depth = listing.depth_for(order).filter(|_| *worker != keeper && !listing.is_passed_over)?;
            // How many orders of this size it serves already. The end of a long chain is as bad as a first branch.
            let served = (loads.get(worker).unwrap_or(&0) + count / 2) / count;
            let crowding = served.max(u64::from(depth >= longest_chain));
            Some(((listing.host != *host, crowding, depth), Source { worker: *worker, copy: listing.copy }))
        };
        let ((.., depth), source) = self.listings.iter().filter_map(rate).min_by_key(|(cost, _)| *cost)?;
        Some((source, depth))
    }

    fn pass_over(&mut self, worker: WorkerId) {
        if let Some(listing) = self.listings.get_mut(&worker).filter(|listing| listing.copy != 0) {
            listing.is_passed_over = true;
        }
    }
}

impl<H: Host> Sharing<H> {
    /// Begins to own a snapshot, all of whose `size` bytes lie in `memory`.
    pub fn publish(&mut self, id: RefId, size: u64, memory: H::Memory) {
        let (all, host) = (Pieces::all(size), self.host.host_of(self.me));
        let keepers = self.host.locate(&memory).map(|_| (host.clone(), self.me)).into_iter().collect();
        let own = Listing { host, held: all.clone(), ..Listing::default() };
        self.copies.insert(RefKey { owner: self.me, id }, HostCopy::new(0, size, all.clone(), memory));
        self.directories.insert(id, Directory { all, keepers, listings: [(self.me, own)].into(), ranks: 0 });
    }

    /// Frees a snapshot, and has every keeper do so.
    pub fn withdraw(&mut self, id: RefId) {
        let Some(directory) = self.directories.remove(&id) else { return };
        self.drop_copy(RefKey { owner: self.me, id }, &Failure::Gone);
        for keeper in directory.listings.into_keys() {
            self.send(keeper, Note::Forget(id));
        }
    }

    /// Where `reader` gets a snapshot of this worker's. The first reader of a host becomes its keeper. The reader
    /// owes a [`Note::Finished`].
    pub fn supply(&mut self, id: RefId, reader: WorkerId) -> Supply {
        if !self.lost.contains(&reader) {
            *self.unfinished.entry(reader).or_default() += 1;
        }
        let keeper = self.keeper_for(id, reader);
        let own = self.copies.get(&RefKey { owner: self.me, id }).filter(|_| keeper == self.me && reader != self.me);
        let location = own.and_then(|copy| self.host.locate(&copy.memory)).filter(|_| self.host.is_near(reader));
        location.map_or(Supply::Kept(keeper), Supply::Mapped)
    }

    /// Whether any worker is part-way through reading a snapshot of this one's.
    pub fn is_being_read(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub(super) fn note_finished(&mut self, reader: WorkerId) {
        if let Entry::Occupied(mut count) = self.unfinished.entry(reader) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn keeper_for(&mut self, id: RefId, reader: WorkerId) -> WorkerId {
        match self.directories.get_mut(&id) {
            Some(directory) if reader != self.me => {
                *directory.keepers.entry(self.host.host_of(reader)).or_insert(reader)
            }
            _ => reader,
        }
    }

    pub(super) fn replace_keeper(&mut self, reader: WorkerId, read: u64, id: RefId, avoid: WorkerId) {
        if let Some(directory) = self.directories.get_mut(&id) {
            directory.keepers.retain(|_, keeper| *keeper != avoid || avoid == self.me);
            directory.pass_over(avoid);
        }
        let keeper = self.keeper_for(id, reader);
        self.send(reader, Note::Keeper { read, keeper });
    }

    pub(super) fn take_order(&mut self, from: Source, id: RefId, order: u64, pieces: Pieces) {
        let is_possible = |directory: &&mut Directory| from.copy != 0 && pieces.without(&directory.all).is_empty();
        let Some(directory) = self.directories.get_mut(&id).filter(is_possible) else {
            return self.send(from.worker, Note::Forget(id));
        };
        let listing = directory.listings.entry(from.worker).or_default();
        if listing.copy < from.copy {
            *listing = Listing { copy: from.copy, host: self.host.host_of(from.worker), ..Listing::default() };
        }
        if listing.copy == from.copy {
            directory.ranks += 1;
            listing.is_passed_over = false;
            listing.orders.insert(order, Routed { rank: directory.ranks, pieces, source: None, depth: 0, failures: 0 });
            self.reroute(from.worker, id, order);
        }
    }

    /// Names a source for an order, other than the one that it has.
    pub(super) fn reroute(&mut self, keeper: WorkerId, id: RefId, number: u64) {
        let Some(directory) = self.directories.get_mut(&id) else { return self.send(keeper, Note::Forget(id)) };
        let taken = directory.listings.get_mut(&keeper).and_then(|listing| listing.orders.remove(&number));
        let Some(mut order) = taken else { return };
        if let Some(failed) = order.source {
            order.failures += 1;
            directory.pass_over(failed);
        }
        let chosen = (order.failures < MOST_FAILURES).then(|| directory.choose(keeper, &order)).flatten();
        let (source, depth) = chosen.unwrap_or((Source { worker: self.me, copy: 0 }, 0));
        (order.source, order.depth) = (Some(source.worker), depth + 1);
        directory.listings.entry(keeper).or_default().orders.insert(number, order);
        self.send(keeper, Note::Route { id, order: number, source });
    }

    pub(super) fn close_order(&mut self, keeper: WorkerId, id: RefId, order: u64) {
        if let Some(listing) = self.directories.get_mut(&id).and_then(|directory| directory.listings.get_mut(&keeper))
            && let Some(order) = listing.orders.remove(&order)
        {
            listing.held = listing.held.with(&order.pieces);
            listing.is_passed_over = false;
        }
    }

    pub(super) fn unlist(&mut self, dropped: Source, id: RefId) {
        if let Some(directory) = self.directories.get_mut(&id)
            && directory.listings.get(&dropped.worker).is_some_and(|listing| listing.copy == dropped.copy)
        {
            directory.listings.remove(&dropped.worker);
        }
    }

    pub(super) fn lose_as_owner(&mut self, worker: WorkerId) {
        self.unfinished.remove(&worker);
        for directory in self.directories.values_mut() {
            directory.keepers.retain(|_, keeper| *keeper != worker);
            directory.listings.remove(&worker);
        }
    }
}
