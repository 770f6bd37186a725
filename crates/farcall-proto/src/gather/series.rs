//! This worker's gathers of one set of names, each of which goes through a round in its turn.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::peers::Peers;
use super::round::{Record, Round};
use super::{Ask, Body, Entry, MOST_AHEAD, Outcome, Progress, Ticket};
use crate::{Violation, WorkerId};

/// An unfinished gather.
#[derive(Debug)]
struct Gather {
    number: u64,
    gives: bool,
    given_up: bool,
    /// The members whose deposits have not started.
    owed: BTreeSet<WorkerId>,
    started: u64,
    ended: u64,
}

#[derive(Debug)]
pub(super) struct Series<V> {
    key: u64,
    names: Option<BTreeSet<String>>,
    tickets: u64,
    queue: VecDeque<Gather>,
    /// The number of the round that is open, or is to open next.
    current: u64,
    /// The round of the first in the queue.
    round: Option<Round>,
    last: Option<Record>,
    /// The values of workers that went while the queue had a gather, by their tickets' numbers.
    left_behind: BTreeMap<(WorkerId, u64), V>,
    outcomes: BTreeMap<u64, Outcome<V>>,
}

impl<V> Series<V> {
    pub fn new(key: u64, names: Option<BTreeSet<String>>) -> Self {
        let (queue, left_behind, outcomes) = Default::default();
        Self { key, names, tickets: 0, queue, current: 0, round: None, last: None, left_behind, outcomes }
    }

    pub fn includes(&self, name: &str) -> bool {
        self.names.as_ref().is_none_or(|names| names.contains(name))
    }

