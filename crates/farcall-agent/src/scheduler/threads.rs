//! The life of a pool thread: run jobs, spin, stand by, sleep.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::Wakening;
use parking_lot::MutexGuard;

use super::spin::{QUIET, Spin};
use super::{Class, Job, Lane, PATIENCE, Scheduler, State};
use crate::Agent;

/// How often the standby looks. It bounds the delay of whatever nobody else notices, and each look
/// takes about 8 µs from a busy core.
const TICK: Duration = Duration::from_micros(300);
/// A spare thread ends after sleeping this long.
const RETIREMENT: Duration = Duration::from_secs(60);
/// Jobs run in one stay in the runtime. Python's lock can take 5 ms to get back from a busy thread.
const BATCH: usize = 64;
/// A look that moves this many bytes has met a transfer, which is worth spinning for.
const BULK: usize = 32 << 10;
/// As much as Python gives its own threads.
const STACK: usize = 8 << 20;

/// The place of the job that this thread runs.
#[derive(Clone, Copy)]
pub(super) struct Place {
    scheduler: *const Scheduler,
    pub thread: u64,
    pub class: Class,
}

thread_local! {
    pub(super) static PLACE: Cell<Option<Place>> = const { Cell::new(None) };
}

impl Place {
    pub fn is_of(&self, scheduler: &Scheduler) -> bool {
        ptr::eq(self.scheduler, scheduler)
    }
}

pub(super) fn is_in_job(scheduler: &Scheduler) -> bool {
    PLACE.get().is_some_and(|place| place.is_of(scheduler))
}

/// What a thread does next if there is no job for it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Look,
    Spin,
    StandBy,
    Sleep,
    Retire,
}

struct Taken {
    job: Job,
    lane: Option<Lane>,
    class: Class,
    began: Instant,
}

impl State {
    fn take(&mut self, thread: u64) -> Option<Taken> {
        let class = self.runnable().filter(|_| self.may_start())?;
        let (lane, job) = self.queue.take(class)?;
        let began = Instant::now();
        self.slow |= self.newest.is_some();
        self.newest = Some((thread, began));
        self.taken[class as usize] += 1;
        self.running.insert(thread, if let Job::Request(request) = &job { Some(request.activity()) } else { None });
        self.user_progress += u64::from(class == Class::User);
        (self.jobs_begun, self.load) = (self.jobs_begun + 1, self.load + 1);
        Some(Taken { job, lane, class, began })
    }

    fn finish(&mut self, thread: u64, class: Class, began: Instant) {
        self.taken[class as usize] -= 1;
        self.running.remove(&thread);
        // Time spent waiting inside farcall does not count, since others could start meanwhile.
        let since = self.newest.take_if(|(newest, _)| *newest == thread).map_or(began, |(_, resumed)| resumed);
        self.slow = since.elapsed() >= 2 * PATIENCE;
    }
}

impl Agent {
    pub(super) fn add_thread(&self, state: &mut State) {
        if state.spawning || state.stopped {
            return;
        }
        state.threads_made += 1;
        let (agent, thread) = (self.handle(), state.threads_made);
        match thread::Builder::new().name("farcall-pool".into()).stack_size(STACK).spawn(move || agent.work(thread)) {
            Ok(_) => state.spawning = true,
            Err(error) => tracing::warn!("{} cannot start another thread: {error}", self.card.name),
        }
    }

    fn work(&self, thread: u64) {
        let mut state = self.scheduler.state.lock();
        state.spawning = false;
        let mut next = Next::Look;
        while !state.stopped && next != Next::Retire {
            if let Some(taken) = state.take(thread) {
                self.cover(&mut state);
                drop(state);
                let (class, began) = self.run_batch(thread, taken);
                state = self.scheduler.state.lock();
                state.finish(thread, class, began);
                next = if state.may_start() { Next::Spin } else { Next::StandBy };
                continue;
            }
            next = match next {
                Next::Look | Next::Spin if state.spinner => Next::StandBy,
                Next::Look | Next::Spin => self.poll_for_job(&mut state, next == Next::Spin),
                Next::StandBy if state.standby.is_none() => self.stand_by(&mut state),
                _ => self.sleep(&mut state),
            };
        }
        self.cover(&mut state);
        if state.stopped {
            self.scheduler.poller.summon();
        }
        drop(state);
        self.runtime.retire_thread();
    }

