//! Actors: drives their machine, and carries out what it asks for.
//!
//! An instance is a reference's value, so it lives while any worker has a handle. An actor that may restart has a
//! second reference, its *anchor*, which the creator owns. That counts the handles even while no instance does.

mod backlog;
mod creating;
mod handle;
mod instance;
mod outbound;
mod owning;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use farcall_proto::WorkerId;
use farcall_proto::actors::{self, ActorId, Effect, Ending, InstanceId, Note};
use farcall_proto::card::Card;
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::refs::RefId;
use parking_lot::Mutex;

use crate::call::Caller;
use crate::local::Local;
use crate::message::Messenger;
use crate::net::{Network, Urgency};
use crate::refs::References;
use crate::scheduler::Scheduler;
use crate::{Error, Notify, Outgoing, Ref};
pub use creating::Blueprint;
pub use handle::Actor;
pub(crate) use instance::{Dependant, Instance, TurnTaker, Visit};
pub(crate) use owning::is_actors_own;

/// A message that the runtime has copied, and that can be sent to any worker, any number of times.
pub trait Stored: Send + Sync {
    /// The message. Call it within the runtime.
    fn message(&self) -> Result<Outgoing<'static>, Error>;

    /// Its bytes.
    fn size(&self) -> u64;
}

pub(crate) struct Actors {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    references: Arc<References>,
    messenger: Arc<Messenger>,
    caller: Arc<Caller>,
    tables: Mutex<Tables>,
    serials: AtomicU64,
    /// Notified when an actor is placed, found, moved or stopped.
    changed: Notify,
}

struct Tables {
    machine: actors::Actors<Ref>,

    owned: BTreeMap<InstanceId, owning::Owned>,
    /// Instances whose first calls have overtaken the request that makes them.
    early: BTreeMap<RefId, Arc<Instance>>,

    recipes: BTreeMap<ActorId, creating::Recipe>,
    /// The named actors whose first instance is waited for.
    placements: BTreeMap<ActorId, Option<Result<(), Ending>>>,

    /// For each followed actor, what this worker's handles to it share.
    handles: BTreeMap<ActorId, Weak<handle::Handle>>,
    backlogs: BTreeMap<ActorId, backlog::Backlog>,
    lookups: BTreeMap<u64, Option<handle::Found>>,
    stops: BTreeSet<u64>,

    outbound: BTreeMap<(WorkerId, outbound::Traffic), outbound::Queue>,
}

impl Tables {
    fn new(me: WorkerId) -> Self {
        let (owned, early, recipes, placements, handles, backlogs, lookups, stops, outbound) = Default::default();
        let machine = actors::Actors::new(me);
        Self { machine, owned, early, recipes, placements, handles, backlogs, lookups, stops, outbound }
    }
}

impl Actors {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        references: &Arc<References>,
        messenger: &Arc<Messenger>,
        caller: &Arc<Caller>,
    ) -> Arc<Self> {
        let mut tables = Tables::new(local.id());
        if !local.id().is_client() {
            tables.machine.join(local.id(), local.name());
        }
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            references: references.clone(),
            messenger: messenger.clone(),
            caller: caller.clone(),
            tables: Mutex::new(tables),
            serials: AtomicU64::new(0),
            changed: Notify::default(),
        })
    }

    pub fn receive(self: &Arc<Self>, from: WorkerId, note: Note) {
        self.update(|tables| tables.machine.receive(from, note));
    }

    /// Notes a new member or client.
    pub fn join(self: &Arc<Self>, card: &Card) {
        self.update(|tables| {
            // Asked under the lock, so that its loss cannot fall in between.
            if !self.network.has_gone(card.id) {
                tables.machine.join(card.id, &card.name);
            }
        });
    }

    pub fn lose(self: &Arc<Self>, worker: WorkerId) {
        let orphans: BTreeMap<_, _> = self.update(|tables| {
            tables.machine.lose(worker);
            let orphans;
            (orphans, tables.early) =
                std::mem::take(&mut tables.early).into_iter().partition(|(id, _)| id.creator == worker);
            orphans
        });
        for instance in orphans.into_values() {
            instance
                .end(Fault::new(FaultKind::Lost(worker), "it was gone before its request to make the actor arrived"));
        }
    }

    /// Restarts nothing from now on, since the group is ending.
    pub fn stop_restarting(self: &Arc<Self>) {
        self.update(|tables| {
            for actor in tables.recipes.keys() {
                tables.machine.abandon(*actor);
            }
        });
    }

    /// Ends every instance, and forgets everything, once the worker has stopped.
    pub fn clear(&self) {
        let tables = std::mem::replace(&mut *self.tables.lock(), Tables::new(self.local.id()));
        for instance in tables.owned.values().map(|owned| &owned.instance).chain(tables.early.values()) {
            instance.end(Error::Stopped.into());
        }
        self.scheduler.discard(Arc::new(Mutex::new(tables)));
        self.changed.notify();
    }

    fn fresh_serial(&self) -> u64 {
        self.serials.fetch_add(1, Relaxed)
    }

    /// Changes the tables, and then carries out the machine's effects without their lock.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Tables) -> T) -> T {
        let mut tables = self.tables.lock();
        let (result, effects) = (change(&mut tables), tables.machine.effects());
        // Under the same lock, so that an instance which has ended is never handed out.
        let effects: Vec<_> = effects.into_iter().map(|effect| (tables.take_ended(&effect), effect)).collect();
        drop(tables);
        for (ended, effect) in effects {
            match effect {
                Effect::Send(to, note) => self.network.tell_worker(to, Control::Actors(note.into()), Urgency::Now),
                Effect::Begin(instance) => self.begin(instance),
                Effect::End(_, ending) => self.end(ended, ending),
                Effect::Give(to, instance, lookup) => self.hand_over(to, instance, lookup),
                Effect::Make(instance, owner) => self.make_again(instance, owner),
                Effect::Placed(actor, outcome) => self.note_placement(actor, outcome),
                Effect::Retire(actor) => self.retire(actor),
                Effect::Moved(actor) => self.resume_backlog(actor),
                Effect::Stopped(number) => {
                    self.tables.lock().stops.remove(&number);
                    self.changed.notify();
                }
                Effect::Release(reference) => drop(reference),
            }
        }
        result
    }
}
