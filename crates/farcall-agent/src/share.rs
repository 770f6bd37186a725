//! Snapshots: drives the sharing machine, and carries out what it asks for.
//!
//! A reader fetches a snapshot as it would any value. The owner's agent replies with an offer, and the reader's ends
//! the call only once the bytes are on its host, with a message whose parts lie in a mapping of them.

mod host;
mod reading;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

use farcall_link::Buffer;
use farcall_link::region::{Region, Regions};
use farcall_proto::envelope::{Control, Envelope};
use farcall_proto::refs::RefKey;
use farcall_proto::share::{Effect, Note, Sharing, span_of};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::call::Caller;
use crate::local::Local;
use crate::message::{Messenger, fresh_lane};
use crate::net::{Network, Urgency};
use crate::refs::References;
use crate::scheduler::Scheduler;
use crate::status::SnapshotStatus;
use host::{Memory, ThisHost};
use reading::Reading;
pub use snapshot::{Download, Snapshot};

pub(crate) struct Snapshots {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    references: Arc<References>,
    messenger: Arc<Messenger>,
    caller: Arc<Caller>,
    pub regions: Regions,
    machine: Mutex<Sharing<ThisHost>>,
    /// By the number of the fetch.
    readings: Mutex<FxHashMap<u64, Reading>>,
    /// Pieces keep their order, so that each can be passed on before the next has come.
    lane: u32,
}

impl Snapshots {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        references: &Arc<References>,
        messenger: &Arc<Messenger>,
        caller: &Arc<Caller>,
    ) -> Arc<Self> {
        let regions = Regions::new(&local.pool);
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            references: references.clone(),
            messenger: messenger.clone(),
            caller: caller.clone(),
            machine: Mutex::new(Sharing::new(local.id(), ThisHost::new(local, network, &regions))),
            regions,
            readings: Mutex::default(),
            lane: fresh_lane(),
        })
    }

    pub fn receive(self: &Arc<Self>, from: WorkerId, note: Note) -> Result<(), Violation> {
        self.update(|machine| machine.receive(from, note))
    }

    pub fn take_piece(
        self: &Arc<Self>,
        from: WorkerId,
        key: RefKey,
        piece: u32,
        bytes: Result<Option<Buffer>, Error>,
    ) -> Result<(), Violation> {
        let bytes = bytes.as_ref().map(|bytes| bytes.as_deref().unwrap_or_default()).map_err(Error::to_string);
        self.update(|machine| machine.take_piece(from, key, piece, bytes))
    }

    /// Notes that `from` has withdrawn a piece, since it had long been out of touch.
    pub fn miss_piece(self: &Arc<Self>, from: WorkerId, key: RefKey) -> Result<(), Violation> {
        self.receive(from, Note::Lacking(key))
    }

    /// Whether any worker is part-way through reading a snapshot of this one's.
    pub fn is_being_read(&self) -> bool {
        self.machine.lock().is_being_read()
    }

    pub fn reached(self: &Arc<Self>, worker: WorkerId, is_linked: bool) {
        self.update(|machine| machine.reached(worker, is_linked));
    }

    pub fn tick(self: &Arc<Self>, step: Duration) {
        self.update(|machine| machine.tick(step));
    }

    pub fn lose(self: &Arc<Self>, worker: WorkerId) {
        self.update(|machine| machine.lose(worker));
    }

    pub fn forget(&self, worker: WorkerId) {
        self.machine.lock().forget(worker);
    }

    /// Frees every copy, once the worker has stopped.
    pub fn clear(self: &Arc<Self>) {
        self.regions.close();
        self.update(Sharing::clear);
        let _readings = std::mem::take(&mut *self.readings.lock());
    }

    /// The largest copies that this worker keeps, at most so many.
    pub fn status(&self, most: usize) -> Vec<SnapshotStatus> {
        let mut copies: Vec<_> = self.machine.lock().kept().collect();
        copies.sort_by_key(|copy| std::cmp::Reverse(copy.size));
        let name = |worker| self.network.peer(worker).name();
        let describe = |copy: farcall_proto::share::Kept| SnapshotStatus {
            owner: name(copy.key.owner),
            id: copy.key.id.serial,
            size: copy.size,
            kept: copy.held,
            holders: self.references.holders_of(copy.key).into_iter().map(name).collect(),
        };
        copies.into_iter().take(most).map(describe).collect()
    }

    /// Changes the machine, and then carries out its effects without its lock.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Sharing<ThisHost>) -> T) -> T {
        let mut machine = self.machine.lock();
        let (result, effects) = (change(&mut machine), machine.effects());
        drop(machine);
        for effect in effects {
            match effect {
                Effect::Send(to, note) => self.network.tell_worker(to, Control::Share(note.into()), Urgency::Now),
                Effect::Piece(to, key, piece, memory) => self.send_piece(to, key, piece, &memory),
                Effect::Acknowledge(source) => self.network.acknowledge(&self.network.peer(source)),
                Effect::Reach(worker) => {
                    if let Some(is_linked) = self.network.try_link(&self.network.peer(worker)) {
                        self.reached(worker, is_linked);
                    }
                }
                Effect::Read(number, outcome) => self.take_outcome(number, outcome),
                Effect::Free(memory) => drop(memory),
            }
        }
        result
    }

    fn send_piece(&self, to: WorkerId, key: RefKey, piece: u32, region: &Memory) {
        let bytes = Region::part(region, span_of(piece, region.size()));
        self.messenger.send_expendable(&self.network.peer(to), Envelope::Piece(key, piece), bytes, self.lane);
    }
}
