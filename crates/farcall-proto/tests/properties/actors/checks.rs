//! What must hold in every world.

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Course, InstanceId};

use super::world::{Instance, State, Stop, World};

/// At all times.
impl World {
    fn all_running(&self) -> impl Iterator<Item = (InstanceId, &Instance)> {
        self.instances.iter().filter(|(_, instance)| instance.state == State::Running).map(|(id, it)| (*id, it))
    }

    fn name(&self, actor: ActorId) -> Option<&str> {
        self.actors[&actor].charter.name.as_deref()
    }

    /// The actors whose creators must refuse `name` to a new actor on `owner`.
    pub fn keepers_of(&self, name: Option<&str>, owner: WorkerId) -> Vec<ActorId> {
        let keeps_name = |id: &ActorId| {
            let actor = &self.actors[id];
            let may_restart = actor.placement == Some(Ok(())) && actor.charter.restarts > 0 && !actor.is_retired;
            let is_asked = !id.creator.is_client() && self.are_linked(owner, id.creator);
            let is_known = is_asked && self.workers[&owner].peers.contains(&id.creator);
            self.name(*id) == name && may_restart && !actor.is_asked_to_stop && is_known
        };
        self.actors.keys().copied().filter(keeps_name).collect()
    }

    pub fn check_beginning(&self, id: InstanceId) {
        assert!(!self.actors[&id.actor].is_stopped, "{id:?} begins after a stop");
        let Some(name) = self.name(id.actor) else { return };
        if id.generation == 0 {
            let keepers = self.keepers_of(Some(name), self.instances[&id].owner);
            let robbed = self.actors[&id.actor].keepers.iter().find(|keeper| keepers.contains(keeper));
            assert_eq!(robbed, None, "{id:?} takes a name that is kept");
        }
        for (other, instance) in self.all_running() {
            let is_rival = other.actor != id.actor && self.name(other.actor) == Some(name);
            let are_linked = self.are_linked(instance.owner, self.instances[&id].owner);
            assert!(!(is_rival && are_linked), "{id:?} and {other:?} both have the name {name}");
        }
    }

    pub fn check_restart(&self, creator: WorkerId, id: InstanceId, owner: WorkerId) {
        let actor = &self.actors[&id.actor];
        assert_eq!((creator, id.generation), (id.actor.creator, actor.generation + 1));
        assert!(id.generation <= actor.charter.restarts && !actor.is_retired && !actor.is_stopped);
        assert_eq!(Some(owner), self.first_live(creator, &actor.candidates));
        if let Some(earlier) = self.instances.get(&InstanceId { generation: actor.generation, ..id }) {
            assert!(self.workers[&creator].lost.contains(&earlier.owner), "{id:?} replaces one that is not lost");
        }
    }

    pub fn check_followers_move_forward(&mut self, id: WorkerId) {
        let worker = self.worker(id);
        for &actor in worker.handles.keys() {
            let Some((generation, reference)) = worker.machine.position(actor) else { continue };
            assert_eq!(reference.instance, InstanceId { actor, generation });
            let before = worker.reached.insert(actor, generation);
            assert!(before <= Some(generation), "{id:?} goes back to {:?}", reference.instance);
        }
    }

    /// Without its creator, a stop cannot know of a request that is still on its way.
    pub fn check_stop(&mut self, id: WorkerId, stop: &Stop) {
        let actor = stop.actor;
        let reaches_creator = stop.knows_creator && self.are_linked(id, actor.creator);
        if !self.has_partitions && (stop.knows_last_instance || reaches_creator) {
            assert_eq!(self.running(actor), [], "{actor:?} runs after a stop");
            self.actor(actor).is_stopped = true;
        }
    }
}

/// Once all is quiet.
impl World {
    pub fn check_at_rest(&mut self) {
        self.check_older_instances_have_ended();
        self.check_creators();
        for (id, worker) in &self.workers {
            assert!(worker.stops.is_empty(), "a stop of {id:?} never finishes");
            for (instance, Instance { owner, .. }) in self.all_running() {
                let is_wanted = worker.lookups.values().any(|name| self.name(instance.actor) == Some(name));
                assert!(!(is_wanted && self.are_linked(*id, *owner)), "{id:?} never finds {instance:?}");
            }
        }
        let followers = self.workers.iter().flat_map(|(id, worker)| worker.reached.keys().map(|actor| (*id, *actor)));
        for (id, actor) in followers.collect::<Vec<_>>() {
            self.check_follower(id, actor);
        }
    }

    fn check_older_instances_have_ended(&self) {
        for (id, newer) in self.all_running() {
            for (generation, owner) in self.running(id.actor) {
                let should_have_ended = generation < id.generation && self.are_linked(owner, newer.owner);
                assert!(!should_have_ended, "generation {generation} runs beside {id:?}");
            }
        }
        for (id, instance) in &self.instances {
            assert_ne!(instance.state, State::Claiming, "{id:?} never gets its verdict");
        }
    }

    /// A creator that keeps an actor has placed it, unless it waits for a candidate.
    fn check_creators(&self) {
        for (id, actor) in self.actors.iter().filter(|(id, _)| self.workers.contains_key(&id.creator)) {
            let latest = self.instances.get(&InstanceId { actor: *id, generation: actor.generation });
            if actor.is_retired || latest.is_some_and(|latest| self.are_linked(id.creator, latest.owner)) {
                assert!(actor.placement.is_some(), "the creator of {id:?} is never answered");
            } else {
                assert!(actor.generation < actor.charter.restarts, "{id:?} is kept with no restart left");
                assert_eq!(self.first_live(id.creator, &actor.candidates), None, "{id:?} is not restarted");
            }
        }
    }

    fn check_follower(&mut self, id: WorkerId, actor: ActorId) {
        let was_waiting = self.workers[&id].waiting.contains(&actor);
        self.call(id, actor);
        // That call may be the first to ask the creator.
        self.run_until(|world| world.pending.is_empty());
        let is_waiting = matches!(self.course(id, actor).expect("it is followed"), Course::Wait);
        assert!(is_waiting || !was_waiting, "{id:?} is not told that {actor:?} has moved");
        assert_eq!(is_waiting, self.workers[&id].waiting.contains(&actor));

        let (reached, record) = (self.position(id, actor), &self.actors[&actor]);
        let may_restart = !record.is_retired && reached.instance.generation < record.charter.restarts;
        assert!(
            !is_waiting || (may_restart && self.are_linked(id, actor.creator)),
            "{id:?} waits for {actor:?} in vain"
        );

        let latest = InstanceId { actor, generation: record.generation };
        let Some(instance) = self.instances.get(&latest) else { return };
        if instance.state == State::Running && self.are_linked(id, instance.owner) {
            assert_eq!(reached.instance, latest, "{id:?} stays behind");
            // An instance that is never announced cannot be asked for another reference.
            let is_announced = latest.generation > 0 || record.charter.name.is_some();
            if is_announced || reached.count.is_some() {
                assert!(reached.count.is_some() && !is_waiting, "{id:?} cannot call {latest:?}");
            }
        }
    }

    pub fn check_nothing_is_left(&self) {
        assert_eq!(self.all_running().map(|(id, _)| id).next(), None);
        for (id, worker) in &self.workers {
            assert!(worker.machine.is_empty(), "{id:?} still keeps something");
        }
    }
}
