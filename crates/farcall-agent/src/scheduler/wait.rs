//! How a thread waits inside farcall: it polls the links itself, then sleeps on them, then parks.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farcall_link::Poller;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Scheduler;
use super::spin::Spin;
use super::threads::{PLACE, Place};
use crate::Error;

/// Waiters that may poll at once. The others park, and these wake them.
const MOST_POLLING: usize = 2;
/// How long a waiter sleeps on the links itself. After this, a second wake-up adds little to its
/// wait, while each request that it reads would have to be handed to the pool.
const ON_LINKS: Duration = Duration::from_millis(5);
/// How often a sleeping thread asks its runtime about Ctrl-C.
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);

/// A sleeping thread, with the poller if it sleeps on that.
type Sleeper = (Thread, Option<Arc<Poller>>);

/// Tells waiting threads that their condition may have changed.
#[derive(Default)]
pub struct Notify {
    epoch: AtomicU32,
    sleepers: Mutex<SmallVec<[Sleeper; 1]>>,
}

impl Notify {
    /// Wakes every thread that waits on this. Call it after changing what they wait for.
    pub fn notify(&self) {
        let mut sleepers = self.sleepers.lock();
        // Pairs with the acquire loads in `Waiter::until`.
        self.epoch.fetch_add(1, Release);
        for (thread, poller) in sleepers.drain(..) {
            poller.map_or_else(|| thread.unpark(), |poller| poller.interrupt());
        }
    }

    fn sleep(&self, seen: u32, poller: Option<&Arc<Poller>>, limit: Duration) {
        let me = thread::current();
        let (id, mut sleepers) = (me.id(), self.sleepers.lock());
        if self.epoch.load(Relaxed) == seen {
            sleepers.push((me, poller.cloned()));
            drop(sleepers);
            poller.map_or_else(|| thread::park_timeout(limit), |poller| poller.await_stream(limit));
            self.sleepers.lock().retain(|(thread, _)| thread.id() != id);
        }
    }
}

/// Why a wait ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Deadline,
    Interrupted,
    Stopped,
}

impl Stop {
    pub fn into_error(self, timeout: impl FnOnce() -> Error) -> Error {
        match self {
            Self::Deadline => timeout(),
            Self::Interrupted => Error::Interrupted,
            Self::Stopped => Error::Stopped,
        }
    }
}

/// A thread that is about to wait. While this lives, it attends to the links.
pub(crate) struct Waiter<'a> {
    scheduler: &'a Scheduler,
    polling: bool,
    given_up: Option<Place>,
}

impl Scheduler {
    /// Starts attending to the links. Made before a request is sent, it spares the reply a doorbell.
    /// With `give_up_place`, another job may run in this thread's stead.
    pub fn waiter(&self, give_up_place: bool) -> Waiter<'_> {
        let given_up = PLACE.get().filter(|place| give_up_place && place.is_of(self));
        if given_up.is_some() {
            PLACE.set(None);
        }
        let polling = self.update(|state| {
            if let Some(place) = given_up {
                state.park(place.thread, place.class);
            }
            let polling = state.waiters < MOST_POLLING;
            (state.waiters, state.load) = (state.waiters + usize::from(polling), state.load + 1);
            polling
        });
        Waiter { scheduler: self, polling, given_up }
    }

    /// Waits until `ready` gives a value. It is asked at first, and after each `notify`.
    /// `what` names the thing awaited, for the error when `deadline` passes.
    pub fn wait<T>(
        &self,
        notify: &Notify,
        deadline: Option<Instant>,
        what: &str,
        ready: impl FnMut() -> Option<T>,
    ) -> Result<T, Error> {
        self.wait_as(true, notify, deadline, what, ready)
    }

    /// As [`wait`](Self::wait), for the rest of a message, which needs no job here to run. The main thread
    /// keeps its place, since the user has nested no call that would explain a second thread.
    pub fn wait_for_arrival<T>(
        &self,
        notify: &Notify,
        deadline: Option<Instant>,
        what: &str,
        ready: impl FnMut() -> Option<T>,
    ) -> Result<T, Error> {
        self.wait_as(self.local.config.threads > 1, notify, deadline, what, ready)
    }

    fn wait_as<T>(
        &self,
        give_up_place: bool,
        notify: &Notify,
        deadline: Option<Instant>,
        what: &str,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T, Error> {
        if let Some(value) = ready() {
            return Ok(value);
        }
        self.local.check_running()?;
        let outcome = self.waiter(give_up_place).until(notify, deadline, ready);
        outcome.map_err(|stop| stop.into_error(|| Error::Timeout(what.to_owned())))
    }

    /// Repeats `step` after each piece of the worker's news, or after the pause that it asks for, without
    /// spinning: for loops that also look at something that notifies nobody.
    pub fn repeat<T>(
        &self,
        deadline: Option<Instant>,
        mut step: impl FnMut() -> ControlFlow<T, Duration>,
    ) -> Result<T, Stop> {
        let (waiter, news) = (self.waiter(false).parked(), &self.local.news);
        loop {
            let seen = news.epoch.load(Acquire);
            let pause = match step() {
                ControlFlow::Break(value) => return Ok(value),
                ControlFlow::Continue(pause) => pause,
            };
            news.sleep(seen, None, waiter.allowance(deadline, true)?.min(pause));
        }
    }
}

