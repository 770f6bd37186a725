//! The user's part: finds an actor by its name, follows it to each new owner, and stops it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::{ActorId, Actors, Effect, InstanceId, Note};
use crate::WorkerId;

pub(super) struct Announced {
    owner: WorkerId,
    name: Option<String>,
}

pub(super) struct Followed<R> {
    generation: u32,
    owner: WorkerId,
    reference: R,
    /// Whether that reference has come without its count. Its instance may well live.
    is_uncounted: bool,
    /// Whether that instance's owner is lost, or a later instance has been heard of.
    is_stale: bool,
    restarts: u32,
    has_asked_creator: bool,
    /// Whether the creator has said that no restart will come.
    is_over: bool,
}

pub(super) struct Stop {
    instance: InstanceId,
    owner: WorkerId,
    awaits_creator: bool,
}

/// What to do with a call to an actor that may restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Course<R> {
    /// Send it to this instance. If that has ended, no other will come.
    Call(u32, R),
    /// Keep it until [`Effect::Moved`].
    Wait,
}

/// Announcements and lookups.
impl<R: Clone> Actors<R> {
    /// Asks for a handle to each instance that has this name, or gets it, until [`end_lookup`](Self::end_lookup).
    pub fn look_up(&mut self, number: u64, name: String) {
        for instance in self.announced_names.get(&name).cloned().unwrap_or_default() {
            self.send(self.announced[&instance].owner, Note::Ask(instance, Some(number)));
        }
        self.lookups.insert(number, name);
    }

    /// Forgets a lookup.
    pub fn end_lookup(&mut self, number: u64) {
        self.lookups.remove(&number);
    }

    pub(super) fn take_announcement(&mut self, owner: WorkerId, instance: InstanceId, name: Option<String>) {
        if self.early_withdrawals.remove(&(owner, instance)) || self.announced.contains_key(&instance) {
            return;
        }
        if let Some(name) = &name {
            self.announced_names.entry(name.clone()).or_default().insert(instance);
            let waiting = self.lookups.iter().filter(|(_, wanted)| *wanted == name).map(|(number, _)| *number);
            for number in waiting.collect::<Vec<_>>() {
                self.send(owner, Note::Ask(instance, Some(number)));
            }
        }
        self.announced.insert(instance, Announced { owner, name });
        self.catch_up(instance.actor);
    }

    pub(super) fn take_withdrawal(&mut self, owner: WorkerId, instance: InstanceId) {
        let Entry::Occupied(entry) = self.announced.entry(instance) else {
            // This worker's own notes keep their order.
            if owner != self.me {
                self.early_withdrawals.insert((owner, instance));
            }
            return;
        };
        if entry.get().owner != owner {
            return;
        }
        if let Some(name) = entry.remove().name
            && let Entry::Occupied(mut namesakes) = self.announced_names.entry(name)
        {
            namesakes.get_mut().remove(&instance);
            if namesakes.get().is_empty() {
                namesakes.remove();
            }
        }
        self.catch_up(instance.actor);
    }

    /// The latest announced instance of `instance`'s actor, and its owner, if that is later.
    fn successor_of(&self, instance: InstanceId) -> Option<(InstanceId, WorkerId)> {
        let (latest, announced) = self.announced.range(instance.actor.instances()).next_back()?;
        (*latest > instance).then_some((*latest, announced.owner))
    }

    /// Whether an announcement or a handle has told of a later generation.
    pub(super) fn has_heard_of_successor(&self, instance: InstanceId) -> bool {
        let is_ahead = |followed: &Followed<R>| followed.generation > instance.generation;
        self.successor_of(instance).is_some() || self.followed.get(&instance.actor).is_some_and(is_ahead)
    }

    pub(super) fn lose_in_directory(&mut self, worker: WorkerId) {
        let owned_there = self.announced.iter().filter(|(_, announced)| announced.owner == worker);
        for instance in owned_there.map(|(instance, _)| *instance).collect::<Vec<_>>() {
            self.take_withdrawal(worker, instance);
        }
        self.early_withdrawals.retain(|(owner, _)| *owner != worker);
        for (actor, followed) in &mut self.followed {
            followed.is_stale |= followed.owner == worker;
            if actor.creator == worker {
                self.effects.push(Effect::Moved(*actor));
            }
        }
        self.turn_stops_to_owners(|actor| actor.creator == worker);
        self.finish_stops(|_, owner| owner == worker);
    }
}

/// Following.
impl<R: Clone> Actors<R> {
    /// Follows an actor that has `restarts`, from a handle to one of its instances. `is_dead` says that the handle's
    /// reference has come without its count.
    pub fn follow(&mut self, instance: InstanceId, owner: WorkerId, reference: R, is_dead: bool, restarts: u32) {
        // A handle can get round a partition that stops the announcement.
        self.supersede(instance);
        let (is_uncounted, is_stale) = (is_dead, !self.is_live(owner));
        let Entry::Vacant(entry) = self.followed.entry(instance.actor) else {
            return self.advance(instance, owner, reference, is_dead);
        };
        let generation = instance.generation;
        let (has_asked_creator, is_over) = (false, false);
        entry.insert(Followed {
            generation,
            owner,
            reference,
            is_uncounted,
            is_stale,
            restarts,
            has_asked_creator,
            is_over,
        });
        self.catch_up(instance.actor);
    }

