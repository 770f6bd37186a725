//! Which thread reads the links, and which runs each job.
//!
//! 1. A plain call changes threads nowhere: the thread that reads a request runs it, and a blocked
//!    caller reads its own reply. A caller never runs a job, since it may hold its user's locks.
//! 2. Somebody always attends to the links. Either a thread polls them (the *spinner*, or a
//!    *waiter*), or the *standby* looks once a tick, or they are armed to wake a sleeper.
//! 3. Under load the standby is there, and costs a call nothing. When calls are rare the links are
//!    armed, and the worker uses no CPU.
//! 4. Quick jobs run one after another on one thread, since threads that share Python's lock only slow
//!    each other. Another thread starts a job once the newest has run for [`PATIENCE`] or waits.
//!
//! [`Agent::cover`] restores 2 and 4 after every change of state.

mod queue;
mod spin;
mod threads;
mod wait;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;
use std::time::{Duration, Instant};

use farcall_link::Poller;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::status::Activity;
use crate::{Agent, Value};
use queue::{Class, Queue};
pub(crate) use queue::{Job, Lane};
pub use wait::Notify;

/// How long the newest job keeps others from starting. Several times what a short function takes.
const PATIENCE: Duration = Duration::from_micros(150);
/// Places for callbacks and farcall's own jobs, so that users' functions cannot starve them.
const SERVICE_PLACES: usize = 64;
/// Jobs that may wait inside farcall at once, each on a thread of its own.
pub(crate) const MOST_PARKED: usize = 1024;

pub(crate) struct Scheduler {
    state: Mutex<State>,
    pub poller: Arc<Poller>,
    /// Changes when the spinner should look at the state.
    posted: AtomicU64,
    habit: spin::Habit,
    garbage: Mutex<Vec<Value>>,
}

#[derive(Default)]
struct State {
    queue: Queue,
    serving: bool,
    stopped: bool,
    /// By class: the places, and how many are taken.
    places: [usize; 2],
    taken: [usize; 2],
    parked: usize,
    /// What each busy thread runs, if it is a request.
    running: FxHashMap<u64, Option<Activity<Instant>>>,
    /// The thread and start of the newest job, while that runs and does not wait.
    newest: Option<(u64, Instant)>,
    /// The last job took long, so the next need not wait to see.
    slow: bool,
    jobs_begun: u64,
    /// Changes whenever a user's function starts or resumes.
    user_progress: u64,
    /// Changes whenever the standby has a reason to stay.
    load: u64,

    spinner: bool,
    waiters: usize,
    dozer: bool,
    standby: Option<Thread>,
    sleepers: usize,
    spawning: bool,
    summoned: bool,
    threads_made: u64,

    links_armed: bool,
    /// Something happened that the links' arming does not reflect.
    rearm: bool,
    bell_armed: bool,
}

impl State {
    fn has_place(&self, class: Class) -> bool {
        let index = class as usize;
        self.serving && self.taken[index] < self.places[index] && (class == Class::Service || self.parked < MOST_PARKED)
    }

    fn runnable(&self) -> Option<Class> {
        [Class::Service, Class::User].into_iter().find(|&class| self.queue.has(class) && self.has_place(class))
    }

    fn may_start(&self) -> bool {
        self.slow || self.newest.is_none_or(|(_, began)| began.elapsed() >= PATIENCE)
    }

    fn is_polled(&self) -> bool {
        self.spinner || self.waiters > 0
    }
}

/// What the housekeeper needs to tell that users' functions are stuck.
pub(crate) struct Congestion {
    pub progress: u64,
    pub parked_at_cap: bool,
}

impl Scheduler {
    pub fn new(threads: usize) -> io::Result<Self> {
        Ok(Self {
            state: Mutex::new(State { places: [threads, SERVICE_PLACES], ..State::default() }),
            poller: Arc::new(Poller::new()?),
            posted: AtomicU64::new(0),
            habit: spin::Habit::default(),
            garbage: Mutex::default(),
        })
    }

    /// The count of jobs ever begun, if none but the calling thread's is running or queued.
    pub fn work_if_idle(&self) -> Option<u64> {
        let state = self.state.lock();
        (state.queue.is_empty() && state.running.len() <= usize::from(threads::is_in_job(self)))
            .then_some(state.jobs_begun)
    }

    /// Set if users' functions are queued and none can start.
    pub fn congestion(&self) -> Option<Congestion> {
        let state = self.state.lock();
        let stuck = state.serving && state.queue.has(Class::User) && !state.has_place(Class::User);
        stuck.then_some(Congestion { progress: state.user_progress, parked_at_cap: state.parked >= MOST_PARKED })
    }

    /// The requests that are running, and those that are queued.
    pub fn requests(&self, most: usize) -> [Vec<Activity<Instant>>; 2] {
        let state = self.state.lock();
        let running = state.running.values().flatten().take(most).cloned().collect();
        [running, state.queue.requests().take(most).map(|request| request.activity()).collect()]
    }
}

