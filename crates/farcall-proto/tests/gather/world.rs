//! A group whose every event, from a note's arrival to word of a death, happens when a seeded draw says so.

use std::collections::{BTreeMap, BTreeSet};

use farcall_proto::gather::{Gathers, Note, Outcome, Progress, Ticket};
use farcall_proto::{WorkerId, decode, encode};

/// A value says whose it is, and which of that worker's gathers of the set it was given to.
pub type Value = (usize, usize);
/// The ranks that gather, or none for all.
pub type Set = &'static [u32];
pub const ALL: Set = &[];

pub struct Gather {
    pub ticket: Ticket,
    pub gives: bool,
    pub given_up: bool,
    pub outcome: Option<Outcome<Value>>,
}

pub struct Worker {
    pub machine: Gathers<Value>,
    pub gathers: BTreeMap<Set, Vec<Gather>>,
    pub alive: bool,
    pub known: BTreeSet<usize>,
    pub lost: BTreeSet<usize>,
    pub watched: BTreeSet<usize>,
}

enum Event {
    Note { from: usize, to: usize, bytes: Vec<u8> },
    Post { from: usize, to: usize, ticket: Ticket, value: Value },
    Deposited { at: usize, ticket: Ticket },
    Poll { at: usize },
    Meet { at: usize, other: usize },
    Lose { at: usize, other: usize },
}

/// Workers go by their index, which is also their incarnation.
pub struct World {
    pub rng: fastrand::Rng,
    pub ids: Vec<WorkerId>,
    pub workers: Vec<Worker>,
    /// The gathers that have returned since this was last emptied.
    pub returned: Vec<(usize, Set, usize)>,
    pub notes: usize,
    pub bytes: usize,
    pub posted: usize,
    /// Values that came back out of a machine, in an outcome or dropped.
    pub freed: usize,
    events: Vec<Event>,
    names: Vec<String>,
}

pub fn index(id: WorkerId) -> usize {
    id.incarnation as usize
}

impl World {
    pub fn new(seed: u64, ranks: impl IntoIterator<Item = u32>) -> Self {
        let (ids, workers, returned, events, names) = Default::default();
        let rng = fastrand::Rng::with_seed(seed);
        let mut world = Self { rng, ids, workers, returned, notes: 0, bytes: 0, posted: 0, freed: 0, events, names };
        let all: BTreeSet<usize> = ranks.into_iter().map(|rank| world.create(rank)).collect();
        for worker in &mut world.workers {
            for &other in &all {
                worker.machine.join(world.ids[other], &world.names[other]);
            }
            worker.known = all.clone();
        }
        world
    }

    fn create(&mut self, rank: u32) -> usize {
        let id = WorkerId { rank, incarnation: self.ids.len() as u64 };
        let (gathers, known, lost, watched) = Default::default();
        self.workers.push(Worker { machine: Gathers::new(id), gathers, alive: true, known, lost, watched });
        self.ids.push(id);
        self.names.push(format!("w{rank}"));
        index(id)
    }

    pub fn living(&self) -> Vec<usize> {
        (0..self.workers.len()).filter(|at| self.workers[*at].alive).collect()
    }

    pub fn members(&self, set: Set) -> Vec<usize> {
        self.living().into_iter().filter(|at| set.is_empty() || set.contains(&self.ids[*at].rank)).collect()
    }

    pub fn gathers(&self, at: usize, set: Set) -> &[Gather] {
        self.workers[at].gathers.get(set).map_or(&[], Vec::as_slice)
    }

    /// Starts a worker that knows those in `known`. All other introductions come later.
    pub fn start(&mut self, rank: u32, known: &[usize]) -> usize {
        let at = self.create(rank);
        for other in self.living().into_iter().filter(|other| *other != at) {
            self.events.extend([Event::Meet { at, other }, Event::Meet { at: other, other: at }]);
        }
        for &other in known {
            self.meet(at, other);
        }
        at
    }

    /// What the worker had sent may still arrive, until the receiver loses it.
    pub fn kill(&mut self, victim: usize) {
        self.workers[victim].alive = false;
        for at in self.living() {
            if self.workers[at].watched.contains(&victim) {
                self.events.push(Event::Lose { at, other: victim });
            }
        }
    }

    /// What the worker had sent arrives, and then its goodbye.
    pub fn leave(&mut self, leaver: usize) {
        let sent = |event: &Event| matches!(event, Event::Note { from, .. } if *from == leaver);
        while let Some(position) = self.events.iter().position(sent) {
            let event = self.events.swap_remove(position);
            self.happen(event);
        }
        self.workers[leaver].alive = false;
        for at in self.living() {
            self.lose(at, leaver);
        }
    }

    pub fn lose(&mut self, at: usize, other: usize) {
        if self.workers[at].alive && self.workers[at].lost.insert(other) {
            self.workers[at].machine.lose(self.ids[other]);
            self.carry_out(at);
            if self.workers[other].watched.contains(&at) {
                self.events.push(Event::Lose { at: other, other: at });
            }
        }
    }

    /// Returns whether `at` takes anything from `other`.
    fn meet(&mut self, at: usize, other: usize) -> bool {
        let worker = &mut self.workers[at];
        let listens = worker.alive && !worker.lost.contains(&other);
        if listens && worker.known.insert(other) {
            worker.machine.join(self.ids[other], &self.names[other]);
            self.carry_out(at);
        }
        listens
    }