    /// Moves on to an instance, if this worker follows its actor and has no better one.
    pub fn advance(&mut self, instance: InstanceId, owner: WorkerId, mut reference: R, is_dead: bool) {
        let is_stale = !self.is_live(owner);
        let is_better = |followed: &&mut Followed<R>| {
            let brings_count = instance.generation == followed.generation && followed.is_uncounted && !is_dead;
            instance.generation > followed.generation || brings_count
        };
        if let Some(followed) = self.followed.get_mut(&instance.actor).filter(is_better) {
            (followed.generation, followed.owner) = (instance.generation, owner);
            (followed.is_uncounted, followed.is_stale) = (is_dead, is_stale);
            std::mem::swap(&mut followed.reference, &mut reference);
            self.catch_up(instance.actor);
        }
        self.effects.push(Effect::Release(reference));
    }

    /// Notes that this worker has no handle to an actor left.
    pub fn unfollow(&mut self, actor: ActorId) {
        self.effects.extend(self.followed.remove(&actor).map(|followed| Effect::Release(followed.reference)));
    }

    /// The generation that a followed actor's handles have reached, and their reference.
    pub fn position(&self, actor: ActorId) -> Option<(u32, R)> {
        self.followed.get(&actor).map(|followed| (followed.generation, followed.reference.clone()))
    }

    /// What to do with a call to a followed actor. `is_dead` says whether a reference's owner is lost, which the agent
    /// learns a moment before this machine does.
    pub fn course(&mut self, actor: ActorId, is_dead: impl FnOnce(&R) -> bool) -> Option<Course<R>> {
        let is_creator_live = self.is_live(actor.creator);
        if self.better_instance(actor).is_some() {
            return Some(Course::Wait);
        }
        let followed = self.followed.get_mut(&actor)?;
        let generation = followed.generation;
        let may_restart = is_creator_live && !followed.is_over && generation < followed.restarts;
        if !may_restart || !(followed.is_uncounted || followed.is_stale || is_dead(&followed.reference)) {
            return Some(Course::Call(generation, followed.reference.clone()));
        }
        if !std::mem::replace(&mut followed.has_asked_creator, true) {
            self.send(actor.creator, Note::Await(actor));
        }
        Some(Course::Wait)
    }

    /// The announced instance, and its owner, to which a follower needs a reference: a later one, or the present one if
    /// the reference to that has no count.
    fn better_instance(&self, actor: ActorId) -> Option<(InstanceId, WorkerId)> {
        let followed = self.followed.get(&actor)?;
        let present = InstanceId { actor, generation: followed.generation };
        let can_renew = followed.is_uncounted && self.announced.contains_key(&present);
        self.successor_of(present).or(can_renew.then_some((present, followed.owner)))
    }

    /// Asks for a better reference, if this worker follows the actor and has heard of one.
    fn catch_up(&mut self, actor: ActorId) {
        let better = self.better_instance(actor);
        let Some(followed) = self.followed.get_mut(&actor) else { return };
        if let Some((instance, owner)) = better {
            followed.is_stale |= instance.generation > followed.generation;
            self.send(owner, Note::Ask(instance, None));
        }
        self.effects.push(Effect::Moved(actor));
    }

    pub(super) fn take_supersession(&mut self, owner: WorkerId, instance: InstanceId) {
        if let Some(followed) = self.followed.get_mut(&instance.actor) {
            followed.is_stale |= (followed.generation, followed.owner) == (instance.generation, owner);
        }
    }

    pub(super) fn take_end_of_restarts(&mut self, actor: ActorId) {
        if let Some(followed) = self.followed.get_mut(&actor) {
            followed.is_over = true;
            self.effects.push(Effect::Moved(actor));
        }
        self.turn_stops_to_owners(|of| of == actor);
    }
}

/// Stopping.
impl<R: Clone> Actors<R> {
    /// Stops the actor of which `owner` has, or had, this instance. The creator is asked first, so that no restart
    /// follows, and so that the stop does not overtake the request that makes the instance.
    pub fn stop(&mut self, number: u64, instance: InstanceId, owner: WorkerId, restarts: u32) {
        let actor = instance.actor;
        self.stops.insert(number, Stop { instance, owner, awaits_creator: true });
        let needs_creator = restarts > 0 || !self.announced.contains_key(&instance);
        if actor.creator == self.me || (needs_creator && self.is_live(actor.creator)) {
            self.send(actor.creator, Note::Dismiss(actor));
        } else {
            self.turn_stops_to_owners(|of| of == actor);
        }
    }

    fn turn_stops_to_owners(&mut self, concerns: impl Fn(ActorId) -> bool) {
        let is_due = |(_, stop): &(u64, Stop)| stop.awaits_creator && concerns(stop.instance.actor);
        let due: BTreeMap<u64, Stop>;
        (due, self.stops) = std::mem::take(&mut self.stops).into_iter().partition(is_due);
        for (number, stop) in due {
            let (instance, owner) = self.successor_of(stop.instance).unwrap_or((stop.instance, stop.owner));
            if self.is_live(owner) {
                self.stops.insert(number, Stop { instance, owner, awaits_creator: false });
                self.send(owner, Note::Stop(instance));
            } else {
                self.effects.push(Effect::Stopped(number));
            }
        }
    }

    pub(super) fn finish_stops(&mut self, concerns: impl Fn(InstanceId, WorkerId) -> bool) {
        self.stops.retain(|number, stop| {
            let is_done = !stop.awaits_creator && concerns(stop.instance, stop.owner);
            if is_done {
                self.effects.push(Effect::Stopped(*number));
            }
            !is_done
        });
    }
}
