//! Drives each machine as the agent does, and carries out its effects.

use std::rc::Rc;

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Actors, Course, Effect, InstanceId};

use super::world::{Event, Instance, Message, Reference, State, World};

impl World {
    pub fn drive<T>(&mut self, id: WorkerId, change: impl FnOnce(&mut Actors<Reference>) -> T) -> T {
        let machine = &mut self.worker(id).machine;
        let result = change(machine);
        for effect in machine.effects() {
            self.carry_out(id, effect);
        }
        self.check_followers_move_forward(id);
        result
    }

    fn carry_out(&mut self, id: WorkerId, effect: Effect<Reference>) {
        match effect {
            Effect::Send(to, note) => {
                let has_link = !(self.workers[&id].lost.contains(&to) || id.is_client() && to.is_client());
                assert!(has_link, "{id:?} has no link for {note:?} to {to:?}");
                self.send(id, to, Message::Note(note));
            }
            Effect::Begin(instance) => {
                assert_eq!(self.change_state(id, instance, State::Running), State::Claiming);
                self.check_beginning(instance);
            }
            Effect::End(instance, ending) => {
                let before = self.change_state(id, instance, State::Ended(ending));
                assert!(matches!(before, State::Claiming | State::Running), "{instance:?} ends when {before:?}");
            }
            Effect::Give(to, instance, lookup) => {
                let given = &self.instances[&instance];
                assert_eq!((given.owner, given.state), (id, State::Running));
                let reference = Reference { instance, owner: id, count: given.count.upgrade() };
                // An unnamed instance whose last reference has gone is about to be disowned.
                if reference.count.is_some() {
                    self.send(id, to, Message::Handover(reference, lookup));
                }
            }
            Effect::Make(instance, owner) => {
                self.check_restart(id, instance, owner);
                self.actor(instance.actor).generation = instance.generation;
                self.pending.push(Event::Remake { instance, owner });
            }
            Effect::Placed(actor, outcome) => assert_eq!(self.actor(actor).placement.replace(outcome), None),
            Effect::Retire(actor) => assert!(!std::mem::replace(&mut self.actor(actor).is_retired, true)),
            Effect::Moved(actor) => {
                if self.worker(id).waiting.remove(&actor) {
                    self.call(id, actor);
                }
            }
            Effect::Stopped(number) => {
                let stop = self.worker(id).stops.remove(&number).expect("a stop finishes once");
                self.check_stop(id, &stop);
            }
            Effect::Release(reference) => drop(reference),
        }
    }

    /// Gives the state before.
    fn change_state(&mut self, owner: WorkerId, id: InstanceId, state: State) -> State {
        self.record(format_args!("    {id:?} is {state:?}"));
        let instance = self.instances.get_mut(&id).expect("it was requested");
        assert_eq!(instance.owner, owner);
        std::mem::replace(&mut instance.state, state)
    }

    pub fn receive(&mut self, from: WorkerId, to: WorkerId, message: Message) {
        match message {
            Message::Note(note) => self.drive(to, |machine| machine.receive(from, note)),
            Message::Request(Reference { instance, count, .. }) => {
                let name = self.actors[&instance.actor].charter.name.clone();
                if name.is_some() {
                    self.kept.extend(count);
                }
                self.change_state(to, instance, State::Claiming);
                assert!(self.drive(to, |machine| machine.own(instance, name)));
            }
            Message::Handover(reference, None) => {
                self.drive(to, |machine| machine.advance(reference.instance, from, reference, false));
            }
            Message::Handover(reference, Some(number)) => {
                let Some(name) = self.worker(to).lookups.remove(&number) else { return };
                assert_eq!(self.actors[&reference.instance.actor].charter.name.as_deref(), Some(name));
                self.drive(to, |machine| machine.end_lookup(number));
                self.adopt(to, reference);
            }
            Message::Handle(reference) => self.adopt(to, reference),
        }
    }

    /// Sends the request that makes an instance.
    pub fn request(&mut self, instance: InstanceId, owner: WorkerId) -> Reference {
        let count = Rc::new(());
        let state = if self.workers.contains_key(&owner) { State::Requested } else { State::Died };
        self.instances.insert(instance, Instance { owner, state, count: Rc::downgrade(&count) });
        let reference = Reference { instance, owner, count: Some(count) };
        self.send(instance.actor.creator, owner, Message::Request(reference.clone()));
        reference
    }

    pub fn remake(&mut self, instance: InstanceId, owner: WorkerId) {
        let creator = instance.actor.creator;
        let can_send = self.workers.get(&creator).is_some_and(|creator| creator.peers.contains(&owner));
        if can_send && !self.actors[&instance.actor].is_retired {
            let reference = self.request(instance, owner);
            self.drive(creator, |machine| machine.made(instance, reference));
        }
    }

    pub fn adopt(&mut self, id: WorkerId, reference: Reference) {
        let Reference { instance, owner, .. } = reference;
        let (restarts, is_dead) = (self.actors[&instance.actor].charter.restarts, reference.count.is_none());
        self.worker(id).handles.entry(instance.actor).or_insert(reference.clone());
        if restarts > 0 {
            self.drive(id, |machine| machine.follow(instance, owner, reference, is_dead, restarts));
        }
    }

    pub fn course(&mut self, id: WorkerId, actor: ActorId) -> Option<Course<Reference>> {
        let lost = self.worker(id).lost.clone();
        self.drive(id, |machine| machine.course(actor, |reference| lost.contains(&reference.owner)))
    }

    /// Abandons the unnamed actors that have no handle left, and disowns the instances that have no reference left.
    pub fn release_unused(&mut self) {
        for id in self.actors.keys().copied().collect::<Vec<_>>() {
            let actor = &self.actors[&id];
            let is_anchored = actor.charter.name.is_none() && actor.charter.restarts > 0 && !actor.is_retired;
            if is_anchored && self.workers.contains_key(&id.creator) && !self.has_handles(id) {
                self.drive(id.creator, |machine| machine.abandon(id));
            }
        }
        let is_unused = |instance: &Instance| instance.state == State::Running && instance.count.strong_count() == 0;
        while let Some((&id, instance)) = self.instances.iter().find(|(_, instance)| is_unused(instance)) {
            self.drive(instance.owner, |machine| machine.disown(id));
            assert_ne!(self.instances[&id].state, State::Running);
        }
    }

    fn has_handles(&self, actor: ActorId) -> bool {
        let carries_one = |event: &Event| match event {
            Event::Deliver { message: Message::Handle(reference), .. } => reference.instance.actor == actor,
            _ => false,
        };
        self.workers.values().any(|worker| worker.handles.contains_key(&actor)) || self.pending.iter().any(carries_one)
    }
}
