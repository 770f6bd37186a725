//! Where an owned value is kept, and the requests that wait for it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use farcall_proto::envelope::Fault;
use parking_lot::Mutex;

use crate::scheduler::{Job, Lane, Scheduler, Work};
use crate::{Error, Value};

#[derive(Default)]
pub(super) struct Slot {
    state: Mutex<State>,
    /// Requests that had to wait for the value and have not started. Later ones queue behind them.
    behind: AtomicUsize,
    /// Whether the request that makes the value has arrived.
    requested: AtomicBool,
}

enum State {
    Awaited(Vec<(Lane, Job)>),
    Made(Result<Value, Box<Fault>>),
    Freed,
}

impl Default for State {
    fn default() -> Self {
        Self::Awaited(Vec::new())
    }
}

impl Slot {
    /// The value, or why there is none, if that is known yet.
    pub fn value(&self) -> Option<Result<Value, Error>> {
        match &*self.state.lock() {
            State::Awaited(_) => None,
            State::Made(Ok(value)) => Some(Ok(value.clone())),
            State::Made(Err(fault)) => Some(Err(Error::Fault(Fault::clone(fault)))),
            State::Freed => Some(Err(Error::Stopped)),
        }
    }

    /// Keeps the first outcome that it is given, and queues the requests that waited for it.
    pub fn fulfil(&self, outcome: Result<Value, Fault>, scheduler: &Scheduler) {
        let mut state = self.state.lock();
        let State::Awaited(waiting) = &mut *state else { return };
        let waiting = std::mem::take(waiting);
        *state = State::Made(outcome.map_err(Box::new));
        // Queued under the lock, so that no later request for this value can get ahead of them.
        let refused: Vec<Job> =
            waiting.into_iter().filter_map(|(lane, job)| scheduler.try_submit(Some(lane), job)).collect();
        drop(state);
        drop(refused);
    }

    /// Empties the slot for good, and gives its value.
    pub fn free(&self) -> Option<Value> {
        let state = std::mem::replace(&mut *self.state.lock(), State::Freed);
        if let State::Made(Ok(value)) = state { Some(value) } else { None }
    }

    /// Keeps `work` until the value exists, and then queues it in `lane`. Gives it back if it need not wait.
    /// Otherwise `prepare` sees it first, and is told whether the request that makes the value has yet to arrive.
    pub fn defer<W: Work + 'static>(
        &self,
        mut work: Box<W>,
        lane: Lane,
        scheduler: &Scheduler,
        prepare: impl FnOnce(&mut W, bool),
    ) -> Option<Box<W>> {
        let mut state = self.state.lock();
        let is_awaited = matches!(*state, State::Awaited(_));
        if !is_awaited && self.behind.load(SeqCst) == 0 {
            return Some(work);
        }
        self.behind.fetch_add(1, SeqCst);
        prepare(&mut work, is_awaited && !self.requested.load(SeqCst));
        if let State::Awaited(waiting) = &mut *state {
            waiting.push((lane, Job::Request(work)));
        } else {
            drop(state);
            scheduler.submit(Some(lane), Job::Request(work));
        }
        None
    }

    pub fn note_request(&self) {
        self.requested.store(true, SeqCst);
    }

    pub fn note_deferred_start(&self) {
        self.behind.fetch_sub(1, SeqCst);
    }
}
