//! The end of an agent: finishing its work, and stopping its parts.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Agent;
use crate::call::Stage;
use crate::local::deadline;
use crate::{Error, Served};

/// How a worker goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// At once. Functions that are running go on, but their results go nowhere.
    Stop,
    /// In a fixed-size group, once every live member does the same and no work is left anywhere. In a dynamic one,
    /// once this worker's own work is done.
    Shutdown,
    /// It refuses the calls that have not started, and goes once its own work is done.
    Leave,
}

/// A worker's way out.
///
/// If a function has asked for it, the worker must outlive that function's answer. The exit is then *deferred*: the
/// function calls [`prepare`](Self::prepare), and has another thread call [`finish`](Self::finish).
#[must_use]
pub struct Exit {
    agent: Arc<Agent>,
    manner: Manner,
    began: Instant,
    deadline: Option<Instant>,
    /// Set if it is deferred.
    origin: Option<Served>,
    has_failed: AtomicBool,
}

impl Exit {
    /// Whether a function that has yet to answer has asked for it.
    pub fn is_deferred(&self) -> bool {
        self.origin.is_some()
    }

    /// Does as much as can be done before that answer: it waits for the other work, unless that could be waiting for
    /// this function.
    pub fn prepare(&self) -> Result<(), Error> {
        let agent = &self.agent;
        agent.scheduler.excuse_own_job();
        agent.close_door(self.manner);
        if self.manner == Manner::Stop {
            agent.caller.fail_all(None, &Error::Stopped);
            return Ok(());
        }
        // A group cannot finish while the caller waits for its answer.
        let can_wait = |call: &Served| call.can_wait() && !agent.caller.is_calling(call.origin().0);
        if agent.awaits_group(self.manner) || !self.origin.as_ref().is_some_and(can_wait) {
            return Ok(());
        }
        let _place = agent.scheduler.waiter(true).parked();
        let outcome = agent.unless_finished_meanwhile(self.finish_work());
        self.has_failed.store(outcome.is_err(), SeqCst);
        outcome
    }

    /// Waits as the manner says, and then stops the agent, whatever the outcome.
    pub fn finish(&self) -> Result<(), Error> {
        let agent = &self.agent;
        if agent.is_inherited() {
            return Ok(());
        }
        let outcome = self.await_end();
        agent.stop();
        agent.unless_finished_meanwhile(outcome)
    }

    fn await_end(&self) -> Result<(), Error> {
        let agent = &self.agent;
        if self.is_deferred() {
            agent.leaving.await_last_answers(None)?;
        }
        if self.manner == Manner::Stop || self.has_failed.load(SeqCst) || agent.is_stopped() {
            return Ok(());
        }
        agent.close_door(self.manner);
        self.finish_work()?;
        agent.leaving.conclude(self.deadline)
    }

    fn finish_work(&self) -> Result<(), Error> {
        let (Agent { leaving, snapshots, actors, messenger, local, .. }, due) = (&*self.agent, self.deadline);
        // A function may have left its answer to a future that nothing will ever complete.
        let answers_due = if self.manner == Manner::Leave { None } else { deadline(local.timeout()) };
        // This comes first, since a generator that makes calls keeps the worker from ever being idle.
        self.give_streams_time()?;
        match self.agent.awaits_group(self.manner) {
            true => leaving.await_group(due)?,
            false => leaving.drain(due, answers_due, || snapshots.is_being_read())?,
        }
        actors.stop_restarting();
        leaving.close_streams(due)?;
        leaving.flush_to_clients(due)?;
        messenger.pairs.await_settlements(due)
    }

    /// A stream may be endless, and its generator needs time to wind up. So it gets half of the time to leave in.
    fn give_streams_time(&self) -> Result<(), Error> {
        if self.manner != Manner::Leave {
            return Ok(());
        }
        let allowed = self.deadline.map(|due| due - self.began).or(self.agent.local.timeout());
        self.agent.leaving.await_streams(allowed.and_then(|allowed| self.began.checked_add(allowed / 2)))
    }
}

impl Agent {
    /// Plans this worker's end, which may take `timeout`. `origin` is the call whose function asks for it, if any.
    pub fn exit(self: &Arc<Self>, manner: Manner, timeout: Option<Duration>, origin: Option<Served>) -> Exit {
        Exit {
            agent: self.clone(),
            manner,
            began: Instant::now(),
            deadline: deadline(timeout),
            origin: origin.filter(|call| !self.is_stopped() && self.callee.excuse(call)),
            has_failed: AtomicBool::new(false),
        }
    }

    fn awaits_group(&self, manner: Manner) -> bool {
        manner == Manner::Shutdown && self.local.card.size.is_some()
    }

    fn close_door(&self, manner: Manner) {
        match manner {
            _ if self.awaits_group(manner) => {}
            Manner::Shutdown => self.callee.close_door(Stage::Draining),
            Manner::Leave => self.callee.close_door(Stage::Shut),
            Manner::Stop => self.callee.close_door(Stage::Locked),
        }
    }

    /// A thread that waits for the worker's end has not failed if another has brought that about gracefully.
    fn unless_finished_meanwhile(&self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome == Err(Error::Stopped) && self.leaving.has_concluded() { Ok(()) } else { outcome }
    }

    /// Says goodbye, and ends everything.
    pub(super) fn stop(&self) {
        let _stopping = self.stopping.lock();
        if !self.local.begin_leaving() {
            return;
        }
        self.callee.close_door(Stage::Locked);
        let finished = self.leaving.has_group_finished();
        let directory = self.rendezvous.leave(finished);
        if finished && let Some(directory) = &directory {
            directory.store.close();
        }
        self.leaving.say_goodbye(finished);

        self.callee.writers.shut();
        self.local.stop();
        self.join_housekeeper();
        self.network.stop();
        self.caller.fail_all(None, &Error::Stopped);
        self.network.lose_all();
        self.scheduler.stop();

        drop(self.callee.take_evictions());
        self.callee.excused.forget();
        self.actors.clear();
        self.references.clear();
        self.snapshots.clear();
        self.contexts.lose(|_| true);
        self.passes.lose(|_| true);
        self.messenger.pairs.stop();
        self.gathering.clear();
        self.members.clear_observers();
        self.local.runtime.release();
        self.scheduler.discard(Arc::new(directory));
        self.local.pool.close();
        self.local.news.notify();
    }
}
