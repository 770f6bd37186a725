//! The other live members, what they have sent ahead, and what is to be sent to them.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::CompactString;

use super::{Ask, Body, Effects, Entry, MOST_AHEAD, Note, Ticket};
use crate::{Violation, WorkerId};

#[derive(Debug)]
pub(super) struct Peers<V> {
    pub me: WorkerId,
    pub effects: Effects<V>,
    names: BTreeMap<WorkerId, CompactString>,
    /// By key, each peer's latest round and entry, until this worker is past that round.
    entries: BTreeMap<WorkerId, BTreeMap<u64, (u64, Entry)>>,
    values: BTreeMap<WorkerId, BTreeMap<Ticket, V>>,
}

impl<V> Peers<V> {
    pub fn new(me: WorkerId) -> Self {
        let (effects, names, entries, values) = Default::default();
        Self { me, effects, names, entries, values }
    }

    /// Returns whether the peer is new.
    pub fn add(&mut self, id: WorkerId, name: &str) -> bool {
        id != self.me && self.names.insert(id, name.into()).is_none()
    }

    /// Returns the values that the peer had posted.
    pub fn remove(&mut self, id: WorkerId) -> BTreeMap<Ticket, V> {
        self.names.remove(&id);
        self.entries.remove(&id);
        self.values.remove(&id).unwrap_or_default()
    }

    pub fn is_live(&self, id: WorkerId) -> bool {
        self.names.contains_key(&id)
    }

    /// The live peers with these names, or all of them, by rank.
    pub fn among(&self, names: Option<&BTreeSet<String>>) -> impl Iterator<Item = WorkerId> {
        let named = move |name: &str| names.is_none_or(|names| names.contains(name));
        self.names.iter().filter(move |(_, name)| named(name)).map(|(id, _)| *id)
    }

    /// This worker waits only for those that it has asked something, so it watches just those.
    pub fn send(&mut self, to: WorkerId, key: u64, round: u64, body: Body) {
        if matches!(body, Body::Enter(entry) if entry.ask != Ask::Nothing) {
            self.effects.watch.push(to);
        }
        self.effects.notes.push((to, Note { key, round, body }));
    }

    pub fn keep_entry(&mut self, from: WorkerId, key: u64, round: u64, entry: Entry) -> Result<(), Violation> {
        let entries = self.entries.entry(from).or_default();
        match entries.get(&key) {
            // Notes may overtake each other, and a peer only ever moves on or asks for more.
            Some((kept_round, kept)) if (*kept_round, kept.ask) > (round, entry.ask) => return Ok(()),
            Some(_) => {}
            None => Violation::check("a count of sets with gathers waiting", entries.len() as u64 + 1, MOST_AHEAD)?,
        }
        entries.insert(key, (round, entry));
        Ok(())
    }

    pub fn entries_in(&self, key: u64, round: u64) -> impl Iterator<Item = (WorkerId, Entry)> {
        self.entries.iter().filter_map(move |(from, entries)| match entries.get(&key) {
            Some((kept_round, entry)) if *kept_round == round => Some((*from, *entry)),
            _ => None,
        })
    }

    /// Takes the entries into rounds before `next`, each with its sender and round.
    pub fn take_entries(&mut self, key: u64, next: u64) -> Vec<(WorkerId, u64, Entry)> {
        let mut taken = Vec::new();
        self.entries.retain(|from, entries| {
            if let Some(&(round, entry)) = entries.get(&key).filter(|(round, _)| *round < next) {
                entries.remove(&key);
                taken.push((*from, round, entry));
            }
            !entries.is_empty()
        });
        taken
    }

    pub fn keep_value(&mut self, from: WorkerId, ticket: Ticket, value: V) -> Result<(), Violation> {
        let kept = self.values.get(&from).map_or(0, BTreeMap::len);
        let room = Violation::check("a count of values sent ahead of their gathers", kept as u64 + 1, MOST_AHEAD);
        if room.is_ok() && self.is_live(from) {
            let replaced = self.values.entry(from).or_default().insert(ticket, value);
            self.effects.dropped.extend(replaced);
        } else {
            self.effects.dropped.push(value);
        }
        room
    }

    pub fn has_value(&self, from: WorkerId, ticket: Ticket) -> bool {
        self.values.get(&from).is_some_and(|values| values.contains_key(&ticket))
    }

    /// Also drops the peer's earlier values in that set, which were for rounds that this worker missed.
    pub fn take_value(&mut self, from: WorkerId, ticket: Ticket) -> Option<V> {
        let values = self.values.get_mut(&from)?;
        while let Some((&earlier, _)) = values.range(Ticket { number: 0, ..ticket }..ticket).next() {
            self.effects.dropped.extend(values.remove(&earlier));
        }
        values.remove(&ticket)
    }
}
