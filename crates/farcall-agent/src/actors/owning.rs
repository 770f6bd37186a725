//! The owner's side: finds the instance that a request is for, and hands out handles to it.

use std::sync::{Arc, Weak};

use farcall_proto::actors::{Charter, Effect, Ending, Handover, InstanceId};
use farcall_proto::envelope::{Envelope, Fault, FaultKind};
use farcall_proto::refs::RefKey;
use farcall_proto::{Violation, WorkerId};

use super::creating::Anchor;
use super::{Actors, Instance, Tables};
use crate::net::Urgency;
use crate::status::ActorStatus;
use crate::{Direction, Error, Outgoing, Ref, Value};

pub(super) struct Owned {
    pub instance: Arc<Instance>,
    key: RefKey,
    /// A named instance keeps its own reference, and its actor's anchor if there is one.
    kept: Vec<Ref>,
}

/// The value of the reference to an instance. It is dropped when no handle is left.
struct Tenancy {
    instance: Arc<Instance>,
    actors: Weak<Actors>,
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let actors = self.actors.upgrade().filter(|actors| !actors.local.is_stopped());
        if let (Some(actors), Some(charter)) = (actors, self.instance.charter.get()) {
            actors.update(|tables| tables.machine.disown(charter.instance));
        }
    }
}

/// Whether a reference's value only serves an actor, and so is none of the runtime's.
pub(crate) fn is_actors_own(value: &Value) -> bool {
    value.is::<Tenancy>() || value.is::<Anchor>()
}

impl Tables {
    /// Removes the instance that `effect` ends, if it ends one.
    pub(super) fn take_ended(&mut self, effect: &Effect<Ref>) -> Option<Owned> {
        if let Effect::End(instance, _) = effect { self.owned.remove(instance) } else { None }
    }
}

impl Actors {
    /// The instance that a reference of this worker's stands for. The first request for it makes its place.
    pub fn instance_of(self: &Arc<Self>, reference: &Ref) -> Result<Arc<Instance>, Error> {
        if reference.value().is_none() {
            let instance = Instance::new(&self.local, &self.scheduler);
            let instance = self.tables.lock().early.entry(reference.key().id).or_insert(instance).clone();
            reference.fulfil(Ok(Arc::new(Tenancy { instance, actors: Arc::downgrade(self) })));
        }
        let value = reference.value().unwrap_or(Err(Error::Stopped))?;
        let tenancy = value.downcast_ref::<Tenancy>().ok_or_else(|| Error::Message("that is no actor".into()))?;
        Ok(tenancy.instance.clone())
    }

    /// Takes in an instance whose request has come from `creator`. Its constructor runs once its name is granted.
    pub fn own(
        self: &Arc<Self>,
        creator: WorkerId,
        instance: &Arc<Instance>,
        charter: Charter,
        kept: (Ref, Option<Ref>),
    ) -> Result<(), Violation> {
        let (id, name, (reference, anchor)) = (charter.instance, charter.name.clone(), kept);
        let key = reference.key();
        let kept = if name.is_some() { [reference].into_iter().chain(anchor).collect() } else { Vec::new() };
        let is_sound = charter.check().is_ok() && id.actor.creator == creator && instance.charter.set(charter).is_ok();
        let mut owned = Some(Owned { instance: instance.clone(), key, kept });
        self.update(|tables| {
            if is_sound && tables.machine.own(id, name) {
                tables.early.remove(&key.id);
                tables.owned.extend(owned.take().map(|owned| (id, owned)));
            }
        });
        if owned.is_none() { Ok(()) } else { Err(Violation::Malformed("request to make an actor")) }
    }

    pub(super) fn begin(&self, id: InstanceId) {
        let instance = self.tables.lock().owned.get(&id).map(|owned| owned.instance.clone());
        if let Some(instance) = instance {
            instance.begin();
        }
    }

    pub(super) fn end(&self, owned: Option<Owned>, ending: Ending) {
        let Some(Owned { instance, .. }) = &owned else { return };
        let Some(charter) = instance.charter.get() else { return };
        let fault = match ending {
            Ending::Superseded => {
                let cause = format!("{} has been made again elsewhere, since its creator lost it", title(charter));
                Fault::new(FaultKind::Lost(self.local.id()), cause)
            }
            other => self.explain(charter, other).into(),
        };
        instance.end(fault);
    }

    /// The error of an actor that has come to this end.
    pub(super) fn explain(&self, charter: &Charter, ending: Ending) -> Error {
        match ending {
            Ending::Stopped | Ending::Superseded => Error::Message(format!("{} has been stopped", title(charter))),
            Ending::NameTaken(holder) => {
                let (name, holder) = (charter.name.as_deref().unwrap_or_default(), self.network.peer(holder).name());
                Error::Message(format!(
                    "the name {name:?} is already taken: {holder} has an actor of that name. Look that one up, or stop it first"
                ))
            }
            Ending::Lost(owner) => self.network.peer(owner).check_live().err().unwrap_or(Error::Stopped),
        }
    }

    pub(super) fn hand_over(&self, to: WorkerId, id: InstanceId, lookup: Option<u64>) {
        let tables = self.tables.lock();
        let owned = tables.owned.get(&id);
        let found = owned.and_then(|owned| Some((owned.instance.charter.get()?.clone(), owned.key)));
        let anchor = owned.and_then(|owned| owned.kept.get(1).cloned());
        drop(tables);
        let peer = self.network.peer(to);
        let Some((charter, reference)) = found.and_then(|(charter, key)| Some((charter, self.references.revive(key)?)))
        else {
            // It has ended or is about to, and the machine sends its withdrawal.
            return;
        };
        let refs = [reference].into_iter().chain(anchor.filter(|_| lookup.is_some())).collect();
        let envelope = |contents| Envelope::Handover(Box::new(Handover { charter, lookup }), contents);
        let packed = self.messenger.pack(&peer, Direction::Reply, Outgoing { refs, ..Outgoing::default() }, None);
        let _peer_finds_it_withdrawn =
            packed.and_then(|packed| self.messenger.transmit(&peer, packed, 0, Urgency::Now, envelope));
    }

    /// How many instances this worker owns, and at most `most` of them, those with the longest queues first.
    pub fn status(&self, most: usize) -> (usize, Vec<ActorStatus>) {
        let instances: Vec<_> = self.tables.lock().owned.values().map(|owned| owned.instance.clone()).collect();
        let describe = |instance: &Arc<Instance>| {
            let (charter, load) = (instance.charter.get()?, instance.load());
            let InstanceId { actor, generation } = charter.instance;
            Some(ActorStatus {
                class: charter.class.clone(),
                name: charter.name.clone(),
                creator: self.network.find(actor.creator).map_or_else(|| "a client".into(), |peer| peer.name()),
                is_made: load.is_made,
                running: load.running,
                concurrency: charter.concurrency,
                queued: load.queued,
                restarts: generation,
                most_restarts: charter.restarts,
            })
        };
        let mut actors: Vec<ActorStatus> = instances.iter().filter_map(describe).collect();
        actors.sort_by_key(|actor| std::cmp::Reverse((actor.queued, actor.running, actor.name.is_some())));
        actors.truncate(most);
        (instances.len(), actors)
    }
}

/// What errors call an actor.
pub(super) fn title(charter: &Charter) -> String {
    match &charter.name {
        Some(name) => format!("the actor {name:?} ({})", charter.class),
        None => format!("the actor {}", charter.class),
    }
}
