//! An actor as its users hold it.

use std::sync::Arc;
use std::time::Instant;

use farcall_proto::actors::{ActorId, Charter, Course, Handover, InstanceId, check_actor_name};
use farcall_proto::refs::Status;
use farcall_proto::{Violation, WorkerId};

use super::owning::title;
use super::{Actors, Tables};
use crate::local::KeptAgent;
use crate::{Agent, Error, Ref};

/// A handle to an actor. It follows the actor to each new owner.
#[derive(Clone)]
pub struct Actor(Arc<Handle>);

pub(super) struct Handle {
    actors: Arc<Actors>,
    agent: KeptAgent,
    charter: Charter,
    /// The instance that it began with. For an actor that may restart, the machine has the present one.
    first: Ref,
    anchor: Option<Ref>,
}

/// What a lookup has been given: an instance, its reference, and the anchor.
pub(super) type Found = (Charter, Ref, Option<Ref>);

fn is_dead(reference: &Ref) -> bool {
    reference.status() == Status::Gone
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.charter.restarts == 0 || self.actors.local.is_stopped() {
            return;
        }
        let id = self.charter.instance.actor;
        self.actors.update(|tables| {
            // Another handle may have arrived since the last of these was dropped.
            if tables.handles.get(&id).is_some_and(|handle| handle.strong_count() == 0) {
                tables.handles.remove(&id);
                tables.machine.unfollow(id);
            }
        });
    }
}

impl Actor {
    /// The agent that holds this handle.
    pub fn agent(&self) -> &Arc<Agent> {
        self.0.agent.get()
    }

    /// What the actor is. The generation in it may be an earlier one.
    pub fn charter(&self) -> &Charter {
        &self.0.charter
    }

    pub(super) fn actors(&self) -> &Arc<Actors> {
        &self.0.actors
    }

    pub(super) fn id(&self) -> ActorId {
        self.0.charter.instance.actor
    }

    /// What another worker needs to [adopt](Agent::adopt_actor) it: the latest instance that this one has reached, its
    /// reference, and the anchor.
    pub fn parts(&self) -> (Charter, Ref, Option<Ref>) {
        let Handle { actors, charter, first, anchor, .. } = &*self.0;
        let position = if actors.local.is_stopped() { None } else { actors.tables.lock().machine.position(self.id()) };
        let (generation, reference) = position.unwrap_or((charter.instance.generation, first.clone()));
        (
            Charter { instance: InstanceId { actor: self.id(), generation }, ..charter.clone() },
            reference,
            anchor.clone(),
        )
    }

    /// The instance to send a call to, or `None` if the call must wait for a restart.
    pub fn route(&self) -> Option<Ref> {
        let Handle { actors, charter, first, .. } = &*self.0;
        if charter.restarts == 0 || actors.local.is_stopped() {
            return Some(first.clone());
        }
        let id = self.id();
        actors.update(|tables| if tables.backlogs.contains_key(&id) { None } else { actors.course(tables, id) })
    }

    /// Waits for a [route](Self::route).
    pub fn await_route(&self, deadline: Option<Instant>) -> Result<Ref, Error> {
        let (actors, what) = (&self.0.actors, format!("{} to be made again", title(self.charter())));
        actors.scheduler.wait(&actors.changed, deadline, &what, || self.route())
    }

    /// Whether a blocking call of `method` could never start, if the calling thread runs one of the actor's methods.
    pub fn would_deadlock(&self, route: &Ref, method: &str) -> bool {
        let actors = &self.0.actors;
        route.key().owner == actors.local.id()
            && actors.instance_of(route).is_ok_and(|instance| instance.would_deadlock(method))
    }

    /// Stops the actor, and waits until its name is free.
    pub fn stop(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let (actors, number) = (&self.0.actors, self.begin_stop(true)?);
        let what = format!("{} to stop", title(self.charter()));
        let is_done = || (!actors.tables.lock().stops.contains(&number)).then_some(());
        let outcome = actors.scheduler.wait(&actors.changed, deadline, &what, is_done);
        actors.tables.lock().stops.remove(&number);
        outcome
    }