impl Agent {
    /// Lets requests and callbacks run. Until then they queue, so that the runtime can finish starting.
    pub fn serve(&self) {
        self.update(|state| state.serving = true);
    }

    /// Runs `task` on one of the agent's threads, within [`Runtime::enter`](crate::Runtime::enter). It may
    /// block. Once the agent has stopped, it runs at once on this thread.
    pub fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        self.submit(Some(Lane::Tasks), Job::Task(Box::new(task)));
    }

    pub(crate) fn submit(&self, lane: Option<Lane>, job: Job) {
        self.settle_after_stop(self.try_submit(lane, job));
    }

    /// Gives the job back if the agent has stopped.
    pub(crate) fn try_submit(&self, lane: Option<Lane>, job: Job) -> Option<Job> {
        if self.is_inherited() {
            return Some(job);
        }
        self.update(|state| {
            if state.stopped {
                return Some(job);
            }
            state.queue.push(lane, job);
            None
        })
    }

    /// Drops a value of the runtime's where that is safe: on a pool thread, holding no lock.
    pub(crate) fn discard(&self, value: Value) {
        let mut garbage = self.scheduler.garbage.lock();
        garbage.push(value);
        let first = garbage.len() == 1;
        drop(garbage);
        if first {
            let agent = self.handle();
            self.spawn(move || {
                let values = std::mem::take(&mut *agent.scheduler.garbage.lock());
                drop(values);
            });
        }
    }

    /// Lets the next job of a lane start.
    pub(crate) fn open_lane(&self, lane: Lane) {
        self.update(|state| state.queue.open(lane));
    }

    /// Removes the queued requests that `unwanted` picks.
    pub(crate) fn withdraw(&self, unwanted: impl Fn(&crate::Request) -> bool) -> Vec<Job> {
        self.update(|state| state.queue.withdraw(unwanted))
    }

    /// Makes sure that some thread looks at the links within a tick, since one has output or input waiting.
    pub(crate) fn ensure_attention(&self) {
        self.update(|state| {
            (state.load, state.rearm) = (state.load + 1, true);
            if !state.is_polled() && state.standby.is_none() {
                self.summon(state);
            }
        });
    }

    /// Whether the calling thread runs one of this agent's jobs.
    pub(crate) fn is_in_job(&self) -> bool {
        threads::is_in_job(&self.scheduler)
    }

    /// Whether another job waits for the thread that runs this one.
    pub(crate) fn has_next_job(&self) -> bool {
        let state = self.scheduler.state.lock();
        !state.slow && (state.queue.has(Class::User) || state.queue.has(Class::Service))
    }

    /// Ends the threads as they become free. Queued tasks run here, and queued requests are dropped.
    pub(crate) fn stop_threads(&self) {
        let jobs = self.update(|state| {
            state.stopped = true;
            state.standby.iter().for_each(Thread::unpark);
            state.queue.take_all()
        });
        self.scheduler.posted.fetch_add(1, Relaxed);
        self.scheduler.poller.summon();
        self.settle_after_stop(jobs);
    }

    fn settle_after_stop(&self, jobs: impl IntoIterator<Item = Job>) {
        for job in jobs {
            if let Job::Task(task) = job {
                let mut task = Some(task);
                self.runtime.enter(&mut || task.take().into_iter().for_each(|task| task()));
            }
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.scheduler.state.lock();
        let result = change(state);
        self.cover(state);
        result
    }

    fn summon(&self, state: &mut State) {
        if state.sleepers == 0 {
            self.add_thread(state);
        } else if !std::mem::replace(&mut state.summoned, true) {
            self.scheduler.poller.summon();
        }
    }

    /// Sees to it that a runnable job gets a thread, and that the links are attended.
    fn cover(&self, state: &mut State) {
        if state.stopped {
            return;
        }
        if state.runnable().is_some() {
            match &state.standby {
                _ if state.spinner => drop(self.scheduler.posted.fetch_add(1, Relaxed)),
                Some(standby) if state.may_start() => standby.unpark(),
                Some(_) => {}
                None => self.summon(state),
            }
        }
        let coming = state.spawning || (state.summoned && state.sleepers > 0);
        let unwatched = state.standby.is_none() && !coming;
        let arm_links = !state.is_polled() && (unwatched || state.dozer);
        let arm_bell = arm_links && !state.dozer;
        // Links in memory ring only when armed, so with no others the bell can stay as it is.
        if arm_bell != state.bell_armed && (arm_bell || state.dozer || self.links.has_sockets()) {
            self.scheduler.poller.arm(arm_bell);
            state.bell_armed = arm_bell;
        }
        if arm_links && (!state.links_armed || state.rearm) {
            state.rearm = false;
            if self.links.arm(&self.scheduler.poller) {
                if state.dozer { self.scheduler.poller.nudge() } else { self.summon(state) }
            }
        } else if !arm_links && state.links_armed {
            self.links.disarm();
        }
        state.links_armed = arm_links;
        if arm_bell && state.sleepers == 0 {
            self.add_thread(state);
        }
    }
}
