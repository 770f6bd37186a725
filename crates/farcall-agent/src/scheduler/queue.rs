//! Jobs that have not started.
//!
//! Jobs of one lane start in order: taking one shuts its lane until [`Queue::open`]. Lanes take
//! turns, so one caller's flood does not starve another.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::envelope::Fault;
use farcall_proto::refs::RefId;
use rustc_hash::FxHashMap;

use crate::status::Activity;

/// What keeps jobs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    /// One thread of one caller.
    Caller(WorkerId, u32),
    /// The requests of one caller that had to wait for one value.
    Value(WorkerId, RefId),
    /// The runtime's own tasks. Their lane opens as each enters the runtime, so only one waits for Python's lock.
    Tasks,
    /// Membership callbacks, which run one at a time.
    Events,
}

/// The kind of place that a job needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    User,
    Service,
}

/// A request, as the scheduler sees it.
pub(crate) trait Work: Send {
    fn class(&self) -> Class;

    fn activity(&self) -> Activity<Instant>;

    /// Whether a graceful shutdown waits for it.
    fn is_awaited(&self) -> bool {
        true
    }

    /// Whether it is a call that a worker which is leaving does not start.
    fn is_new_call(&self) -> bool {
        false
    }

    /// Runs it. It must open `lane`, which is shut behind it, even if it panics.
    fn run(self: Box<Self>, lane: Option<Lane>);

    /// Fails it without running it.
    fn refuse(self: Box<Self>, fault: Fault);
}

pub(crate) enum Job {
    Request(Box<dyn Work>),
    Task(Box<dyn FnOnce() + Send>),
}

impl Job {
    fn class(&self) -> Class {
        match self {
            Self::Request(work) => work.class(),
            Self::Task(_) => Class::Service,
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        match self {
            Self::Request(work) => work.is_awaited(),
            Self::Task(_) => true,
        }
    }

    pub(super) fn activity(&self) -> Option<Activity<Instant>> {
        match self {
            Self::Request(work) => Some(work.activity()),
            Self::Task(_) => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    /// By class, the jobs that only need a place.
    ready: [VecDeque<(Option<Lane>, Job)>; 2],
    /// For each lane with a job that is ready or starting, those behind it.
    behind: FxHashMap<Lane, VecDeque<Job>>,
}

impl Queue {
    pub fn has(&self, class: Class) -> bool {
        !self.ready[class as usize].is_empty()
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.ready.iter().flatten().map(|(_, job)| job).chain(self.behind.values().flatten())
    }

    pub fn push(&mut self, lane: Option<Lane>, job: Job) {
        match lane.map(|lane| self.behind.entry(lane)) {
            Some(Entry::Occupied(behind)) => return behind.into_mut().push_back(job),
            Some(Entry::Vacant(behind)) => drop(behind.insert(VecDeque::new())),
            None => {}
        }
        self.ready[job.class() as usize].push_back((lane, job));
    }

    pub fn take(&mut self, class: Class) -> Option<(Option<Lane>, Job)> {
        self.ready[class as usize].pop_front()
    }

    pub fn open(&mut self, lane: Lane) {
        match self.behind.get_mut(&lane).and_then(VecDeque::pop_front) {
            Some(job) => self.ready[job.class() as usize].push_back((Some(lane), job)),
            None => drop(self.behind.remove(&lane)),
        }
    }

    /// Removes the chosen requests of one class.
    pub fn withdraw(&mut self, class: Class, is_chosen: fn(&dyn Work) -> bool) -> Vec<Box<dyn Work>> {
        let mut withdrawn = Vec::new();
        let mut sift = |job| match job {
            Job::Request(work) if work.class() == class && is_chosen(&*work) => {
                withdrawn.push(work);
                None
            }
            other => Some(other),
        };
        for behind in self.behind.values_mut() {
            *behind = behind.drain(..).filter_map(&mut sift).collect();
        }
        for (lane, job) in std::mem::take(&mut self.ready[class as usize]) {
            match (sift(job), lane) {
                (Some(job), _) => self.ready[class as usize].push_back((lane, job)),
                (None, Some(lane)) => self.open(lane),
                (None, None) => {}
            }
        }
        withdrawn
    }

    pub fn take_all(&mut self) -> Vec<Job> {
        let Self { ready, behind } = std::mem::take(self);
        ready.into_iter().flatten().map(|(_, job)| job).chain(behind.into_values().flatten()).collect()
    }
}
