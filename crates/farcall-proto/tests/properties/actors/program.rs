//! What a program can do with actors.

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Charter, Course, InstanceId};

use super::world::{Actor, Message, Reference, State, Stop, World, name_of};

impl World {
    /// The first instance goes to the first of `candidates`, of which the creator must know a live incarnation.
    pub fn create(&mut self, creator: WorkerId, name: Option<&str>, restarts: u32, candidates: &[u32]) -> ActorId {
        let id = ActorId { creator, serial: self.fresh_serial() };
        self.record(format_args!("{id:?} is created as {name:?} on {candidates:?} with {restarts} restarts"));
        let (instance, name) = (InstanceId { actor: id, generation: 0 }, name.map(String::from));
        let charter = Charter { instance, name, class: "Counter".into(), concurrency: 1, restarts, own_thread: false };
        let owner = self.first_live(creator, &candidates[..1]).expect("the creator knows the owner");
        let names = candidates.iter().copied().map(name_of).collect();
        let actor = Actor {
            charter: charter.clone(),
            candidates: candidates.to_vec(),
            generation: 0,
            placement: None,
            is_retired: false,
            keepers: self.keepers_of(charter.name.as_deref(), owner),
            is_asked_to_stop: false,
            is_stopped: false,
        };
        self.actors.insert(id, actor);
        self.drive(creator, |machine| machine.create(&charter, owner, names));
        let reference = self.request(instance, owner);
        self.adopt(creator, reference);
        id
    }

    /// The first of `ranks` that `id` takes for live.
    pub fn first_live(&self, id: WorkerId, ranks: &[u32]) -> Option<WorkerId> {
        ranks.iter().find_map(|rank| self.workers[&id].peers.iter().find(|peer| peer.rank == *rank).copied())
    }

    pub fn look_up(&mut self, id: WorkerId, name: &'static str) {
        self.record(format_args!("{id:?} looks up {name}"));
        let number = self.fresh_serial();
        self.worker(id).lookups.insert(number, name);
        self.drive(id, |machine| machine.look_up(number, name.into()));
    }

    pub fn give_up_lookups(&mut self, id: WorkerId) {
        for number in std::mem::take(&mut self.worker(id).lookups).into_keys() {
            self.drive(id, |machine| machine.end_lookup(number));
        }
    }

    /// The reference that a handle has reached.
    pub fn position(&self, id: WorkerId, actor: ActorId) -> Reference {
        let worker = &self.workers[&id];
        worker.machine.position(actor).map_or_else(|| worker.handles[&actor].clone(), |(_, reference)| reference)
    }

    pub fn call(&mut self, id: WorkerId, actor: ActorId) {
        // The question itself can make the actor move, so the call listens first.
        self.worker(id).waiting.insert(actor);
        if !matches!(self.course(id, actor), Some(Course::Wait)) {
            self.worker(id).waiting.remove(&actor);
        }
    }

    pub fn pass_on(&mut self, from: WorkerId, to: WorkerId, actor: ActorId) {
        let mut reference = self.position(from, actor);
        if self.workers[&from].lost.contains(&reference.owner) {
            reference.count = None;
        }
        self.send(from, to, Message::Handle(reference));
    }

    pub fn drop_handle(&mut self, id: WorkerId, actor: ActorId) {
        self.record(format_args!("{id:?} drops {actor:?}"));
        let worker = self.worker(id);
        worker.handles.remove(&actor);
        worker.reached.remove(&actor);
        worker.waiting.remove(&actor);
        self.drive(id, |machine| machine.unfollow(actor));
    }

    pub fn stop(&mut self, id: WorkerId, actor: ActorId) {
        let Reference { instance, owner, .. } = self.position(id, actor);
        self.record(format_args!("{id:?} stops {instance:?}"));
        self.actor(actor).is_asked_to_stop = true;
        let Actor { charter, generation, .. } = &self.actors[&actor];
        let restarts = charter.restarts;
        let is_last =
            instance.generation == *generation && (restarts == 0 || !self.workers.contains_key(&actor.creator));
        let knows_last_instance = is_last && self.instances[&instance].state == State::Running;
        let knows_creator =
            !actor.creator.is_client() || actor.creator == id || self.workers[&id].peers.contains(&actor.creator);
        let number = self.fresh_serial();
        self.worker(id).stops.insert(number, Stop { actor, knows_last_instance, knows_creator });
        self.drive(id, |machine| machine.stop(number, instance, owner, restarts));
    }

    /// Drops every handle and stops every named actor. Nothing may be left then.
    pub fn wind_up(&mut self) {
        let workers: Vec<_> = self.workers.keys().copied().collect();
        for &id in &workers {
            self.give_up_lookups(id);
        }
        for id in self.actors.keys().copied().collect::<Vec<_>>() {
            if self.actors[&id].charter.name.is_some() {
                self.stop_everywhere(id);
            }
        }
        for &id in &workers {
            for actor in self.workers[&id].handles.keys().copied().collect::<Vec<_>>() {
                self.drop_handle(id, actor);
            }
        }
        self.settle();
        self.check_nothing_is_left();
    }

    /// Across a partition no single stop reaches all, so the creator and each owner ask for one.
    fn stop_everywhere(&mut self, actor: ActorId) {
        if self.workers.contains_key(&actor.creator) && !self.actors[&actor].is_retired {
            let instance = InstanceId { actor, generation: 0 };
            self.adopt(actor.creator, Reference { instance, owner: self.instances[&instance].owner, count: None });
            self.stop(actor.creator, actor);
            self.settle();
        }
        for (generation, owner) in self.running(actor) {
            let instance = InstanceId { actor, generation };
            self.adopt(owner, Reference { instance, owner, count: self.instances[&instance].count.upgrade() });
            self.stop(owner, actor);
            self.settle();
        }
    }
}
