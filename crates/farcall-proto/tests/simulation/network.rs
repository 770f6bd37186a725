//! Virtual time, packets that overtake each other, and the notices that follow a death.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use farcall_proto::card::Card;
use farcall_proto::handshake::Standing;
use farcall_proto::refs::{self, RefKey};
use farcall_proto::roster::Listing;
use farcall_proto::{WorkerId, shutdown};

/// The longest that a packet or a notice takes, in ticks.
pub const LATENCY: u64 = 100;

#[derive(Clone, Copy)]
pub struct Handle {
    pub key: RefKey,
    /// Unless it went to a restarted worker that the owner did not know yet, and so could not sweep.
    pub owed: bool,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub call: u64,
    pub handle: Option<Handle>,
    pub creates: bool,
    /// How many more calls follow from this one.
    pub depth: u8,
    /// It stems from a request that arrived after its sender died, which no shutdown can wait for.
    pub stray: bool,
}

pub enum Packet {
    Hello(Box<Card>, Standing),
    Welcome,
    Taken,
    Roster(Rc<Listing>),
    Request(Request),
    Reply(u64),
    Refs(refs::Note),
    Shutdown(shutdown::Note),
    Goodbye,
}

pub enum Event {
    Arrive(WorkerId, Packet),
    Notice(WorkerId),
    /// The user's program makes this many more calls.
    Act(u32),
    Run(WorkerId, Request),
    Drop(Handle),
    Crash,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub membership: u64,
    pub roster_bytes: u64,
    pub calls: u64,
    pub counting: u64,
    pub sweeping: u64,
    pub shutdown: u64,
    pub goodbyes: u64,
}

pub struct Network {
    pub rng: fastrand::Rng,
    pub traffic: Traffic,
    pub now: u64,
    serial: u64,
    events: BTreeMap<(u64, u64), (WorkerId, Event)>,
    watchers: BTreeMap<WorkerId, BTreeSet<WorkerId>>,
    down: BTreeSet<WorkerId>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (traffic, events, watchers, down) = Default::default();
        Self { rng: fastrand::Rng::with_seed(seed), traffic, now: 0, serial: 0, events, watchers, down }
    }

    pub fn is_up(&self, worker: WorkerId) -> bool {
        !self.down.contains(&worker)
    }

    /// A number that no earlier call returned.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn within(&mut self, ticks: u64, worker: WorkerId, event: Event) {
        let key = (self.now + self.rng.u64(1..=ticks), self.serial());
        self.events.insert(key, (worker, event));
    }

    pub fn next(&mut self) -> Option<(WorkerId, Event)> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = time;
        Some(event)
    }

    pub fn watch(&mut self, by: WorkerId, peer: WorkerId) {
        if self.watchers.entry(peer).or_default().insert(by) && !self.is_up(peer) {
            self.within(LATENCY, by, Event::Notice(peer));
        }
    }

    /// The workers that have a link to `worker`.
    pub fn links(&self, worker: WorkerId) -> Vec<WorkerId> {
        self.watchers.get(&worker).into_iter().flatten().copied().filter(|&peer| peer != worker).collect()
    }

    pub fn send(&mut self, from: WorkerId, to: WorkerId, packet: Packet) {
        use refs::Note::{Add, Confirm, Landed, Release};
        *match packet {
            Packet::Hello(..) | Packet::Welcome | Packet::Taken | Packet::Roster(_) => &mut self.traffic.membership,
            Packet::Request(_) | Packet::Reply(_) => &mut self.traffic.calls,
            Packet::Refs(Add(..) | Confirm(..) | Landed(_) | Release { .. }) => &mut self.traffic.counting,
            Packet::Refs(_) => &mut self.traffic.sweeping,
            Packet::Shutdown(_) => &mut self.traffic.shutdown,
            Packet::Goodbye => &mut self.traffic.goodbyes,
        } += 1;
        self.watch(from, to);
        self.within(LATENCY, to, Event::Arrive(from, packet));
    }

    /// Ends a process. What it has sent races with the notices, and is lost if it comes second.
    pub fn stop(&mut self, worker: WorkerId) {
        self.down.insert(worker);
        self.links(worker).into_iter().for_each(|peer| self.within(LATENCY, peer, Event::Notice(worker)));
    }
}