    /// Runs `first` and the jobs that follow it at once. The last is left for the caller to finish,
    /// so that it can take up its next role under the same lock.
    fn run_batch(&self, thread: u64, first: Taken) -> (Class, Instant) {
        let mut last = (first.class, first.began);
        let mut next = Some(first);
        self.runtime.enter(&mut || {
            for left in (0..BATCH).rev() {
                let Some(Taken { job, lane, class, began }) = next.take() else { break };
                last = (class, began);
                PLACE.set(Some(Place { scheduler: &self.scheduler, thread, class }));
                self.run(job, lane);
                PLACE.set(None);
                let mut state = self.scheduler.state.lock();
                let still_newest = state.newest.is_some_and(|(newest, _)| newest == thread);
                if left > 0 && still_newest && state.runnable().is_some() {
                    state.finish(thread, class, began);
                    next = state.take(thread);
                    self.cover(&mut state);
                }
            }
        });
        last
    }

    fn run(&self, job: Job, mut lane: Option<Lane>) {
        // A request that is dropped by a panic answers its caller and opens its lane.
        let outcome = match job {
            Job::Request(request) => catch_unwind(AssertUnwindSafe(|| self.begin(request, lane))),
            Job::Task(task) => {
                lane.take_if(|lane| *lane == Lane::Tasks).into_iter().for_each(|lane| self.open_lane(lane));
                let outcome = catch_unwind(AssertUnwindSafe(task));
                lane.into_iter().for_each(|lane| self.open_lane(lane));
                outcome
            }
        };
        if outcome.is_err() {
            tracing::error!("a job on {} panicked", self.card.name);
        }
    }

    /// Polls the links as the spinner: once, or with `spin` until they have been quiet for a while.
    fn poll_for_job(&self, state: &mut MutexGuard<'_, State>, spin: bool) -> Next {
        state.spinner = true;
        self.cover(state);
        let (mut posted, mut timer, began) = (self.scheduler.posted.load(Relaxed), Spin::new(self), Instant::now());
        let next = loop {
            if state.runnable().is_some() || state.stopped {
                break Next::StandBy;
            }
            // A waiter reads everything anyway, and a third spinning thread takes a core from somebody.
            if spin && state.waiters > 0 && began.elapsed() >= QUIET {
                break Next::StandBy;
            }
            let verdict = MutexGuard::unlocked(state, || {
                for _ in 0..64 {
                    let moved = self.poll_links(!spin);
                    if !spin {
                        return Some(if moved >= BULK { Next::Spin } else { Next::StandBy });
                    }
                    if std::mem::replace(&mut posted, self.scheduler.posted.load(Relaxed)) != posted {
                        break;
                    }
                    if !timer.go_on(moved > 0) {
                        return Some(Next::Sleep);
                    }
                }
                None
            });
            if let Some(next) = verdict {
                break next;
            }
        };
        (state.spinner, state.rearm) = (false, true);
        if state.runnable().is_some() { Next::StandBy } else { next }
    }

    /// Looks once a tick for as long as there is load, or until there is a job that may start.
    fn stand_by(&self, state: &mut MutexGuard<'_, State>) -> Next {
        state.standby = Some(thread::current());
        self.cover(state);
        let next = loop {
            let load = state.load;
            MutexGuard::unlocked(state, || thread::park_timeout(TICK));
            let startable =
                |state: &State| state.stopped || (!state.spinner && state.runnable().is_some() && state.may_start());
            let look = !state.is_polled() && !startable(state);
            let moved = if look { MutexGuard::unlocked(state, || self.poll_links(true)) } else { 0 };
            if startable(state) {
                break Next::StandBy;
            } else if moved >= BULK && state.may_start() {
                break Next::Spin;
            } else if state.load == load && moved == 0 && state.runnable().is_none() {
                break Next::Sleep;
            }
        };
        (state.standby, state.rearm) = (None, true);
        next
    }

    fn sleep(&self, state: &mut MutexGuard<'_, State>) -> Next {
        state.sleepers += 1;
        self.cover(state);
        let wakening = MutexGuard::unlocked(state, || self.scheduler.poller.sleep(RETIREMENT));
        state.sleepers -= 1;
        match wakening {
            Wakening::Rang => {
                (state.bell_armed, state.rearm) = (false, true);
                self.note_wakening();
            }
            Wakening::Summoned => state.summoned = false,
            Wakening::Nothing => return if state.sleepers > 1 { Next::Retire } else { Next::Sleep },
        }
        Next::Look
    }
}