impl Waiter<'_> {
    /// Leaves the links to others.
    pub fn parked(mut self) -> Self {
        self.stop_polling();
        self
    }

    fn stop_polling(&mut self) {
        if std::mem::take(&mut self.polling) {
            self.scheduler.update(|state| (state.waiters, state.rearm) = (state.waiters - 1, true));
        }
    }

    /// How long the thread may sleep before it must think again.
    fn allowance(&self, deadline: Option<Instant>, ask_runtime: bool) -> Result<Duration, Stop> {
        let local = &self.scheduler.local;
        if local.is_stopped() {
            return Err(Stop::Stopped);
        }
        let interruptible = local.runtime.is_interruptible();
        if interruptible && ask_runtime && local.runtime.interrupted() {
            return Err(Stop::Interrupted);
        }
        let most = if interruptible { INTERRUPT_CHECK } else { 10 * INTERRUPT_CHECK };
        deadline.map_or(Ok(most), |end| Ok(end.checked_duration_since(Instant::now()).ok_or(Stop::Deadline)?.min(most)))
    }

    pub fn until<T>(
        &mut self,
        notify: &Notify,
        deadline: Option<Instant>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T, Stop> {
        let links = self.scheduler.links().ok_or(Stop::Stopped)?;
        let (began, mut woke) = (Instant::now(), false);
        let (mut asked_runtime, mut last_bulk) = (began, began);
        loop {
            let seen = notify.epoch.load(Acquire);
            if let Some(value) = ready() {
                return Ok(value);
            }
            let (mut spin, mut polls, mut moved) = (Spin::new(self.scheduler, &*links), 0, 0);
            let quiet = !self.polling
                || loop {
                    let step = links.poll(std::mem::take(&mut woke));
                    (polls, moved) = (polls + 1, moved + step);
                    if notify.epoch.load(Acquire) != seen || (polls >= 64 && moved > 0) {
                        break false;
                    } else if !spin.go_on(step > 0) {
                        break true;
                    }
                };
            if notify.epoch.load(Acquire) != seen
                && let Some(value) = ready()
            {
                return Ok(value);
            }
            let now = Instant::now();
            let ask_runtime = now - asked_runtime >= INTERRUPT_CHECK / 2;
            let allowance = self.allowance(deadline, ask_runtime)?;
            asked_runtime = if ask_runtime { now } else { asked_runtime };
            last_bulk = if moved >= 64 << 10 { now } else { last_bulk };
            // Other threads' traffic must not keep a long waiter polling, but a transfer may.
            match ON_LINKS.checked_sub(now - last_bulk) {
                Some(_) if !quiet => {}
                Some(left) if self.polling && self.sleep_on_links(notify, seen, left.min(allowance)) => woke = true,
                _ => {
                    self.stop_polling();
                    notify.sleep(seen, None, allowance);
                }
            }
        }
    }

    /// Sleeps on the links, unless another waiter attends to them. Returns whether this one did.
    fn sleep_on_links(&self, notify: &Notify, seen: u32, limit: Duration) -> bool {
        let scheduler = self.scheduler;
        let alone = scheduler.update(|state| {
            let alone = !state.waiter_asleep && state.waiters == 1;
            if alone {
                (state.waiter_asleep, state.waiters, state.rearm) = (true, 0, true);
            }
            alone
        });
        if alone {
            notify.sleep(seen, Some(&scheduler.poller), limit);
            scheduler.note_wakening();
            scheduler.update(|state| (state.waiter_asleep, state.waiters) = (false, state.waiters + 1));
        }
        alone
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.scheduler.update(|state| {
            (state.waiters, state.rearm) = (state.waiters - usize::from(self.polling), true);
            if let Some(place) = self.given_up {
                state.resume(place.thread, place.class);
                PLACE.set(self.given_up);
            }
        });
    }
}