    pub fn enter(&mut self, at: usize, set: Set, gives: bool) {
        let names = (!set.is_empty()).then(|| set.iter().map(|rank| format!("w{rank}")).collect());
        let worker = &mut self.workers[at];
        let ticket = worker.machine.enter(names, gives).unwrap();
        worker.gathers.entry(set).or_default().push(Gather { ticket, gives, given_up: false, outcome: None });
        self.carry_out(at);
        self.poll(at);
    }

    /// Gives up the worker's oldest gather of the set that is still waited for.
    pub fn time_out(&mut self, at: usize, set: Set) {
        self.poll(at);
        let Worker { machine, gathers, .. } = &mut self.workers[at];
        if let Some(gather) = gathers.entry(set).or_default().iter_mut().find(|g| !g.given_up && g.outcome.is_none()) {
            gather.given_up = true;
            machine.give_up(gather.ticket);
            self.carry_out(at);
        }
    }

    /// Whether the worker's last gather of the set, even if given up, is unfinished. Nothing may be in flight.
    pub fn is_busy(&mut self, at: usize, set: Set) -> bool {
        let ticket = self.gathers(at, set).last().map(|gather| gather.ticket);
        ticket.is_some_and(|ticket| self.workers[at].machine.poll(ticket) == Progress::Waiting)
    }

    fn poll(&mut self, at: usize) {
        let Worker { machine, gathers, .. } = &mut self.workers[at];
        for (set, gathers) in gathers {
            for (nth, gather) in gathers.iter_mut().enumerate().filter(|(_, g)| !g.given_up && g.outcome.is_none()) {
                let ticket = gather.ticket;
                loop {
                    match machine.poll(ticket) {
                        Progress::Deposit(to) => {
                            self.events.push(Event::Post { from: at, to: index(to), ticket, value: (at, nth) });
                        }
                        Progress::Done(outcome) => {
                            self.freed += outcome.iter().filter(|(_, value)| value.is_some()).count();
                            self.returned.push((at, set, nth));
                            gather.outcome = Some(outcome);
                            break;
                        }
                        Progress::Waiting => break,
                        Progress::Over => panic!("an outcome went missing"),
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, at: usize) {
        let effects = self.workers[at].machine.take_effects();
        for (to, note) in effects.notes {
            assert_ne!(index(to), at);
            let bytes = encode(&note);
            self.notes += 1;
            self.bytes += bytes.len();
            self.events.push(Event::Note { from: at, to: index(to), bytes });
        }
        for other in effects.watch.into_iter().map(index) {
            self.workers[at].watched.insert(other);
            if !self.workers[other].alive || self.workers[other].lost.contains(&at) {
                self.events.push(Event::Lose { at, other });
            }
        }
        self.freed += effects.dropped.len();
        if effects.wake {
            self.events.push(Event::Poll { at });
        }
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Note { from, to, bytes } => {
                if self.meet(to, from) {
                    let note: Note = decode(&bytes, "note").unwrap();
                    self.workers[to].machine.receive(self.ids[from], note).unwrap();
                    self.carry_out(to);
                }
            }
            Event::Post { from, to, ticket, value } => {
                if self.meet(to, from) {
                    self.posted += 1;
                    self.workers[to].machine.post(self.ids[from], ticket, value).unwrap();
                    self.carry_out(to);
                } else {
                    self.lose(from, to);
                }
                self.events.push(Event::Deposited { at: from, ticket });
            }
            Event::Deposited { at, ticket } if self.workers[at].alive => {
                self.workers[at].machine.deposited(ticket);
                self.carry_out(at);
            }
            Event::Poll { at } if self.workers[at].alive => self.poll(at),
            Event::Deposited { .. } | Event::Poll { .. } => {}
            Event::Meet { at, other } => drop(self.meet(at, other)),
            Event::Lose { at, other } => self.lose(at, other),
        }
    }

    /// Lets one event happen, if any is in flight.
    pub fn step(&mut self) -> bool {
        if self.events.is_empty() {
            return false;
        }
        let event = self.events.swap_remove(self.rng.usize(..self.events.len()));
        self.happen(event);
        true
    }

    pub fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the notes never end");
    }

    /// Checks that the `nth` gather of `at` returned just what the others in `gathers` gave to theirs.
    pub fn check_pairing(&self, set: Set, gathers: &[(usize, usize)]) {
        // A worker that entered and then died may be in an outcome or not.
        let died_inside =
            |at: usize| !self.workers[at].alive && self.gathers(at, set).iter().any(|gather| gather.outcome.is_none());
        for &(at, nth) in gathers {
            let part = |&(other, nth): &(usize, usize)| {
                (self.ids[other], self.gathers(other, set)[nth].gives.then_some((other, nth)))
            };
            let mut expected: Outcome<Value> = gathers.iter().filter(|(other, _)| *other != at).map(part).collect();
            expected.sort();
            let mut outcome = self.gathers(at, set)[nth].outcome.clone().expect("a gather hangs");
            outcome.retain(|(id, _)| !died_inside(index(*id)));
            assert_eq!(outcome, expected, "at worker {at}");
        }
    }
}
