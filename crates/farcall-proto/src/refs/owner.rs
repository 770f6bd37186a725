//! The owner's half: balances, and the sweeps that settle a lost holder's.

use smallvec::SmallVec;

use super::{Effect, Note, RefId, Refs};
use crate::WorkerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Balance {
    holder: WorkerId,
    /// Both wrap, since either side of a pair may be counted first.
    weight: u32,
    homing: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Entry<T> {
    pub place: T,
    pub handles: u32,
    /// The creator can be heard from before its request that creates the value.
    awaits_creator: bool,
    /// Sorted by holder. None is zero.
    balances: SmallVec<[Balance; 1]>,
}

impl<T> Entry<T> {
    pub fn holders(&self) -> usize {
        self.balances.len()
    }

    fn find(&self, holder: WorkerId) -> Result<usize, usize> {
        self.balances.binary_search_by_key(&holder, |balance| balance.holder)
    }

    fn adjust(&mut self, holder: WorkerId, weight: u32, homing: u32) {
        let at = self.find(holder).unwrap_or_else(|at| {
            self.balances.insert(at, Balance { holder, weight: 0, homing: 0 });
            at
        });
        let balance = &mut self.balances[at];
        balance.weight = balance.weight.wrapping_add(weight);
        balance.homing = balance.homing.wrapping_add(homing);
        if (balance.weight, balance.homing) == (0, 0) {
            self.balances.remove(at);
        }
    }
}

impl<T: Clone + Default> Refs<T> {
    /// Where an owned value is kept.
    pub fn place(&self, id: RefId) -> Option<&T> {
        self.owned.get(&id).map(|entry| &entry.place)
    }

    /// The workers that hold an owned value, this one too if it has a handle.
    pub fn holders_of(&self, id: RefId) -> Vec<WorkerId> {
        let Some(entry) = self.owned.get(&id) else { return Vec::new() };
        let own = (entry.handles > 0).then_some(self.me);
        own.into_iter().chain(entry.balances.iter().map(|balance| balance.holder)).collect()
    }

    /// Notes that the request that creates a value has arrived, and its reference been imported.
    pub fn created(&mut self, id: RefId) {
        if let Some(entry) = self.owned.get_mut(&id)
            && std::mem::take(&mut entry.awaits_creator)
        {
            entry.adjust(id.creator, 1, 0);
            self.add_early(id);
        }
    }

    pub(super) fn entry(&mut self, id: RefId) -> &mut Entry<T> {
        self.owned.entry(id).or_insert_with(|| {
            let mut entry = Entry::<T>::default();
            if self.lost.contains(&id.creator) {
                self.effects.push(Effect::Orphan(id, entry.place.clone()));
            } else if id.creator != self.me {
                entry.awaits_creator = true;
            }
            entry
        })
    }

    fn free_if_unused(&mut self, id: RefId) {
        let unused = |entry: &Entry<T>| entry.handles == 0 && entry.balances.is_empty() && !entry.awaits_creator;
        if self.owned.get(&id).is_some_and(unused)
            && let Some(entry) = self.owned.remove(&id)
        {
            self.effects.push(Effect::Free(id, entry.place));
        }
    }

    pub(super) fn grant(&mut self, id: RefId, to: WorkerId) {
        if to == self.me { self.entry(id).handles += 1 } else { self.entry(id).adjust(to, 1, 0) }
    }

    pub(super) fn come_home(&mut self, id: RefId, from: WorkerId) {
        let entry = self.entry(id);
        entry.handles += 1;
        entry.adjust(from, 0, 1u32.wrapping_neg());
    }

    pub(super) fn drop_owned(&mut self, id: RefId) {
        if let Some(entry) = self.owned.get_mut(&id) {
            entry.handles = entry.handles.saturating_sub(1);
            self.free_if_unused(id);
        }
    }

    pub(super) fn add(&mut self, id: RefId, holder: WorkerId, forwarder: WorkerId) {
        if let Some(entry) = self.owned.get_mut(&id) {
            entry.adjust(holder, 1, 0);
            self.send(holder, Note::Confirm(id, true));
        } else if forwarder == id.creator && !self.lost.contains(&forwarder) {
            // The value is yet to be made, or was freed after this holder lost the owner and unpinned the
            // creator. An entry made for the latter would wait for its creator for ever.
            self.early.entry(id).or_default().push(holder);
            self.effects.push(Effect::Watch(forwarder));
        } else {
            self.send(holder, Note::Confirm(id, false));
        }
    }

    fn add_early(&mut self, id: RefId) {
        for holder in self.early.remove(&id).unwrap_or_default() {
            self.add(id, holder, id.creator);
        }
    }

    pub(super) fn release(&mut self, id: RefId, holder: WorkerId, weight: u32, homing: u32) {
        self.entry(id).adjust(holder, weight.wrapping_neg(), homing);
        self.free_if_unused(id);
    }

    pub(super) fn doubt(&mut self, forwarder: WorkerId, receiver: WorkerId) {
        if self.lost.contains(&receiver) || receiver == self.me {
            self.send(forwarder, Note::Cleared(receiver));
        } else {
            self.ask_to_sweep(forwarder, receiver);
        }
    }

    fn ask_to_sweep(&mut self, suspect: WorkerId, member: WorkerId) {
        if self.sweeps.insert((suspect, member)) {
            self.send(member, Note::Sweep(suspect));
        }
    }

    pub(super) fn swept(&mut self, suspect: WorkerId, member: WorkerId) {
        if self.sweeps.remove(&(suspect, member)) {
            self.send(suspect, Note::Cleared(member));
            self.write_off_if_swept(suspect);
        }
    }

    fn write_off_if_swept(&mut self, holder: WorkerId) {
        let first = (holder, WorkerId { rank: 0, incarnation: 0 });
        if !self.lost.contains(&holder) || self.sweeps.range(first..).next().is_some_and(|sweep| sweep.0 == holder) {
            return;
        }
        let mut changed = Vec::new();
        for (id, entry) in &mut self.owned {
            if let Ok(at) = entry.find(holder) {
                entry.balances.remove(at);
                changed.push(*id);
            }
        }
        changed.into_iter().for_each(|id| self.free_if_unused(id));
    }

    pub(super) fn lose_as_owner(&mut self, worker: WorkerId, members: impl IntoIterator<Item = WorkerId>) {
        self.early.retain(|_, holders| {
            holders.retain(|&holder| holder != worker);
            !holders.is_empty()
        });
        let unmade: Vec<RefId> = self.early.keys().filter(|id| id.creator == worker).copied().collect();
        unmade.into_iter().for_each(|id| self.add_early(id));
        let mut holds_any = false;
        for (id, entry) in &mut self.owned {
            if id.creator == worker && std::mem::take(&mut entry.awaits_creator) {
                // The creator's hold was never counted. Count it, and let the sweep write it off.
                entry.balances.retain(|balance| balance.holder != worker);
                entry.adjust(worker, 1, 0);
                self.effects.push(Effect::Orphan(*id, entry.place.clone()));
            }
            holds_any |= entry.find(worker).is_ok();
        }
        if holds_any {
            for member in members {
                if member != self.me && !self.lost.contains(&member) {
                    self.ask_to_sweep(worker, member);
                }
            }
            self.write_off_if_swept(worker);
        }
        let excused: Vec<_> = self.sweeps.iter().filter(|sweep| sweep.1 == worker).copied().collect();
        excused.into_iter().for_each(|(suspect, member)| self.swept(suspect, member));
    }
}
