//! Leaving a group: waiting until that harms nobody, and saying goodbye.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_proto::WorkerId;
use farcall_proto::envelope::Control;
use farcall_proto::shutdown::{Note, Shutdown};
use parking_lot::Mutex;

use super::Members;
use crate::Error;
use crate::call::{Callee, Caller};
use crate::local::{Local, deadline};
use crate::net::{Network, Peer, Urgency};
use crate::refs::References;
use crate::scheduler::Scheduler;

/// Nothing announces that a worker has become idle, so while that is awaited it is polled for, at
/// pauses that grow to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a client may take none of its last replies before a worker leaves without it.
const STALLED_CLIENT: Duration = Duration::from_secs(2);
/// How long a stopping worker lets its last bytes go out.
const FAREWELL: Duration = Duration::from_millis(500);

pub(crate) struct Leaving {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    members: Arc<Members>,
    references: Arc<References>,
    caller: Arc<Caller>,
    callee: Arc<Callee>,
    machine: Mutex<Shutdown>,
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

    /// Waits until a fixed-size group has finished, or in a dynamic one until this worker's own work has. That includes
    /// the answers that it is still `supplying`.
    pub fn await_end_of_work(&self, deadline: Option<Instant>, supplying: impl Fn() -> bool) -> Result<(), Error> {
        if self.local.card.size.is_some() { self.await_group(deadline) } else { self.drain(deadline, supplying) }
    }

    /// The count of all work ever begun here, if none is left. Jobs start calls and calls start jobs,
    /// so the counts must be the same on two readings.
    fn work_if_idle(&self) -> Option<u64> {
        let read = || Some(self.caller.made_if_idle()? + self.scheduler.work_if_idle()?);
        read().filter(|work| read() == Some(*work) && self.network.is_flushed())
    }

    fn await_group(&self, deadline: Option<Instant>) -> Result<(), Error> {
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
                self.callee.turn_clients_away(true);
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

    fn drain(&self, deadline: Option<Instant>, supplying: impl Fn() -> bool) -> Result<(), Error> {
        self.callee.drain();
        // A function may have left its answer to a future that nothing will ever complete.
        let answers_due = self::deadline(self.local.timeout());
        let step = || {
            let answered = (self.callee.unanswered() <= usize::from(self.scheduler.is_in_job()) && !supplying())
                || answers_due.is_some_and(|due| Instant::now() > due);
            // A client may be stopped. The owners of what it has yet to take in will ask it.
            let is_settled = self.references.is_settled_with(|receiver| !receiver.is_client());
            let done = answered && self.work_if_idle().is_some() && is_settled;
            if done { Break(()) } else { Continue(LONGEST_PAUSE / 4) }
        };
        self.scheduler
            .repeat(deadline, step)
            .map_err(|stop| stop.into_error(|| Error::Timeout("this worker's calls to end".into())))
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

    /// Lets the last bytes go out, and tells every peer that this worker leaves.
    pub fn say_goodbye(&self, finished: bool) {
        let network = &self.network;
        // What was sent before the first link had opened still deserves to arrive.
        let is_sent = |peer: &Arc<Peer>| peer.outbox.backlog() == 0 || (finished && !peer.has_linked());
        network.linger(FAREWELL, || network.live_members().iter().chain(&network.live_clients()).all(is_sent));
        let told =
            network.say_goodbye(&Control::Goodbye { settled: self.references.is_settled_with(|_| true), finished });
        // Closing a socket with unread input resets it, and may discard the goodbye. So the peer closes first.
        let has_heard = |peer: &Arc<Peer>| peer.is_gone() || (!peer.has_costly_writes() && peer.outbox.backlog() == 0);
        network.linger(FAREWELL, || told.iter().all(has_heard));
    }
}
