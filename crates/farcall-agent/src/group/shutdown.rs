//! Leaving a group.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use farcall_proto::envelope::Control;

use crate::agent::deadline;
use crate::call::Ending;
use crate::net::Urgency;
use crate::{Agent, Error};

/// Nothing announces that a worker has become idle, so while that is awaited it is polled for, at
/// pauses that grow to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a stopping worker lets its last bytes go out.
const FAREWELL: Duration = Duration::from_millis(500);

impl Agent {
    /// Stops the agent, whatever the outcome. With `graceful` it first waits, for at most `timeout`: in
    /// a fixed-size group until every live member has called this and no work is left anywhere; in a
    /// dynamic one until this worker's own work is done.
    pub fn shutdown(&self, graceful: bool, timeout: Option<Duration>) -> Result<(), Error> {
        if self.is_stopped() {
            return Ok(());
        }
        let outcome = match self.card.size {
            _ if !graceful => Ok(()),
            Some(_) => self.await_group(deadline(timeout)),
            None => self.drain(deadline(timeout)),
        };
        let finished = self.group.shutdown.lock().is_finished();
        self.stop(finished);
        outcome
    }

    pub(crate) fn is_leaving(&self) -> bool {
        self.group.leaving.load(Relaxed)
    }

    /// A draining worker takes new calls only while its own are out, since those may call back.
    pub(crate) fn turns_calls_away(&self) -> bool {
        self.is_leaving() || (self.group.draining.load(Relaxed) && self.calls.made_if_idle().is_some())
    }

    /// The count of all work ever begun here, if none is left. Jobs start calls and calls start jobs,
    /// so the counts must be the same on two readings.
    fn work_if_idle(&self) -> Option<u64> {
        let read = || Some(self.calls.made_if_idle()? + self.scheduler.work_if_idle()?);
        read().filter(|work| read() == Some(*work) && self.is_flushed())
    }

    fn is_flushed(&self) -> bool {
        self.live_peers().iter().all(|peer| !peer.linked.load(Relaxed) || peer.outbox.backlog() == 0)
    }

    fn await_group(&self, deadline: Option<Instant>) -> Result<(), Error> {
        let (me, mut pause) = (self.id(), Duration::from_micros(200));
        let step = || {
            let live = self.group.roster.read().live().clone();
            if live.first() == Some(&me) {
                live.iter().for_each(|id| self.watch(*id));
            }
            // A count that was read before its probe arrived could be stale.
            let probed = self.group.shutdown.lock().awaits_idle();
            let work = if probed { self.work_if_idle() } else { None };
            let mut shutdown = self.group.shutdown.lock();
            let (notes, finished, polling) =
                (shutdown.step(me, &live, work), shutdown.is_finished(), shutdown.awaits_idle());
            drop(shutdown);
            if finished {
                return Break(());
            }
            notes.into_iter().for_each(|(to, note)| self.tell_worker(to, Control::Shutdown(note), Urgency::Now));
            pause = if polling { (pause * 2).min(LONGEST_PAUSE) } else { Duration::from_micros(200) };
            Continue(if polling { pause } else { Duration::MAX })
        };
        self.repeat(deadline, step).map_err(|stop| stop.into_error(|| Error::Timeout(self.what_shutdown_awaits())))
    }

    fn what_shutdown_awaits(&self) -> String {
        let live = self.group.roster.read().live().clone();
        let stragglers = self.group.shutdown.lock().stragglers(&live);
        let names: Vec<String> = stragglers.iter().take(16).map(|id| self.peer(*id).name()).collect();
        match live.first() == Some(&self.id()) && !names.is_empty() {
            true => format!("{} to call shutdown", names.join(", ")),
            false => "the other workers to call shutdown and their work to end".to_owned(),
        }
    }

    fn drain(&self, deadline: Option<Instant>) -> Result<(), Error> {
        self.group.draining.store(true, Relaxed);
        // A function may have left its answer to a future that nothing will ever complete.
        let answers_due = self::deadline(self.timeout());
        let step = || {
            let answered = self.calls.unanswered.load(SeqCst) <= usize::from(self.is_in_job())
                || answers_due.is_some_and(|due| Instant::now() > due);
            let done = answered && self.work_if_idle().is_some() && self.refs_are_settled();
            if done { Break(()) } else { Continue(LONGEST_PAUSE / 4) }
        };
        self.repeat(deadline, step)
            .map_err(|stop| stop.into_error(|| Error::Timeout("this worker's calls to end".into())))
    }

    /// Polls the links until `done`, for at most `limit`.
    fn linger(&self, limit: Duration, done: impl Fn() -> bool) {
        let step = || {
            self.poll_links(true);
            if done() { Break(()) } else { Continue(Duration::from_micros(200)) }
        };
        let _ = self.repeat(deadline(Some(limit)), step);
    }

    /// Waits at most `limit` for every queued byte to be written.
    pub(super) fn flush_all(&self, limit: Duration) {
        self.linger(limit, || self.is_flushed());
    }

    /// Says goodbye, and ends everything. Functions that are running go on, but their results go nowhere.
    pub(crate) fn stop(&self, finished: bool) {
        if self.group.leaving.swap(true, SeqCst) {
            return;
        }
        self.group.roster.write().close();
        self.note_leaving(finished);
        let directory = self.group.directory.lock().take();
        // What was sent before the first link had opened still deserves to arrive.
        self.linger(FAREWELL, || {
            self.live_peers().iter().all(|peer| peer.outbox.backlog() == 0 || (finished && !peer.linked.load(Relaxed)))
        });
        let linked: Vec<_> = self.live_peers().into_iter().filter(|peer| peer.linked.load(Relaxed)).collect();
        let goodbye = Control::Goodbye { settled: self.refs_are_settled(), finished };
        linked.iter().for_each(|peer| self.tell(peer, goodbye.clone(), Urgency::Now));
        // Closing a socket with unread input resets it, and may discard the goodbye. So the peer closes first.
        self.linger(FAREWELL, || {
            linked
                .iter()
                .all(|peer| peer.is_gone() || (!peer.costly_writes.load(Relaxed) && peer.outbox.backlog() == 0))
        });

        self.stopped.store(true, SeqCst);
        self.housekeeper.join();
        self.handshakes.close_all();
        self.stop_threads();
        self.fail_calls(None, &Error::Stopped);
        self.live_peers()
            .iter()
            .for_each(|peer| self.lose(peer, Ending::failure(format!("{} has shut down", self.card.name))));
        self.with_refs(farcall_proto::refs::Refs::clear);
        self.refs_changed();
        self.lose_autograd(|_| true);
        let (mail, observers) =
            (std::mem::take(&mut *self.group.mail.lock()), std::mem::take(&mut *self.group.observers.lock()));
        self.discard(Arc::new((mail, observers, directory)));
        self.pool.close();
        self.changed.notify();
    }
}
