//! A call that has been sent, as its caller holds it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_proto::envelope::{Fault, Op};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;

use super::reader::Inbox;
use crate::net::Peer;
use crate::status::Activity;
use crate::{Error, Incoming, Notify};

/// What a callee answered.
pub struct Reply {
    /// Set if the call failed there. The message may then hold the exception.
    pub fault: Option<Fault>,
    /// The result.
    pub message: Incoming,
}

pub(super) type Hook = Box<dyn FnOnce() + Send>;

/// A call that has been sent.
pub struct Call {
    pub(super) number: u64,
    /// Unset while it waits for an actor to be made again.
    pub(super) peer: OnceLock<Arc<Peer>>,
    pub(super) function: CompactString,
    pub(super) began: Instant,
    pub(super) notify: Notify,
    timeout: Option<Duration>,
    /// The reply then holds nothing, and the call lives as long as its reference.
    creates: bool,
    pub(super) streams: bool,
    pub(super) takes_turn: bool,
    /// Whether it runs a user's function.
    pub(super) is_user: bool,
    /// Whether it waits here to be sent.
    pub(super) is_deferred: AtomicBool,
    done: AtomicBool,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    reply: Option<Box<Reply>>,
    error: Option<Box<Error>>,
    hook: Option<Hook>,
    inbox: Option<Box<Inbox>>,
}

impl State {
    /// A stream's items.
    pub fn inbox(&mut self) -> &mut Inbox {
        self.inbox.get_or_insert_default()
    }
}

impl Call {
    pub(super) fn new(
        number: u64,
        peer: Option<&Arc<Peer>>,
        op: &Op,
        function: CompactString,
        timeout: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new(Self {
            number,
            peer: peer.cloned().map_or_else(OnceLock::new, OnceLock::from),
            function,
            began: Instant::now(),
            notify: Notify::default(),
            timeout,
            creates: op.creates(),
            streams: op.streams(),
            takes_turn: op.takes_turn(),
            is_user: op.is_user(),
            is_deferred: AtomicBool::new(false),
            done: AtomicBool::new(false),
            state: Mutex::default(),
        })
    }

    pub(super) fn peer(&self) -> Option<&Arc<Peer>> {
        self.peer.get()
    }

    pub(super) fn callee(&self) -> Option<WorkerId> {
        self.peer().map(|peer| peer.id)
    }

    /// Keeps an item of `size` bytes for the stream's reader.
    pub(super) fn push_item(&self, item: Incoming, size: u64) -> Result<(), Violation> {
        if !self.streams {
            return Err(Violation::Malformed("item: its call is no stream"));
        }
        let mut state = self.state.lock();
        state.inbox().push(item, size)?;
        let watchers = std::mem::take(&mut state.inbox().watchers);
        drop(state);
        for watcher in watchers {
            watcher();
        }
        self.notify.notify();
        Ok(())
    }

    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        // Pairs with the release store in `end`.
        self.done.load(Acquire)
    }

    /// Whether it still waits on this worker, for room or for an actor.
    pub fn is_deferred(&self) -> bool {
        self.is_deferred.load(SeqCst)
    }

    /// What `error` means for this call, whose request has not left this worker.
    pub(super) fn explain_unsent(&self, error: Error) -> Error {
        self.explain(if self.is_user { error.before_start() } else { error })
    }

    /// Why the call ended without a reply, if it did.
    pub fn error(&self) -> Option<Error> {
        self.state.lock().error.as_deref().cloned()
    }

    /// The outcome of a call that has ended. A reply is given only once, and never for an op that creates a value.
    pub fn take(&self) -> Option<Result<Reply, Error>> {
        let mut state = self.state.lock();
        state.reply.take().map(|reply| Ok(*reply)).or_else(|| state.error.as_deref().cloned().map(Err))
    }

    /// Runs `hook` when the call ends, or now if it has, in place of any earlier hook. It runs on
    /// whichever thread ends the call, perhaps while reading a link: it must not wait or enter the runtime.
    pub fn on_done(&self, hook: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if self.is_done() {
            drop(state);
            hook();
        } else {
            let _earlier = state.hook.replace(Box::new(hook));
            drop(state);
        }
    }

    /// Keeps the outcome, and runs the hook.
    pub(super) fn end(&self, outcome: Result<Reply, Error>) {
        let mut state = self.state.lock();
        match outcome {
            Ok(_) if self.creates => {}
            Ok(mut reply) => {
                reply.message.expire_at(self.deadline());
                state.reply = Some(Box::new(reply));
            }
            Err(error) => state.error = Some(Box::new(error)),
        }
        self.done.store(true, Release);
        let hook = state.hook.take();
        let watchers = state.inbox.as_mut().map(|inbox| std::mem::take(&mut inbox.watchers));
        drop(state);
        for hook in hook.into_iter().chain(watchers.into_iter().flatten()) {
            hook();
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.began.checked_add(self.timeout?)
    }

    pub(super) fn timed_out(&self) -> Error {
        self.timed_out_after(self.timeout)
    }

    pub(super) fn timed_out_after(&self, limit: Option<Duration>) -> Error {
        let worker = self.peer().map_or_else(|| "an actor that has yet to be made again".into(), |peer| peer.name());
        Error::CallTimeout { worker, function: self.function.to_string(), limit: limit.unwrap_or_default() }
    }

    /// Says which call it was that timed out, if `error` is a timeout.
    pub(super) fn explain(&self, error: Error) -> Error {
        if matches!(error, Error::Timeout(_)) { self.timed_out() } else { error }
    }

    /// Whether the reply is here, and has blocks that must pass through a channel, which may wait.
    pub fn has_slow_reply(&self) -> bool {
        self.state.lock().reply.as_ref().is_some_and(|reply| reply.message.has_routed_blocks())
    }

    pub(super) fn activity(&self) -> Option<Activity<Instant>> {
        Some(Activity { function: self.function.clone(), peer: self.callee()?, age: self.began })
    }
}
