//! One round as one worker sees it: whom it has heard, whom it has told, and what it says once past it.

use std::collections::{BTreeMap, BTreeSet};

use super::note::MOST_LISTED;
use super::peers::Peers;
use super::{Ask, Body, Entry, Ticket};
use crate::WorkerId;

/// How a worker learns that the others have entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Undecided,
    Through(WorkerId),
    /// It leads, or has had its leader's answer.
    Direct,
}

#[derive(Debug)]
pub(super) struct Round {
    key: u64,
    number: u64,
    gift: Option<u64>,
    /// The live members as the round began, this worker included, by rank.
    view: Vec<WorkerId>,
    digest: u64,
    /// Whether all in `entered` are known to have begun with the same view.
    agreed: bool,
    entered: BTreeMap<WorkerId, Option<u64>>,
    /// The live members that the round waits for.
    missing: BTreeSet<WorkerId>,
    route: Route,
    /// Those that are to get this worker's entry, unless they have it.
    due: BTreeSet<WorkerId>,
    told: BTreeSet<WorkerId>,
}

impl Round {
    pub fn open<V>(key: u64, number: u64, gift: Option<u64>, others: BTreeSet<WorkerId>, peers: &Peers<V>) -> Self {
        let mut view: Vec<WorkerId> = others.iter().copied().collect();
        view.insert(view.partition_point(|id| *id < peers.me), peers.me);
        let mut round = Self {
            key,
            number,
            gift,
            digest: digest(&view),
            view,
            agreed: true,
            entered: BTreeMap::from([(peers.me, gift)]),
            missing: others,
            route: Route::Undecided,
            due: BTreeSet::new(),
            told: BTreeSet::new(),
        };
        for (from, entry) in peers.entries_in(key, number) {
            round.hear(from, entry);
        }
        round
    }

    pub fn join(&mut self, id: WorkerId) {
        self.missing.insert(id);
        if self.route == Route::Direct {
            self.due.insert(id);
        }
    }

    pub fn lose(&mut self, id: WorkerId) {
        self.missing.remove(&id);
        self.due.remove(&id);
        if self.route == Route::Through(id) {
            self.route = Route::Undecided;
        }
    }

    pub fn hear(&mut self, from: WorkerId, entry: Entry) {
        self.entered.insert(from, entry.gift);
        self.missing.remove(&from);
        self.agreed &= entry.view == self.digest;
        if entry.ask == Ask::Entry {
            self.due.insert(from);
        }
    }

    /// Takes the leader's word, except about those whose values are still to come.
    pub fn release<V>(
        &mut self,
        from: WorkerId,
        agreed: bool,
        members: Vec<(WorkerId, Option<u64>)>,
        newcomer: bool,
        peers: &Peers<V>,
    ) {
        if self.route != Route::Through(from) {
            return;
        }
        let implied = self.view.iter().filter(|_| agreed).map(|id| (*id, None));
        let mut listed: BTreeMap<_, _> = implied.chain(members).collect();
        // A member that began the round without knowing of a newcomer may have ended it before that came.
        if agreed || !newcomer {
            self.missing.retain(|id| match listed.get(id) {
                Some(Some(number)) => !peers.has_value(*id, Ticket { key: self.key, number: *number }),
                Some(None) => false,
                None => true,
            });
        }
        listed.append(&mut self.entered);
        self.entered = listed;
        self.agreed &= agreed;
        self.excuse(from);
    }

    /// Stops waiting for a worker that has said all that it will.
    pub fn excuse(&mut self, id: WorkerId) {
        self.missing.remove(&id);
        if self.route == Route::Through(id) {
            self.ask_the_missing();
        }
    }

    fn ask_the_missing(&mut self) {
        self.route = Route::Direct;
        self.due.extend(&self.missing);
    }

    /// Sends this worker's entry to those that need it. Its deposits have ended.
    pub fn announce<V>(&mut self, names: Option<&BTreeSet<String>>, peers: &mut Peers<V>) {
        if self.route == Route::Undecided {
            let lowest = peers.among(names).next();
            if let Some(leader) = lowest.filter(|id| *id < peers.me) {
                self.route = Route::Through(leader);
                self.tell(leader, Ask::Release, peers);
            } else {
                self.ask_the_missing();
            }
        }
        while let Some(id) = self.due.pop_first() {
            if !self.has_told(id) {
                let ask = if self.missing.contains(&id) { Ask::Entry } else { Ask::Nothing };
                self.tell(id, ask, peers);
            }
        }
    }

    fn tell<V>(&mut self, to: WorkerId, ask: Ask, peers: &mut Peers<V>) {
        self.told.insert(to);
        peers.send(to, self.key, self.number, Body::Enter(Entry { ask, view: self.digest, gift: self.gift }));
    }

    pub fn has_told(&self, id: WorkerId) -> bool {
        self.told.contains(&id)
    }

    /// A follower waits for its release even if it misses nobody, since that names those that have left since.
    pub fn is_complete(&self) -> bool {
        self.route == Route::Direct && self.missing.is_empty()
    }

    /// Whether no other worker has had a part in the round.
    pub fn is_solitary(&self) -> bool {
        self.told.is_empty() && self.entered.len() == 1
    }

    /// Those that took part, this worker included, each with its ticket's number if it gave a value.
    pub fn members(&self) -> impl Iterator<Item = (WorkerId, Option<u64>)> {
        self.entered.iter().map(|(id, gift)| (*id, *gift))
    }

    pub fn record(&self) -> Record {
        Record {
            number: self.number,
            entry: Entry { ask: Ask::Nothing, view: self.digest, gift: self.gift },
            agreed: self.agreed && self.entered.keys().eq(&self.view),
            members: self.members().collect(),
            givers: self.members().filter(|(_, gift)| gift.is_some()).collect(),
        }
    }
}

/// A finished round. Only the last is needed: no worker finishes a round while one that it knows is in the one before.
#[derive(Debug)]
pub(super) struct Record {
    pub number: u64,
    entry: Entry,
    agreed: bool,
    /// By rank.
    members: Vec<(WorkerId, Option<u64>)>,
    givers: Vec<(WorkerId, Option<u64>)>,
}

impl Record {
    /// The answer to a worker's entry, if that worker took part.
    pub fn answer(&self, to: WorkerId, entry: Entry) -> Option<Body> {
        self.members.binary_search_by_key(&to, |(id, _)| *id).ok()?;
        if entry.ask != Ask::Release {
            return Some(Body::Enter(self.entry));
        }
        let agreed = self.agreed && entry.view == self.entry.view;
        let members = if agreed { &self.givers } else { &self.members };
        Some(Body::Release { agreed, members: members.iter().copied().take(MOST_LISTED as usize).collect() })
    }
}

/// Incarnations are random, so a cheap mix tells two views apart.
fn digest(view: &[WorkerId]) -> u64 {
    let mix = |digest: u64, word: u64| (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    view.iter().fold(1, |digest, id| mix(mix(digest, id.rank.into()), id.incarnation))
}
