//! Remote references: drives the counting machine, and carries out what it asks for.

mod handle;
mod slot;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farcall_proto::WorkerId;
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::refs::{Counts, Effect, Note, RefId, RefKey, Refs};
use parking_lot::Mutex;

use crate::local::Local;
use crate::net::{Network, Urgency};
use crate::scheduler::Scheduler;
use crate::{Error, Notify, Value};
pub use handle::Ref;
use slot::Slot;

type Machine = Refs<Arc<Slot>>;

/// What lives for as long as this worker holds a reference, and has not lost the worker that it came from.
struct Attachment {
    origin: WorkerId,
    _item: Box<dyn Send>,
}

pub(crate) struct References {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    machine: Mutex<Machine>,
    serials: AtomicU64,
    attached: Mutex<BTreeMap<RefKey, Attachment>>,
    /// Notified when a value is made, a hold is confirmed or a worker is lost.
    changed: Notify,
}

impl References {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>, network: &Arc<Network>) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            machine: Mutex::new(Refs::new(local.id())),
            serials: AtomicU64::new(0),
            attached: Mutex::default(),
            changed: Notify::default(),
        })
    }

    /// A reference to a value that this worker has already.
    pub fn own(self: &Arc<Self>, value: Value) -> Result<Ref, Error> {
        self.local.check_running()?;
        self.local.check_member("owns no values. Make the value on a member, with remote()")?;
        Ok(self.keep(value))
    }

    /// The same for a value of the agent's own.
    pub fn keep(self: &Arc<Self>, value: Value) -> Ref {
        let reference = self.create(self.local.id());
        reference.fulfil(Ok(value));
        reference
    }

    /// Another handle to a value that this worker owns, unless that has been freed.
    pub fn revive(self: &Arc<Self>, key: RefKey) -> Option<Ref> {
        self.update(|machine| machine.export(key, self.local.id()).then(|| Ref::new(self, machine, key, true)))
    }

    /// The first reference to a value that `owner` is about to make.
    pub fn create(self: &Arc<Self>, owner: WorkerId) -> Ref {
        let id = RefId { creator: self.local.id(), serial: self.serials.fetch_add(1, Relaxed) };
        let key = RefKey { owner, id };
        self.update(|machine| {
            machine.create(key);
            Ref::new(self, machine, key, true)
        })
    }

    /// Keeps `item` until this worker loses `origin` or lets go of `key`, which it holds. It replaces an earlier item.
    pub fn attach(&self, key: RefKey, origin: WorkerId, item: Box<dyn Send>) {
        let mut attached = self.attached.lock();
        // Asked under the lock, so that no loss can fall in between.
        if !self.network.has_gone(key.owner) && !self.network.has_gone(origin) && !self.local.is_stopped() {
            attached.insert(key, Attachment { origin, _item: item });
        }
    }

    /// The workers that hold `key`, if this one owns it.
    pub fn holders_of(&self, key: RefKey) -> Vec<WorkerId> {
        if key.owner == self.local.id() { self.machine.lock().holders_of(key.id) } else { Vec::new() }
    }

    pub fn counts(&self) -> Counts {
        self.machine.lock().counts()
    }

    /// Whether every reference that this worker forwarded to one of the `concerned` has landed.
    pub fn is_settled_with(&self, concerned: impl Fn(WorkerId) -> bool) -> bool {
        self.machine.lock().is_settled_with(concerned)
    }

    /// Notes that a message to `to` carries these. Gives their keys, and whether each is live.
    pub fn export(&self, handles: &[Ref], to: WorkerId) -> Vec<(RefKey, bool)> {
        if handles.is_empty() {
            return Vec::new();
        }
        self.update(|machine| {
            let export = |handle: &Ref| (handle.key(), handle.is_counted() && machine.export(handle.key(), to));
            handles.iter().map(export).collect()
        })
    }

    /// Makes handles of the references in a message from `from`.
    pub fn import(self: &Arc<Self>, keys: Vec<(RefKey, bool)>, from: WorkerId) -> Vec<Ref> {
        if keys.is_empty() {
            return Vec::new();
        }
        self.update(|machine| {
            let import = |(key, live)| {
                if live {
                    machine.import(key, from);
                }
                Ref::new(self, machine, key, live)
            };
            keys.into_iter().map(import).collect()
        })
    }

    pub fn receive(&self, from: WorkerId, note: Note) {
        self.update(|machine| machine.receive(from, note));
        if matches!(note, Note::Confirm(..)) {
            self.changed.notify();
        }
    }

    /// Notes that a worker is gone. `members` are those that it may have forwarded references to.
    pub fn lose(&self, worker: WorkerId, members: Vec<WorkerId>) {
        self.update(|machine| machine.lose(worker, members));
        self.attached.lock().retain(|key, attached| key.owner != worker && attached.origin != worker);
        self.changed.notify();
    }

    /// Forgets a lost worker, unless its references are still being settled. Returns whether it did.
    pub fn forget(&self, worker: WorkerId) -> bool {
        self.machine.lock().forget(worker)
    }

    /// Frees every value, once the worker has stopped.
    pub fn clear(&self) {
        self.update(Refs::clear);
        self.attached.lock().clear();
        self.changed.notify();
    }

    fn update<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        self.update_freeing_with(change, |value| self.scheduler.discard(value))
    }

    /// Changes the machine, and then carries out its effects without its lock.
    fn update_freeing_with<T>(&self, change: impl FnOnce(&mut Machine) -> T, free: impl Fn(Value)) -> T {
        let mut machine = self.machine.lock();
        let (result, effects) = (change(&mut machine), machine.effects());
        drop(machine);
        for effect in effects {
            match effect {
                Effect::Send(to, note) => {
                    if let Note::Release { id, .. } = note {
                        self.attached.lock().remove(&RefKey { owner: to, id });
                    }
                    // Nobody waits for these two, so they share a write with whatever goes next.
                    let patient = matches!(note, Note::Release { .. } | Note::Landed(_));
                    let urgency = if patient { Urgency::Soon } else { Urgency::Now };
                    self.network.tell_worker(to, Control::Refs(note), urgency);
                }
                Effect::Watch(worker) => self.network.watch(worker),
                Effect::Free(_, slot) => {
                    if let Some(value) = slot.free() {
                        free(value);
                    }
                }
                Effect::Orphan(id, slot) => {
                    let cause = "it was gone before its request to make this reference's value arrived";
                    self.fulfil(&slot, Err(Fault::new(FaultKind::Lost(id.creator), cause)));
                }
            }
        }
        result
    }

    fn fulfil(&self, slot: &Slot, outcome: Result<Value, Fault>) {
        slot.fulfil(outcome, &self.scheduler);
        self.changed.notify();
    }
}
