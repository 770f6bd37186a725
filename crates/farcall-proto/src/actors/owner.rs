//! The owner's part: claims an instance's name, announces it, and ends it.

use std::collections::BTreeSet;

use super::{Actors, Effect, Ending, InstanceId, Note};
use crate::WorkerId;

pub(super) struct Owned {
    name: Option<String>,
    /// The members that have yet to grant the name. `None` once the instance is placed.
    awaited: Option<BTreeSet<WorkerId>>,
}

impl Owned {
    fn is_announced(&self, instance: InstanceId) -> bool {
        self.awaited.is_none() && (self.name.is_some() || instance.generation > 0)
    }
}

/// The lower wins. A restart goes first, since its creator would refuse the other claim anyway.
fn precedence(instance: InstanceId) -> impl Ord {
    (instance.generation == 0, instance)
}

impl<R: Clone> Actors<R> {
    /// Takes the request that makes an instance. Returns false if one for it has come before.
    pub fn own(&mut self, instance: InstanceId, name: Option<String>) -> bool {
        if self.owned.contains_key(&instance) {
            return false;
        }
        let owns_successor = self.owned.range(instance.actor.instances()).any(|(other, _)| *other > instance);
        if owns_successor || self.has_heard_of_successor(instance) {
            self.give_way(instance);
            return true;
        }
        self.supersede(instance);
        let mut awaited = BTreeSet::new();
        if let Some(name) = &name {
            if let Err(holder) = self.contest(self.me, instance, name) {
                self.refuse(instance, holder);
                return true;
            }
            self.names.insert(name.clone(), instance);
            awaited.extend(self.members.keys().filter(|member| **member != self.me));
            for &member in &awaited {
                self.send(member, Note::Claim(instance, name.clone()));
            }
        }
        self.owned.insert(instance, Owned { name, awaited: Some(awaited) });
        self.place_if_granted(instance);
        true
    }

    /// Notes that no reference to an instance is left.
    pub fn disown(&mut self, instance: InstanceId) {
        self.end(instance);
    }

    /// Decides whether `instance` may have `name`, as far as this worker is concerned.
    pub(super) fn contest(&mut self, claimant: WorkerId, instance: InstanceId, name: &str) -> Result<(), WorkerId> {
        self.supersede(instance);
        if self.reserved.get(name).is_some_and(|actor| *actor != instance.actor) {
            return Err(self.me);
        }
        let Some(&own) = self.names.get(name) else { return Ok(()) };
        let is_open = own.actor != instance.actor && self.owned[&own].awaited.is_some();
        if !is_open || precedence(own) < precedence(instance) {
            return Err(self.me);
        }
        self.refuse(own, claimant);
        Ok(())
    }

    pub(super) fn take_verdict(&mut self, from: WorkerId, instance: InstanceId, verdict: Result<(), WorkerId>) {
        let awaited = self.owned.get_mut(&instance).and_then(|owned| owned.awaited.as_mut());
        if awaited.is_some_and(|awaited| awaited.remove(&from)) {
            match verdict {
                Ok(()) => self.place_if_granted(instance),
                Err(holder) => self.refuse(instance, holder),
            }
        }
    }

    fn place_if_granted(&mut self, instance: InstanceId) {
        let Some(owned) = self.owned.get_mut(&instance) else { return };
        if owned.awaited.take_if(|awaited| awaited.is_empty()).is_none() {
            return;
        }
        if owned.is_announced(instance) {
            let announcement = Note::Announce(instance, owned.name.clone());
            self.broadcast(&announcement);
        }
        self.send(instance.actor.creator, Note::Placed(instance, Ok(())));
        self.effects.push(Effect::Begin(instance));
    }

    fn refuse(&mut self, instance: InstanceId, holder: WorkerId) {
        self.remove(instance);
        self.effects.push(Effect::End(instance, Ending::NameTaken(holder)));
        self.send(instance.actor.creator, Note::Placed(instance, Err(holder)));
    }

    fn end(&mut self, instance: InstanceId) {
        if self.remove(instance) {
            self.effects.push(Effect::End(instance, Ending::Stopped));
        }
    }

    fn remove(&mut self, instance: InstanceId) -> bool {
        let Some(owned) = self.owned.remove(&instance) else { return false };
        if owned.is_announced(instance) {
            self.broadcast(&Note::Withdraw(instance));
        }
        if let Some(name) = owned.name {
            self.names.remove(&name);
        }
        true
    }

    /// Ends the instances that came before `later`.
    pub(super) fn supersede(&mut self, later: InstanceId) {
        let first = InstanceId { generation: 0, ..later };
        for earlier in self.owned.range(first..later).map(|(earlier, _)| *earlier).collect::<Vec<_>>() {
            self.remove(earlier);
            self.give_way(earlier);
        }
    }

    /// The note goes before the failures of the instance's calls, which may come before the successor's announcement.
    fn give_way(&mut self, instance: InstanceId) {
        self.broadcast(&Note::Superseded(instance));
        self.effects.push(Effect::End(instance, Ending::Superseded));
    }

    pub(super) fn stop_instance(&mut self, from: WorkerId, instance: InstanceId) {
        self.end(instance);
        self.send(from, Note::Stopped(instance));
        if from != instance.actor.creator {
            self.send(instance.actor.creator, Note::Stopped(instance));
        }
    }

    /// An instance that has ended needs no answer, since its withdrawal is on its way.
    pub(super) fn hand_over(&mut self, to: WorkerId, instance: InstanceId, lookup: Option<u64>) {
        if self.owned.get(&instance).is_some_and(|owned| owned.is_announced(instance)) {
            self.effects.push(Effect::Give(to, instance, lookup));
        }
    }

    pub(super) fn announce_all_to(&mut self, newcomer: WorkerId) {
        let announced = self.owned.iter().filter(|(instance, owned)| owned.is_announced(**instance));
        let notes: Vec<_> = announced.map(|(instance, owned)| Note::Announce(*instance, owned.name.clone())).collect();
        for note in notes {
            self.send(newcomer, note);
        }
    }

    pub(super) fn lose_as_owner(&mut self, worker: WorkerId) {
        for instance in self.names.values().copied().collect::<Vec<_>>() {
            self.take_verdict(worker, instance, Ok(()));
        }
    }
}
