//! Jobs that have not started.
//!
//! Jobs of one lane start in order: taking one shuts its lane until [`Queue::open`]. Lanes take
//! turns, so one caller's flood does not starve another.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use farcall_proto::WorkerId;
use farcall_proto::refs::RefId;
use rustc_hash::FxHashMap;

use crate::Request;

/// What keeps jobs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    /// One thread of one caller.
    Caller(WorkerId, u32),
    /// The requests that had to wait for one value.
    Value(RefId),
    /// The runtime's own tasks. Their lane opens as each enters the runtime, so only one waits for Python's lock.
    Tasks,
    /// Membership callbacks, which run one at a time.
    Events,
}

pub(crate) enum Job {
    Request(Request),
    Task(Box<dyn FnOnce() + Send>),
}

/// The kind of place that a job needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    User,
    Service,
}

impl Job {
    fn class(&self) -> Class {
        match self {
            Self::Request(request) if request.op().is_user() => Class::User,
            _ => Class::Service,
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

    pub fn is_empty(&self) -> bool {
        self.ready.iter().all(VecDeque::is_empty) && self.behind.values().all(VecDeque::is_empty)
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

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        let jobs = self.ready.iter().flatten().map(|(_, job)| job).chain(self.behind.values().flatten());
        jobs.filter_map(|job| if let Job::Request(request) = job { Some(request) } else { None })
    }

    pub fn withdraw(&mut self, unwanted: impl Fn(&Request) -> bool) -> Vec<Job> {
        let unwanted = |job: &Job| matches!(job, Job::Request(request) if unwanted(request));
        let mut withdrawn = Vec::new();
        for behind in self.behind.values_mut() {
            while let Some(at) = behind.iter().rposition(unwanted) {
                withdrawn.extend(behind.remove(at));
            }
        }
        for class in 0..self.ready.len() {
            while let Some(at) = self.ready[class].iter().rposition(|(_, job)| unwanted(job))
                && let Some((lane, job)) = self.ready[class].remove(at)
            {
                withdrawn.push(job);
                lane.into_iter().for_each(|lane| self.open(lane));
            }
        }
        withdrawn
    }

    pub fn take_all(&mut self) -> Vec<Job> {
        let Self { ready, behind } = std::mem::take(self);
        ready.into_iter().flatten().map(|(_, job)| job).chain(behind.into_values().flatten()).collect()
    }
}
