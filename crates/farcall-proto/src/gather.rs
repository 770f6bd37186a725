//! Barriers and all-gathers, in at most three notes for each member while the members stay the same.
//!
//! The gathers of one set of names pair up in numbered rounds. In a round each member first deposits its
//! value, if it has one, with every other. Then it tells its leader, the live member of lowest rank,
//! which answers once it has heard from all. A leader asks those that it has not heard, since they
//! may follow another. A member asks for itself about any worker that its leader's answer leaves out.
//!
//! 1. A gather ends only when each member that this worker takes for live has entered the round or is
//!    past it. So views may differ, and a leader may die at any moment.
//! 2. A worker tells another that it has entered only when its deposits have ended. A value that
//!    has not come by then is left out.
//! 3. A worker is in one round of a set at a time. A gather that is given up keeps its turn, and
//!    goes through its round with nobody waiting for it.
//! 4. Only a lower id is ever asked for the whole outcome, so waits form no cycle.
//! 5. A newcomer starts in round 0, and moves on when told that a round ended without it. It takes
//!    a leader's word about the others only if all of them began the round knowing of it.
//! 6. A peer can make this worker keep [`MOST_AHEAD`] values and as many notes. Each set that this
//!    worker has itself gathered in keeps its names and its last round's members, for good.
//!
//! A member that joins just as a round ends may be in the outcomes of that round for some members, and
//! of the next for the rest. A worker that is lost before word of its entry has come is left out.
//!
//! Where views differ, a release lists every member, and each asks about the few that it misses. Only
//! in a worker's first round of a set does it then ask them all, as invariant 5 requires.
//!
//! # The driver's contract
//!
//! - Call [`join`](Gathers::join) for each member before passing on anything from it, and
//!   [`lose`](Gathers::lose) when it leaves or is lost. A lost id never joins again.
//! - After every call, carry out [`take_effects`](Gathers::take_effects).
//! - Each note arrives once, in any order, unless one end loses the other. A worker that leaves sends
//!   its notes first, those of its last gather included.
//! - A watched worker that dies, leaves or loses this worker is reported lost in the end.
//! - The thread that gathers calls [`enter`](Gathers::enter), and then [`poll`](Gathers::poll) until
//!   it has the outcome or calls [`give_up`](Gathers::give_up). Any number of threads may do so at once.
//! - Each [`Progress::Deposit`] is a call that runs [`post`](Gathers::post) on the other worker. Report its
//!   end, good or bad, with [`deposited`](Gathers::deposited), even after giving up. If it cannot be
//!   started, call [`withdraw`](Gathers::withdraw) in place of both.

mod note;
mod peers;
mod round;
mod series;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use note::{Ask, Body, Entry, Note};
use peers::Peers;
use series::Series;

use crate::{Violation, WorkerId};

/// The most values, and the most notes, that are kept for one peer; and the most unfinished gathers of one set.
pub const MOST_AHEAD: u64 = 4096;

/// One gather of one worker. It travels with that worker's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket {
    /// A digest of the set's names, or zero for the whole group.
    pub key: u64,
    /// Counts the worker's own gathers of that set.
    pub number: u64,
}

/// The other members that took part, by rank, each with its value if it had one to give.
pub type Outcome<V> = Vec<(WorkerId, Option<V>)>;

/// What the thread that gathers must do next.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress<V> {
    /// Start the call that posts the value to this member, and poll again.
    Deposit(WorkerId),
    /// Poll again after [`Effects::wake`].
    Waiting,
    /// The gather has ended.
    Done(Outcome<V>),
    /// The gather has ended, and its outcome was taken or given up.
    Over,
}

/// What the driver must do.
#[derive(Debug)]
pub struct Effects<V> {
    /// Notes to send. None is to this worker.
    pub notes: Vec<(WorkerId, Note)>,
    /// Workers whose loss must be reported. One may be named many times.
    pub watch: Vec<WorkerId>,
    /// Values that nobody will take.
    pub dropped: Vec<V>,
    /// Whether the threads that gather must poll again.
    pub wake: bool,
}

