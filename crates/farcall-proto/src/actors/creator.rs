//! The creator's part: sees an actor's first instance placed, and makes the next when it loses the owner.

use std::collections::BTreeSet;

use super::{ActorId, Actors, Charter, Effect, Ending, InstanceId, Note};
use crate::WorkerId;

pub(super) struct Created<R> {
    name: Option<String>,
    restarts: u32,
    /// The names of the workers that may own it, best first.
    candidates: Vec<String>,
    generation: u32,
    /// That generation's. `None` once it is lost, until a candidate is live.
    owner: Option<WorkerId>,
    is_placed: bool,
    was_ever_placed: bool,
    is_dismissed: bool,
    /// Keeps the instance until its followers have references of their own.
    reference: Option<R>,
    awaiters: BTreeSet<WorkerId>,
}

impl<R: Clone> Actors<R> {
    /// Begins an actor. The request that makes its first instance must follow, to `owner`.
    pub fn create(&mut self, charter: &Charter, owner: WorkerId, candidates: Vec<String>) {
        let created = Created {
            name: charter.name.clone(),
            restarts: charter.restarts,
            candidates,
            generation: 0,
            owner: Some(owner),
            is_placed: false,
            was_ever_placed: false,
            is_dismissed: false,
            reference: None,
            awaiters: BTreeSet::new(),
        };
        self.created.insert(charter.instance.actor, created);
        if !self.is_live(owner) {
            self.lose_owner(charter.instance.actor);
        }
    }

    /// Takes the reference to an instance that [`Effect::Make`] has asked for.
    pub fn made(&mut self, instance: InstanceId, reference: R) {
        let unwanted = match self.current(instance) {
            Some(created) => created.reference.replace(reference),
            None => Some(reference),
        };
        self.effects.extend(unwanted.map(Effect::Release));
    }

    /// Makes no more instances of an actor: no handle to it is left, or its request cannot be sent.
    pub fn abandon(&mut self, actor: ActorId) {
        self.retire(actor, Ending::Stopped);
    }

    /// Stops an actor of this worker's making, once its owner has it.
    pub(super) fn dismiss(&mut self, actor: ActorId) {
        let Some(created) = self.created.get_mut(&actor) else { return };
        created.is_dismissed = true;
        let instance = InstanceId { actor, generation: created.generation };
        match created.owner {
            None => self.retire(actor, Ending::Stopped),
            Some(owner) if created.is_placed => self.send(owner, Note::Stop(instance)),
            // The note could overtake the request.
            Some(_) => {}
        }
    }

    fn current(&mut self, instance: InstanceId) -> Option<&mut Created<R>> {
        self.created.get_mut(&instance.actor).filter(|created| created.generation == instance.generation)
    }

    pub(super) fn take_placement(&mut self, from: WorkerId, instance: InstanceId, verdict: Result<(), WorkerId>) {
        let actor = instance.actor;
        let Some(created) = self.current(instance).filter(|created| created.owner == Some(from)) else { return };
        if let Err(holder) = verdict {
            return self.retire(actor, Ending::NameTaken(holder));
        }
        let is_first = !std::mem::replace(&mut created.was_ever_placed, true);
        created.is_placed = true;
        let (is_dismissed, restarts, name) = (created.is_dismissed, created.restarts, created.name.clone());
        if is_first {
            self.effects.push(Effect::Placed(actor, Ok(())));
        }
        if is_dismissed {
            self.dismiss(actor);
        } else if restarts == 0 {
            self.retire(actor, Ending::Stopped);
        } else if let Some(name) = name {
            self.reserved.insert(name, actor);
        }
    }

    pub(super) fn take_stopped_as_creator(&mut self, from: WorkerId, instance: InstanceId) {
        let Some(created) = self.current(instance).filter(|created| created.owner == Some(from)) else { return };
        if created.is_placed {
            self.retire(instance.actor, Ending::Stopped);
        } else {
            // That stop may have overtaken the request, and so have ended nothing.
            self.dismiss(instance.actor);
        }
    }

    pub(super) fn add_awaiter(&mut self, worker: WorkerId, actor: ActorId) {
        match self.created.get_mut(&actor) {
            Some(created) => drop(created.awaiters.insert(worker)),
            None => self.send(worker, Note::Over(actor)),
        }
    }

    fn retire(&mut self, actor: ActorId, ending: Ending) {
        let Some(created) = self.created.remove(&actor) else { return };
        if let Some(name) = created.name.filter(|name| self.reserved.get(name) == Some(&actor)) {
            self.reserved.remove(&name);
        }
        if !created.was_ever_placed {
            self.effects.push(Effect::Placed(actor, Err(ending)));
        }
        self.effects.extend(created.reference.map(Effect::Release));
        self.effects.push(Effect::Retire(actor));
        for awaiter in created.awaiters {
            self.send(awaiter, Note::Over(actor));
        }
    }

    fn lose_owner(&mut self, actor: ActorId) {
        let Some(created) = self.created.get_mut(&actor) else { return };
        let Some(owner) = created.owner.take() else { return };
        if created.is_dismissed || created.generation == created.restarts {
            self.retire(actor, Ending::Lost(owner));
        } else {
            self.restart(actor);
        }
    }

    /// Makes the next generation, if a candidate is live.
    fn restart(&mut self, actor: ActorId) {
        let Some(created) = self.created.get_mut(&actor) else { return };
        let holder_of = |candidate| self.members.iter().find(|(_, name)| *name == candidate).map(|(id, _)| *id);
        let Some(owner) = created.candidates.iter().find_map(holder_of) else { return };
        (created.owner, created.is_placed) = (Some(owner), false);
        created.generation += 1;
        self.effects.push(Effect::Make(InstanceId { actor, generation: created.generation }, owner));
    }

    fn created_on(&self, owner: Option<WorkerId>) -> Vec<ActorId> {
        self.created.iter().filter(|(_, created)| created.owner == owner).map(|(actor, _)| *actor).collect()
    }

    pub(super) fn restart_the_homeless(&mut self) {
        for actor in self.created_on(None) {
            self.restart(actor);
        }
    }

    pub(super) fn lose_as_creator(&mut self, worker: WorkerId) {
        for created in self.created.values_mut() {
            created.awaiters.remove(&worker);
        }
        for actor in self.created_on(Some(worker)) {
            self.lose_owner(actor);
        }
    }
}