    pub fn is_busy(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn join(&mut self, id: WorkerId, peers: &mut Peers<V>) {
        for gather in self.queue.iter_mut().filter(|gather| gather.gives && !gather.given_up) {
            gather.owed.insert(id);
            peers.effects.wake = true;
        }
        if let Some(round) = &mut self.round {
            round.join(id);
        }
        self.advance(peers);
    }

    /// Keeps the value of a worker that has gone, which may have finished the round first.
    pub fn keep(&mut self, giver: WorkerId, number: u64, value: V) {
        self.left_behind.insert((giver, number), value);
    }

    pub fn lose(&mut self, id: WorkerId, peers: &mut Peers<V>) {
        for gather in &mut self.queue {
            gather.owed.remove(&id);
        }
        if let Some(round) = &mut self.round {
            round.lose(id);
        }
        self.advance(peers);
    }

    pub fn enter(&mut self, gives: bool, peers: &mut Peers<V>) -> Result<Ticket, Violation> {
        Violation::check("a count of unfinished gathers", self.queue.len() as u64 + 1, MOST_AHEAD)?;
        let number = self.tickets;
        self.tickets += 1;
        let owed = if gives { peers.among(self.names.as_ref()).collect() } else { BTreeSet::new() };
        self.queue.push_back(Gather { number, gives, given_up: false, owed, started: 0, ended: 0 });
        self.advance(peers);
        Ok(Ticket { key: self.key, number })
    }

    fn position(&self, number: u64) -> Option<usize> {
        self.queue.binary_search_by_key(&number, |gather| gather.number).ok()
    }

    pub fn poll(&mut self, number: u64) -> Progress<V> {
        let Some(index) = self.position(number) else {
            return self.outcomes.remove(&number).map_or(Progress::Over, Progress::Done);
        };
        let gather = &mut self.queue[index];
        let Some(to) = gather.owed.pop_first() else { return Progress::Waiting };
        gather.started += 1;
        Progress::Deposit(to)
    }

    pub fn deposited(&mut self, number: u64, peers: &mut Peers<V>) {
        if let Some(index) = self.position(number) {
            self.queue[index].ended += 1;
            self.advance(peers);
        }
    }

    pub fn give_up(&mut self, number: u64, peers: &mut Peers<V>) {
        if let Some(outcome) = self.outcomes.remove(&number) {
            discard(outcome, peers);
        } else if let Some(index) = self.position(number) {
            self.queue[index].given_up = true;
            self.queue[index].owed.clear();
            self.advance(peers);
        }
    }

    pub fn withdraw(&mut self, number: u64, peers: &mut Peers<V>) {
        let Some(index) = self.position(number) else { return };
        if self.queue[index].started > 1 {
            self.queue[index].ended += 1;
            return self.give_up(number, peers);
        }
        // No deposit has ended, so nobody has been told of this gather.
        self.queue.remove(index);
        if index == 0 {
            self.round = None;
        }
        self.advance(peers);
    }

    pub fn receive(&mut self, from: WorkerId, number: u64, body: Body, peers: &mut Peers<V>) -> Result<(), Violation> {
        let newcomer = self.last.is_none();
        let round = self.round.as_mut().filter(|_| number == self.current);
        match (body, round) {
            (Body::Enter(entry), _) if number < self.current => self.answer(from, number, entry, peers),
            (Body::Enter(entry), round) => {
                peers.keep_entry(from, self.key, number, entry)?;
                if let Some(round) = round {
                    round.hear(from, entry);
                }
            }
            (Body::Release { agreed, members }, Some(round)) => round.release(from, agreed, members, newcomer, peers),
            (Body::Past { next, finished }, Some(round)) => {
                // The sender may be the one that came late, in which case the others count on this
                // worker where it is. It takes more to move a worker that has finished a round with them.
                let far = next.saturating_sub(number) > 1;
                let behind = if newcomer { finished || far } else { finished && far };
                if behind && next > number {
                    self.move_to(next, peers);
                } else {
                    round.excuse(from);
                }
            }
            (_, None) => {}
        }
        self.advance(peers);
        Ok(())
    }

    /// Answers an entry into a round that this worker is past.
    fn answer(&self, to: WorkerId, number: u64, entry: Entry, peers: &mut Peers<V>) {
        if entry.ask == Ask::Nothing {
            return;
        }
        let last = self.last.as_ref();
        let shared = last.filter(|last| last.number == number).and_then(|last| last.answer(to, entry));
        let past = Body::Past { next: self.current, finished: last.is_some_and(|last| last.number >= number) };
        peers.send(to, self.key, number, shared.unwrap_or(past));
    }

    /// Leaves the open round, and answers all that wait for this worker in rounds before `next`.
    fn move_to(&mut self, next: u64, peers: &mut Peers<V>) {
        let round = self.round.take();
        let left = std::mem::replace(&mut self.current, next);
        for (from, number, entry) in peers.take_entries(self.key, next) {
            let told = number == left && round.as_ref().is_some_and(|round| round.has_told(from));
            if entry.ask == Ask::Release || !told {
                self.answer(from, number, entry, peers);
            }
        }
    }

    /// Takes the queue as far as it can go.
    fn advance(&mut self, peers: &mut Peers<V>) {
        while let Some(gather) = self.queue.front() {
            let round = self.round.get_or_insert_with(|| {
                let others = peers.among(self.names.as_ref()).collect();
                Round::open(self.key, self.current, gather.gives.then_some(gather.number), others, peers)
            });
            if !gather.owed.is_empty() || gather.ended < gather.started {
                return;
            }
            round.announce(self.names.as_ref(), peers);
            if !round.is_complete() {
                return;
            }
            self.finish(peers);
        }
        peers.effects.dropped.extend(std::mem::take(&mut self.left_behind).into_values());
    }

    fn finish(&mut self, peers: &mut Peers<V>) {
        let (Some(gather), Some(round)) = (self.queue.pop_front(), &self.round) else { return };
        let (me, mut outcome) = (peers.me, Vec::new());
        for (id, gift) in round.members().filter(|(id, _)| *id != me) {
            let Some(number) = gift else {
                outcome.push((id, None));
                continue;
            };
            let posted = peers.take_value(id, Ticket { key: self.key, number });
            if let Some(value) = posted.or_else(|| self.left_behind.remove(&(id, number))) {
                outcome.push((id, Some(value)));
            }
        }
        if gather.given_up {
            discard(outcome, peers);
        } else {
            self.outcomes.insert(gather.number, outcome);
            peers.effects.wake = true;
        }
        if round.is_solitary() {
            // A restarted worker that the others have yet to find must not count rounds of its own.
            self.round = None;
        } else {
            self.last = Some(round.record());
            self.move_to(self.current.saturating_add(1), peers);
        }
    }
}

fn discard<V>(outcome: Outcome<V>, peers: &mut Peers<V>) {
    peers.effects.dropped.extend(outcome.into_iter().filter_map(|(_, value)| value));
}
