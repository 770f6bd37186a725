//! Leaving a group: waiting until that harms nobody, and saying goodbye.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use farcall_proto::WorkerId;
use farcall_proto::envelope::Control;
use farcall_proto::shutdown::{Note, Shutdown};
use parking_lot::Mutex;

use super::Members;
use crate::Error;
use crate::call::{Callee, Caller, Stage};
use crate::local::{Local, deadline};
use crate::net::{Network, Peer, Urgency};
use crate::refs::References;
use crate::scheduler::{Scheduler, Stop};

/// Nothing announces that a worker has become idle, so while that is awaited it is polled for, at
/// pauses that grow to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a client may take none of its last replies before a worker leaves without it.
const STALLED_CLIENT: Duration = Duration::from_secs(2);
/// How long a stopping worker lets its last bytes go out.
const FAREWELL: Duration = Duration::from_millis(500);
/// How long a function that has shut its worker down may take to answer.
const LAST_ANSWER: Duration = Duration::from_secs(30);

pub(crate) struct Leaving {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    members: Arc<Members>,
    references: Arc<References>,
    caller: Arc<Caller>,
    callee: Arc<Callee>,
    machine: Mutex<Shutdown>,
    has_concluded: AtomicBool,
}

impl Leaving {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        members: &Arc<Members>,
        references: &Arc<References>,
        caller: &Arc<Caller>,
        callee: &Arc<Callee>,
    ) -> Self {
        Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            members: members.clone(),
            references: references.clone(),
            caller: caller.clone(),
            callee: callee.clone(),
            machine: Mutex::default(),
            has_concluded: AtomicBool::new(false),
        }
    }

    pub fn receive(&self, from: WorkerId, note: Note) {
        self.machine.lock().receive(from, note);
        self.local.news.notify();
    }

    /// Notes that a peer has left because the group had finished.
    pub fn note_group_finished(&self) {
        self.machine.lock().finish();
    }

    pub fn has_group_finished(&self) -> bool {
        self.machine.lock().is_finished()
    }

    /// Whether this worker waits for the rest of its fixed-size group.
    pub fn awaits_group(&self) -> bool {
        self.machine.lock().is_entered()
    }

    /// The count of all work ever begun here, if none is left. Jobs start calls and calls start jobs,
    /// so the counts must be the same on two readings.
    fn work_if_idle(&self) -> Option<u64> {
        let read = || Some(self.caller.made_if_idle()? + self.scheduler.work_if_idle()?);
        read().filter(|work| read() == Some(*work) && self.network.is_flushed())
    }

    /// Waits until a fixed-size group has finished.
    pub fn await_group(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let (me, mut pause) = (self.local.id(), Duration::from_micros(200));
        let step = || {
            let live = self.members.live();
            if live.first() == Some(&me) {
                for id in &live {
                    self.network.watch(*id);
                }
            }
            // A count that was read before its probe arrived could be stale.
            let probed = self.machine.lock().awaits_idle();
            if probed && self.scheduler.works_only_for_clients() {
                self.callee.door.turn_clients_away(true);
            }
            let work = if probed { self.work_if_idle() } else { None };
            let mut shutdown = self.machine.lock();
            let (notes, finished, polling) =
                (shutdown.step(me, &live, work), shutdown.is_finished(), shutdown.awaits_idle());
            drop(shutdown);
            if finished {
                return Break(());
            }
            for (to, note) in notes {
                self.network.tell_worker(to, Control::Shutdown(note), Urgency::Now);
            }
            pause = if polling { (pause * 2).min(LONGEST_PAUSE) } else { Duration::from_micros(200) };
            Continue(if polling { pause } else { Duration::MAX })
        };
        self.scheduler
            .repeat(deadline, step)
            .map_err(|stop| stop.into_error(|| Error::Timeout(self.what_shutdown_awaits())))
    }

    fn what_shutdown_awaits(&self) -> String {
        let live = self.members.live();
        let stragglers = self.machine.lock().stragglers(&live);
        let names: Vec<String> = stragglers.iter().take(16).map(|id| self.network.peer(*id).name()).collect();
        match live.first() == Some(&self.local.id()) && !names.is_empty() {
            true => format!("{} to call shutdown", names.join(", ")),
            false => "the other workers to call shutdown and their work to end".to_owned(),
        }
    }

    /// Waits until this worker's own work is done. That includes the answers that it is still `supplying`, and those
    /// that functions owe, but these only until `answers_due`.
    pub fn drain(
        &self,
        deadline: Option<Instant>,
        answers_due: Option<Instant>,
        supplying: impl Fn() -> bool,
    ) -> Result<(), Error> {
        let is_done = || {
            let answered = (self.callee.unanswered_but_excused() == 0 && !supplying())
                || answers_due.is_some_and(|due| Instant::now() > due);
            // A client may be stopped. The owners of what it has yet to take in will ask it.
            let is_settled = self.references.is_settled_with(|receiver| !receiver.is_client());
            answered && self.work_if_idle().is_some() && is_settled
        };
        self.poll(deadline, is_done)
            .map_err(|stop| stop.into_error(|| Error::Timeout("this worker's calls to end".into())))
    }

    /// Waits for the streams that this worker writes to end by themselves, and at `due` closes those that are left.
    pub fn await_streams(&self, due: Option<Instant>) -> Result<(), Error> {
        self.poll_until(due, || self.callee.writers.count() == 0)?;
        self.callee.writers.close_all();
        Ok(())
    }

    /// Waits for the functions that have shut this worker down to answer.
    pub fn await_last_answers(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let latest = Instant::now() + LAST_ANSWER;
        self.poll_until(Some(deadline.map_or(latest, |due| due.min(latest))), || !self.callee.excused.is_any_awaited())
    }

    /// The last step of a graceful end. No call starts after it.
    pub fn conclude(&self, deadline: Option<Instant>) -> Result<(), Error> {
        self.callee.close_door(Stage::Locked);
        self.await_last_answers(deadline)?;
        self.has_concluded.store(true, SeqCst);
        Ok(())
    }

    pub fn has_concluded(&self) -> bool {
        self.has_concluded.load(SeqCst)
    }

    /// Waits until `is_done`.
    fn poll(&self, deadline: Option<Instant>, is_done: impl Fn() -> bool) -> Result<(), Stop> {
        let mut pause = Duration::from_micros(200);
        let step = || {
            pause = (pause * 2).min(LONGEST_PAUSE / 4);
            if is_done() { Break(()) } else { Continue(pause) }
        };
        self.scheduler.repeat(deadline, step)
    }

    /// The same, for a wait whose end at `due` is no failure.
    fn poll_until(&self, due: Option<Instant>, is_done: impl Fn() -> bool) -> Result<(), Error> {
        match self.poll(due, is_done) {
            Ok(()) | Err(Stop::Deadline) => Ok(()),
            Err(Stop::Interrupted) => Err(Error::Interrupted),
            Err(Stop::Stopped) => Err(Error::Stopped),
        }
    }

    /// Closes the streams that this worker writes, and waits for their generators to wind up. One that makes no
    /// item within the worker's timeout is left behind.
    pub fn close_streams(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let (writers, due) = (&self.callee.writers, self::deadline(self.local.timeout()));
        writers.shut();
        let step = || match due.map(|due| due.checked_duration_since(Instant::now())) {
            _ if writers.count() == 0 => Break(()),
            Some(None) => Break(()),
            left => Continue(left.flatten().unwrap_or(Duration::MAX)),
        };
        let timed_out = || Error::Timeout("a stream's generator to reach its next yield".into());
        self.scheduler.repeat(deadline, step).map_err(|stop| stop.into_error(timed_out))
    }

    /// Waits for the replies to clients to go out, for as long as those take them.
    pub fn flush_to_clients(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let (mut least, mut progress) = (u64::MAX, Instant::now());
        let step = || {
            let unsent = self.network.live_clients().iter().map(|client| client.outbox.backlog()).sum();
            if unsent < least {
                (least, progress) = (unsent, Instant::now());
            }
            if unsent == 0 || progress.elapsed() >= STALLED_CLIENT { Break(()) } else { Continue(LONGEST_PAUSE / 4) }
        };
        let timed_out = || Error::Timeout("its replies to reach its clients".into());
        self.scheduler.repeat(deadline, step).map_err(|stop| stop.into_error(timed_out))
    }

    /// Lets the last bytes go out, and tells every peer that this worker leaves. The door must be locked.
    pub fn say_goodbye(&self, finished: bool) {
        let network = &self.network;
        // Calls that are being refused count for a moment. Once none counts, each that has started has its reply queued.
        let has_answered = Cell::new(false);
        // The peers whose queue has not been seen empty since. More refusals may follow, so once is enough.
        let behind = RefCell::new([network.live_members(), network.live_clients()].concat());
        // What was sent before the first link had opened still deserves to arrive.
        let is_sent = |peer: &Arc<Peer>| peer.outbox.backlog() == 0 || (finished && !peer.has_linked());
        network.linger(FAREWELL, || {
            has_answered.set(has_answered.get() || self.callee.unanswered() == 0);
            if has_answered.get() {
                behind.borrow_mut().retain(|peer| !is_sent(peer));
                return behind.borrow().is_empty();
            }
            !self.has_concluded() && behind.borrow().iter().all(is_sent)
        });
        let (settled, behind) = (self.references.is_settled_with(|_| true), behind.take());
        let is_behind = |peer: &Peer| behind.iter().any(|other| other.id == peer.id);
        let told = network.say_goodbye(|peer| Control::Goodbye {
            settled,
            finished,
            answered: has_answered.get() && !is_behind(peer),
        });
        // Closing a socket with unread input resets it, and may discard the goodbye. So the peer closes first.
        let has_heard = |peer: &Arc<Peer>| peer.is_gone() || (!peer.has_costly_writes() && peer.outbox.backlog() == 0);
        network.linger(FAREWELL, || told.iter().all(has_heard));
    }
}