impl<V> Default for Effects<V> {
    fn default() -> Self {
        Self { notes: Vec::new(), watch: Vec::new(), dropped: Vec::new(), wake: false }
    }
}

/// One worker's part in all gathers. It never looks into a value.
#[derive(Debug)]
pub struct Gathers<V> {
    peers: Peers<V>,
    series: BTreeMap<u64, Series<V>>,
}

impl<V> Gathers<V> {
    /// For a worker that knows of no other yet.
    pub fn new(me: WorkerId) -> Self {
        Self { peers: Peers::new(me), series: BTreeMap::new() }
    }

    /// Adds a member, for which the gathers under way wait too. This worker, or one that is live, is ignored.
    pub fn join(&mut self, id: WorkerId, name: &str) {
        if self.peers.add(id, name) {
            for series in self.series.values_mut().filter(|series| series.includes(name)) {
                series.join(id, &mut self.peers);
            }
        }
    }

    /// Notes that a worker left or was lost.
    pub fn lose(&mut self, id: WorkerId) {
        for (ticket, value) in self.peers.remove(id) {
            match self.series.get_mut(&ticket.key) {
                Some(series) if series.is_busy() => series.keep(id, ticket.number, value),
                _ => self.peers.effects.dropped.push(value),
            }
        }
        for series in self.series.values_mut() {
            series.lose(id, &mut self.peers);
        }
    }

    /// Begins a gather of the whole group, or of `names`, which include this worker's. `gives` says
    /// whether it has a value. Fails if the set has [`MOST_AHEAD`] unfinished gathers.
    pub fn enter(&mut self, names: Option<BTreeSet<String>>, gives: bool) -> Result<Ticket, Violation> {
        let key = names.as_ref().map_or(0, key_of);
        let series = self.series.entry(key).or_insert_with(|| Series::new(key, names));
        series.enter(gives, &mut self.peers)
    }

    /// Says what to do next for a gather.
    pub fn poll(&mut self, ticket: Ticket) -> Progress<V> {
        self.series.get_mut(&ticket.key).map_or(Progress::Over, |series| series.poll(ticket.number))
    }

    /// Notes that one of a gather's deposits has ended, in whatever way.
    pub fn deposited(&mut self, ticket: Ticket) {
        if let Some(series) = self.series.get_mut(&ticket.key) {
            series.deposited(ticket.number, &mut self.peers);
        }
    }

    /// Stops waiting for a gather, which still counts. Deposits that have not started never will.
    pub fn give_up(&mut self, ticket: Ticket) {
        if let Some(series) = self.series.get_mut(&ticket.key) {
            series.give_up(ticket.number, &mut self.peers);
        }
    }

    /// Gives up a gather whose latest deposit could not be started. If that was its first, as when
    /// the value cannot be encoded, the gather does not count.
    pub fn withdraw(&mut self, ticket: Ticket) {
        if let Some(series) = self.series.get_mut(&ticket.key) {
            series.withdraw(ticket.number, &mut self.peers);
        }
    }

    /// Takes in the value of another member's gather. Past the limit it is dropped, and the call should fail.
    pub fn post(&mut self, from: WorkerId, ticket: Ticket, value: V) -> Result<(), Violation> {
        self.peers.keep_value(from, ticket, value)
    }

    /// Acts on a note. One from a worker that is not live is ignored.
    pub fn receive(&mut self, from: WorkerId, note: Note) -> Result<(), Violation> {
        if !self.peers.is_live(from) {
            return Ok(());
        }
        match (self.series.get_mut(&note.key), note.body) {
            (Some(series), body) => series.receive(from, note.round, body, &mut self.peers),
            (None, Body::Enter(entry)) => self.peers.keep_entry(from, note.key, note.round, entry),
            (None, _) => Ok(()),
        }
    }

    /// What the calls so far have left for the driver to do.
    pub fn take_effects(&mut self) -> Effects<V> {
        std::mem::take(&mut self.peers.effects)
    }
}

/// A digest keeps a note small however many names there are.
fn key_of(names: &BTreeSet<String>) -> u64 {
    let digest = Sha256::digest(crate::encode(names));
    u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
}
