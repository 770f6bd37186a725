//! The holder's half: holds, pins, and the answers that sweeps need.

use std::collections::btree_map::Entry;

use super::{Effect, Note, RefKey, Refs, Status};
use crate::WorkerId;

/// All of one worker's handles to one value that lives elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Hold {
    pub status: Status,
    /// Handles and pins.
    uses: u32,
    weight: u32,
    homing: u32,
}

impl Hold {
    pub fn first() -> Self {
        Self { status: Status::Live, uses: 1, weight: 1, homing: 0 }
    }
}

impl<T: Clone + Default> Refs<T> {
    pub(super) fn forward(&mut self, key: RefKey, to: WorkerId) {
        let Some(hold) = self.held.get_mut(&key) else { return };
        if to == key.owner {
            hold.homing = hold.homing.wrapping_add(1);
            return;
        }
        hold.uses += 1;
        if to != self.me {
            *self.pins.entry((to, key.owner)).or_default().entry(key.id).or_default() += 1;
        }
    }

    pub(super) fn hold(&mut self, key: RefKey, from: WorkerId) {
        if self.lost.contains(&key.owner) {
            return self.send(from, Note::Landed(key));
        }
        let granted = from == key.owner;
        let status = match self.held.entry(key) {
            Entry::Occupied(hold) => {
                let hold = hold.into_mut();
                hold.uses += 1;
                hold.weight = hold.weight.wrapping_add(granted.into());
                hold.status
            }
            Entry::Vacant(hold) if granted => hold.insert(Hold::first()).status,
            Entry::Vacant(hold) => {
                self.effects.push(Effect::Send(key.owner, Note::Add(key.id, from)));
                hold.insert(Hold { status: Status::Unconfirmed, ..Hold::first() }).status
            }
        };
        match status {
            _ if granted => {}
            Status::Unconfirmed => self.adding.entry(key).or_default().push(from),
            Status::Live | Status::Gone => self.send(from, Note::Landed(key)),
        }
    }

    pub(super) fn drop_held(&mut self, key: RefKey, count: u32) {
        let Entry::Occupied(mut entry) = self.held.entry(key) else { return };
        let hold = entry.get_mut();
        hold.uses = hold.uses.saturating_sub(count);
        // A release that overtook its own `Add` would be counted against another hold.
        if hold.uses == 0 && hold.status != Status::Unconfirmed {
            let Hold { status, weight, homing, .. } = entry.remove();
            if status == Status::Live {
                self.send(key.owner, Note::Release { id: key.id, weight, homing });
            }
        }
    }

    pub(super) fn confirm(&mut self, key: RefKey, live: bool) {
        let Some(forwarders) = self.adding.remove(&key) else { return };
        forwarders.into_iter().for_each(|forwarder| self.send(forwarder, Note::Landed(key)));
        if let Some(hold) = self.held.get_mut(&key) {
            hold.status = if live { Status::Live } else { Status::Gone };
            self.drop_held(key, 0);
        }
    }

    pub(super) fn landed(&mut self, key: RefKey, receiver: WorkerId) {
        let Entry::Occupied(mut pins) = self.pins.entry((receiver, key.owner)) else { return };
        let Entry::Occupied(mut count) = pins.get_mut().entry(key.id) else { return };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
        if pins.get().is_empty() {
            pins.remove();
        }
        self.drop_held(key, 1);
    }

    pub(super) fn unpin_all(&mut self, receiver: WorkerId, owner: WorkerId) {
        for (id, count) in self.pins.remove(&(receiver, owner)).unwrap_or_default() {
            self.drop_held(RefKey { owner, id }, count);
        }
    }

    pub(super) fn sweep(&mut self, owner: WorkerId, suspect: WorkerId) {
        self.sweeping.entry((owner, suspect)).or_insert(suspect == self.me);
        self.send(suspect, Note::Drain(owner));
    }

    pub(super) fn drain(&mut self, asker: WorkerId, owner: WorkerId) {
        self.draining.insert((asker, owner));
        if !self.lost.contains(&owner) {
            self.effects.push(Effect::Watch(owner));
        }
    }

    pub(super) fn drained(&mut self, owner: WorkerId, suspect: WorkerId) {
        self.sweeping.entry((owner, suspect)).and_modify(|drained| *drained = true);
    }

    pub(super) fn answer_what_is_due(&mut self) {
        self.sweeping.retain(|&(owner, suspect), drained| {
            let awaits =
                |(key, forwarders): (&RefKey, &Vec<WorkerId>)| key.owner == owner && forwarders.contains(&suspect);
            let due = (*drained || self.lost.contains(&suspect)) && !self.adding.iter().any(awaits);
            if due {
                self.effects.push(Effect::Send(owner, Note::Swept(suspect)));
            }
            !due
        });
        self.draining.retain(|&(asker, owner)| {
            let due = self.lost.contains(&owner) && !self.pins.contains_key(&(asker, owner));
            if due {
                self.effects.push(Effect::Send(asker, Note::Drained(owner)));
            }
            !due
        });
    }

    pub(super) fn lose_as_holder(&mut self, worker: WorkerId) {
        self.sweeping.retain(|&(owner, _), _| owner != worker);
        self.draining.retain(|&(asker, _)| asker != worker);
        let unconfirmed: Vec<RefKey> = self.adding.keys().filter(|key| key.owner == worker).copied().collect();
        unconfirmed.into_iter().for_each(|key| self.confirm(key, false));
        self.held.retain(|key, _| key.owner != worker);
        self.pins.retain(|(receiver, owner), _| !(self.lost.contains(receiver) && self.lost.contains(owner)));
        let doubts = self.pins.keys().filter(|(receiver, _)| *receiver == worker);
        self.effects.extend(doubts.map(|&(_, owner)| Effect::Send(owner, Note::Doubt(worker))));
    }
}
