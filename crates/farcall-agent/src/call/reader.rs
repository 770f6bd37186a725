//! The caller's side of a stream: the items that have come, and the handle through which the program takes them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_proto::Violation;
use farcall_proto::envelope::Control;
use farcall_proto::stream::{Grant, Intake};

use super::pending::Hook;
use super::{Call, Caller, Reply};
use crate::local::deadline;
use crate::net::Urgency;
use crate::status::Activity;
use crate::{Agent, Error, Incoming};

/// The items of one stream that the program has not taken.
#[derive(Default)]
pub(super) struct Inbox {
    /// Each with its size.
    items: VecDeque<(Incoming, u64)>,
    intake: Intake,
    taken: u64,
    /// Whether the program has been given the end, or wants no more.
    is_closed: bool,
    /// What runs when there is next something to take.
    pub watchers: Vec<Hook>,
}

impl Inbox {
    pub fn push(&mut self, item: Incoming, size: u64) -> Result<(), Violation> {
        self.intake.arrive(size)?;
        self.items.push_back((item, size));
        Ok(())
    }

    fn pop(&mut self) -> Option<(Incoming, Option<Grant>)> {
        let (item, size) = self.items.pop_front()?;
        self.taken += 1;
        Some((item, self.intake.take(size)))
    }

    /// How many items the program has taken, and how many wait for it.
    pub fn counts(&self) -> (u64, usize) {
        (self.taken, self.items.len())
    }
}

/// What a stream gives next.
pub enum Next {
    /// An item.
    Item(Incoming),
    /// What the writer answered after its last item, or why it never will. This is given once.
    End(Result<Reply, Error>),
    /// Nothing, from now on.
    Closed,
}

/// Reads a stream. Dropping it closes the stream.
pub struct StreamReader {
    agent: Arc<Agent>,
    caller: Arc<Caller>,
    call: Arc<Call>,
    timeout: Option<Duration>,
}

impl StreamReader {
    pub(crate) fn new(agent: &Arc<Agent>, caller: &Arc<Caller>, call: Arc<Call>, timeout: Option<Duration>) -> Self {
        Self { agent: agent.clone(), caller: caller.clone(), call, timeout }
    }

    /// The agent that reads it.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    /// How long one item may take.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// The error of a wait that has taken that long.
    pub fn timed_out(&self) -> Error {
        self.call.timed_out_after(self.timeout)
    }

    /// Takes what comes next, if it is here.
    pub fn try_next(&self) -> Option<Next> {
        if self.agent.is_inherited() {
            return Some(Next::End(Err(Error::Stopped)));
        }
        let mut state = self.call.state.lock();
        let inbox = state.inbox();
        if inbox.is_closed {
            return Some(Next::Closed);
        }
        if let Some((mut item, grant)) = inbox.pop() {
            drop(state);
            if let (Some(grant), Some(peer), false) = (grant, self.call.peer(), self.call.is_done()) {
                self.caller.network.tell(peer, Control::Pull(self.call.number, grant), Urgency::Now);
            }
            if !item.is_whole() {
                item.expire_at(deadline(self.timeout));
            }
            return Some(Next::Item(item));
        }
        if !self.call.is_done() {
            inbox.intake.note_wait();
            return None;
        }
        inbox.is_closed = true;
        drop(state);
        Some(self.call.take().map_or(Next::Closed, Next::End))
    }

    /// Waits for what comes next. After a timeout the stream goes on.
    pub fn next(&self) -> Result<Next, Error> {
        self.wait(deadline(self.timeout), || self.try_next())
    }

    /// Waits until something is there to take, and leaves it there.
    pub fn await_next(&self, due: Option<Instant>) -> Result<(), Error> {
        self.wait(due, || self.peek().map(drop))
    }

    fn wait<T>(&self, due: Option<Instant>, ready: impl FnMut() -> Option<T>) -> Result<T, Error> {
        let outcome = self.caller.scheduler.wait(&self.call.notify, due, "", ready);
        outcome.map_err(|error| if let Error::Timeout(_) = error { self.timed_out() } else { error })
    }

    /// `None` if nothing is there to take. Otherwise whether it can be used without waiting for references or devices.
    pub fn peek(&self) -> Option<bool> {
        if self.agent.is_inherited() {
            return Some(true);
        }
        let mut state = self.call.state.lock();
        let inbox = state.inbox();
        match inbox.items.front() {
            Some((item, _)) => Some(item.is_plain()),
            None if inbox.is_closed || self.call.is_done() => Some(true),
            None => {
                inbox.intake.note_wait();
                None
            }
        }
    }

    /// Runs `hook` once something is there to take, or now if it is. It must not wait or enter the runtime.
    pub fn on_ready(&self, hook: impl FnOnce() + Send + 'static) {
        let mut state = self.call.state.lock();
        let inbox = state.inbox();
        if inbox.items.is_empty() && !self.call.is_done() {
            return inbox.watchers.push(Box::new(hook));
        }
        drop(state);
        hook();
    }

    /// Runs `task` within the runtime, on a thread of the pool, once something is there to take.
    pub fn spawn_when_ready(&self, task: impl FnOnce() + Send + 'static) {
        let (scheduler, call) = (self.caller.scheduler.clone(), &self.call);
        let peer = call.callee().unwrap_or_else(|| self.agent.id());
        let activity = Activity { function: call.function.clone(), peer, age: call.began };
        self.on_ready(move || scheduler.spawn_unawaited(activity, task));
    }

    /// Drops the items that are left, and has the writer stop.
    pub fn close(&self) {
        if self.agent.is_inherited() {
            return;
        }
        self.call.state.lock().inbox().is_closed = true;
        self.caller.cancel(&self.call);
        let _unread = std::mem::take(&mut self.call.state.lock().inbox().items);
    }
}

impl Drop for StreamReader {
    fn drop(&mut self) {
        self.close();
    }
}
