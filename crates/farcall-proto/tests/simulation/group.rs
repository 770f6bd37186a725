//! One run: a fixed-size group forms, works through crashes until all is quiet, then works again
//! and shuts down through more crashes.

use std::collections::BTreeMap;

use allocation_counter::measure;
use farcall_proto::WorkerId;
use farcall_proto::refs::Counts;

use crate::common::card;
use crate::network::{Event, LATENCY, Network, Packet, Traffic};
use crate::worker::{Truth, Worker};

/// Calls that each worker's program makes in each phase.
const CALLS: u32 = 10;
/// Far beyond the end of any run, so that passing it shows a livelock.
const END_OF_TIME: u64 = 10_000 * LATENCY;

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub traffic: Traffic,
    pub crashes: u64,
    pub restarts: u64,
    pub values: u64,
    /// The most heap bytes in one worker's tables.
    pub roster_memory: u64,
    pub refs_memory: u64,
    pub shutdown_memory: u64,
}

struct Group {
    size: u32,
    net: Network,
    truth: Truth,
    workers: BTreeMap<WorkerId, Worker>,
    /// The last worker to restart. Places are retaken one at a time.
    joiner: Option<WorkerId>,
    ending: bool,
    finished: bool,
    report: Report,
}

/// Runs a group with up to `crashes` crashes in each phase, and panics if a promise is broken.
pub fn simulate(seed: u64, size: u32, crashes: u32) -> Report {
    let (truth, workers, joiner, ending, finished, report) = Default::default();
    let mut group = Group { size, net: Network::new(seed), truth, workers, joiner, ending, finished, report };
    let first = group.start(0, None);
    (1..size).for_each(|rank| _ = group.start(rank, Some(first)));
    group.run();
    group.check_rosters();

    group.work(crashes);
    group.check_rosters();
    for worker in group.running() {
        assert_eq!(worker.refs.counts(), Counts::default(), "{:?} leaks", worker.card.id);
    }

    group.ending = true;
    group.work(crashes);
    let stuck: Vec<WorkerId> = group.running().map(|worker| worker.card.id).collect();
    assert_eq!(stuck, [], "shutdown hangs");
    group.into_report()
}

fn heap_size(value: &impl Clone) -> u64 {
    measure(|| drop(std::hint::black_box(value.clone()))).bytes_max
}

impl Group {
    fn running(&self) -> impl Iterator<Item = &Worker> {
        self.workers.values().filter(|worker| self.net.is_up(worker.card.id))
    }

    fn any_member(&mut self) -> Option<WorkerId> {
        let members: Vec<_> = self.running().filter(|worker| worker.is_ready()).map(|worker| worker.card.id).collect();
        self.net.rng.choice(members)
    }

    fn start(&mut self, rank: u32, contact: Option<WorkerId>) -> WorkerId {
        let id = WorkerId { rank, incarnation: self.net.rng.u64(..) };
        let mut worker = Worker::new(card(id, Some(self.size)));
        worker.ends = self.ending;
        contact.into_iter().for_each(|contact| worker.dial(&mut self.net, contact));
        self.workers.insert(id, worker);
        id
    }

    fn work(&mut self, crashes: u32) {
        let members: Vec<WorkerId> = self.running().map(|worker| worker.card.id).collect();
        for &id in &members {
            self.workers.entry(id).and_modify(|worker| worker.ends = self.ending);
            self.net.within(LATENCY, id, Event::Act(CALLS));
        }
        // Every other victim is the next in line to lead.
        for turn in 0..(crashes as usize).min(members.len()) {
            let victim = if turn % 2 == 1 { turn / 2 } else { self.net.rng.usize(..members.len()) };
            self.net.within(u64::from(3 * CALLS) * LATENCY, members[victim], Event::Crash);
        }
        self.run();
    }

    fn run(&mut self) {
        while let Some((id, event)) = self.net.next() {
            assert!(self.net.now < END_OF_TIME, "the group never comes to rest");
            if !self.net.is_up(id) {
                continue;
            }
            let worker = self.workers.get_mut(&id).unwrap();
            let may_grow = matches!(event, Event::Notice(_) | Event::Arrive(_, Packet::Request(_)));
            worker.handle(&mut self.net, &mut self.truth, event);
            if may_grow {
                self.report.refs_memory = self.report.refs_memory.max(heap_size(&worker.refs));
            }
            if !self.net.is_up(id) {
                self.report.crashes += 1;
                self.maybe_restart(id.rank);
            } else if worker.shutdown.is_finished() {
                self.leave(id);
            } else if self.joiner == Some(id) && worker.is_stranded() {
                match self.any_member() {
                    Some(contact) => self.workers.get_mut(&id).unwrap().dial(&mut self.net, contact),
                    None => self.net.stop(id),
                }
            }
        }
    }

    fn maybe_restart(&mut self, rank: u32) {
        let joining = self.joiner.is_some_and(|id| self.net.is_up(id) && !self.workers[&id].is_ready());
        if !joining
            && self.net.rng.bool()
            && let Some(contact) = self.any_member()
        {
            let id = self.start(rank, Some(contact));
            self.joiner = Some(id);
            self.truth.restarted.insert(id);
            self.report.restarts += 1;
            self.net.within(LATENCY, id, Event::Act(CALLS));
        }
    }

    fn leave(&mut self, id: WorkerId) {
        if !std::mem::replace(&mut self.finished, true) {
            for worker in self.running().filter(|worker| worker.is_ready()) {
                assert!(worker.entered && !worker.is_busy(), "{id:?} finished while {:?} works", worker.card.id);
            }
        }
        for peer in self.net.links(id) {
            self.net.send(id, peer, Packet::Goodbye);
        }
        // A goodbye that its notice overtakes stands for a crash halfway through leaving.
        self.net.stop(id);
    }

    fn check_rosters(&self) {
        for worker in self.running() {
            assert!(worker.is_ready(), "{:?} never joined", worker.card.id);
            for Worker { card, .. } in self.running() {
                assert!(worker.roster.live().contains(&card.id));
                assert_eq!(worker.roster.by_name(&card.name).map(|card| card.id), Some(card.id));
                assert_eq!(worker.roster.by_rank(card.id.rank).map(|card| card.id), Some(card.id));
            }
        }
    }

    fn into_report(self) -> Report {
        let mut report = Report { traffic: self.net.traffic, values: self.truth.made.len() as u64, ..self.report };
        for Worker { roster, shutdown, .. } in self.workers.into_values() {
            // A clone would share the cards, so count what dropping the roster gives back.
            report.roster_memory = report.roster_memory.max(measure(|| drop(roster)).bytes_current.unsigned_abs());
            report.shutdown_memory = report.shutdown_memory.max(heap_size(&shutdown));
        }
        report
    }
}