    pub(super) fn begin_stop(&self, is_awaited: bool) -> Result<u64, Error> {
        let actors = &self.0.actors;
        actors.local.check_running()?;
        let (number, (charter, reference, _)) = (actors.fresh_serial(), self.parts());
        actors.update(|tables| {
            tables.stops.extend(is_awaited.then_some(number));
            tables.machine.stop(number, charter.instance, reference.key().owner, charter.restarts);
        });
        Ok(number)
    }
}

/// Getting handles, and following their actors.
impl Actors {
    /// A handle to the actor of which `reference` stands for an instance.
    pub fn adopt(self: &Arc<Self>, charter: Charter, reference: Ref, anchor: Option<Ref>) -> Actor {
        let (instance, restarts, is_dead) = (charter.instance, charter.restarts, is_dead(&reference));
        let (actors, agent) = (self.clone(), self.local.keep_agent());
        let new = Arc::new(Handle { actors, agent, charter, first: reference.clone(), anchor });
        if restarts == 0 || self.local.is_stopped() {
            return Actor(new);
        }
        Actor(self.update(|tables| {
            tables.machine.follow(instance, reference.key().owner, reference, is_dead, restarts);
            let shared = tables.handles.entry(instance.actor).or_default();
            shared.upgrade().unwrap_or_else(|| {
                *shared = Arc::downgrade(&new);
                new.clone()
            })
        }))
    }

    /// The instance that a followed actor's calls go to, or `None` during a restart.
    pub(super) fn course(&self, tables: &mut Tables, actor: ActorId) -> Option<Ref> {
        match tables.machine.course(actor, |reference| self.network.has_gone(reference.key().owner))? {
            Course::Call(_, reference) => Some(reference),
            Course::Wait => None,
        }
    }

    /// Waits until an actor has `name`.
    pub fn look_up(self: &Arc<Self>, name: &str, deadline: Option<Instant>) -> Result<Actor, Error> {
        self.local.check_running()?;
        check_actor_name(name).map_err(Error::Message)?;
        let number = self.fresh_serial();
        self.update(|tables| {
            tables.lookups.insert(number, None);
            tables.machine.look_up(number, name.to_owned());
        });
        let what = format!("an actor named {name:?}: no live actor has that name");
        let take = || self.tables.lock().lookups.get_mut(&number)?.take();
        let found = self.scheduler.wait(&self.changed, deadline, &what, take);
        let _late = self.update(|tables| {
            tables.machine.end_lookup(number);
            tables.lookups.remove(&number)
        });
        let (charter, reference, anchor) = found?;
        if let Some(anchor) = &anchor {
            anchor.confirm(deadline)?;
        }
        Ok(self.adopt(charter, reference, anchor))
    }

    /// Takes an owner's answer to a lookup or to a follower.
    pub fn take_handover(
        self: &Arc<Self>,
        owner: WorkerId,
        handover: Handover,
        refs: Vec<Ref>,
    ) -> Result<(), Violation> {
        let (Handover { charter, lookup }, mut refs) = (handover, refs.into_iter());
        let reference = refs.next().filter(|reference| reference.key().owner == owner && charter.check().is_ok());
        let reference = reference.ok_or(Violation::Malformed("handover"))?;
        let Some(lookup) = lookup else {
            let is_dead = is_dead(&reference);
            self.update(|tables| tables.machine.advance(charter.instance, owner, reference, is_dead));
            return Ok(());
        };
        let mut found = Some((charter, reference, refs.next()));
        if let Some(place @ None) = self.tables.lock().lookups.get_mut(&lookup) {
            *place = found.take();
        }
        self.changed.notify();
        Ok(())
    }
}
