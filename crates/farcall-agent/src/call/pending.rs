//! A call that has been sent, as its caller holds it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_proto::envelope::Fault;
use parking_lot::Mutex;

use crate::net::Peer;
use crate::status::Activity;
use crate::{Error, Incoming, Invocation, Notify};

/// What a callee answered.
pub struct Reply {
    /// Set if the call failed there. The message may then hold the exception.
    pub fault: Option<Fault>,
    /// The result.
    pub message: Incoming,
}

type Hook = Box<dyn FnOnce() + Send>;

/// A call that has been sent.
pub struct Call {
    pub(super) number: u64,
    pub(super) peer: Arc<Peer>,
    pub(super) function: CompactString,
    pub(super) began: Instant,
    pub(super) notify: Notify,
    timeout: Option<Duration>,
    /// The reply then holds nothing, and the call lives as long as its reference.
    creates: bool,
    done: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reply: Option<Box<Reply>>,
    error: Option<Box<Error>>,
    hook: Option<Hook>,
}

impl Call {
    pub(super) fn new(number: u64, peer: &Arc<Peer>, invocation: &Invocation<'_>) -> Arc<Self> {
        Arc::new(Self {
            number,
            peer: peer.clone(),
            function: invocation.function.clone(),
            began: Instant::now(),
            notify: Notify::default(),
            timeout: invocation.timeout,
            creates: invocation.op.creates(),
            done: AtomicBool::new(false),
            state: Mutex::default(),
        })
    }

    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        // Pairs with the release store in `end`.
        self.done.load(Acquire)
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
        drop(state);
        if let Some(hook) = hook {
            hook();
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.began.checked_add(self.timeout?)
    }

    pub(super) fn timed_out(&self) -> Error {
        Error::CallTimeout {
            worker: self.peer.name(),
            function: self.function.to_string(),
            limit: self.timeout.unwrap_or_default(),
        }
    }

    /// Says which call it was that timed out, if `error` is a timeout.
    pub(super) fn explain(&self, error: Error) -> Error {
        if matches!(error, Error::Timeout(_)) { self.timed_out() } else { error }
    }

    /// Whether the reply is here, and has blocks that must pass through a channel, which may wait.
    pub fn has_slow_reply(&self) -> bool {
        self.state.lock().reply.as_ref().is_some_and(|reply| reply.message.has_routed_blocks())
    }

    pub(super) fn activity(&self) -> Activity<Instant> {
        Activity { function: self.function.clone(), peer: self.peer.id, age: self.began }
    }
}
