//! What a running function can know of its call.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use compact_str::CompactString;
use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use super::{Callee, Responder};
use crate::net::Peer;
use crate::status::Activity;

thread_local!(static CURRENT: RefCell<Option<Served>> = const { RefCell::new(None) });

/// A call that this worker serves. Unlike its [`Responder`], it can be copied, and kept after the answer.
#[derive(Clone)]
pub struct Served {
    pub(super) callee: Arc<Callee>,
    peer: Arc<Peer>,
    call: u64,
    deadline: Option<Instant>,
    ended_cancelled: Arc<AtomicBool>,
    is_stream: bool,
    /// Whether its function can block without holding up other calls.
    can_wait: bool,
}

impl Served {
    /// The call whose function the calling thread runs.
    pub fn current() -> Option<Self> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Makes this the [current](Self::current) call while `work` runs.
    pub fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Served>);

        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.replace(self.0.take());
            }
        }

        let _restore = Restore(CURRENT.replace(Some(self)));
        work()
    }

    /// The same call, for a function that shares its thread with others.
    pub fn on_executor(self) -> Self {
        Self { can_wait: false, ..self }
    }

    /// The caller.
    pub fn caller(&self) -> &Arc<Card> {
        self.peer.card().unwrap_or(&self.callee.local.card)
    }

    /// About when the caller stops waiting.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether the caller has cancelled the call, or can no longer get its answer.
    pub fn is_cancelled(&self) -> bool {
        self.is_cut_off() || self.was_cancelled()
    }

    /// Whether the caller has cancelled the call.
    pub fn was_cancelled(&self) -> bool {
        self.peer.outbox.session().is_cancelled(self.call) || self.ended_cancelled.load(SeqCst)
    }

    fn is_cut_off(&self) -> bool {
        self.callee.local.is_stopped() || self.peer.is_gone()
    }

    /// Whether its function has yet to give an answer.
    pub(crate) fn is_open(&self) -> bool {
        self.peer.outbox.session().is_open(self.call)
    }

    pub(crate) fn is_stream(&self) -> bool {
        self.is_stream
    }

    pub(crate) fn can_wait(&self) -> bool {
        self.can_wait
    }

    /// The caller, and its number for the call.
    pub fn origin(&self) -> (WorkerId, u64) {
        (self.peer.id, self.call)
    }

    /// Runs a step of the call's asynchronous `function` on a thread of the pool. No shutdown waits for such steps,
    /// since those of a stream may never end.
    pub fn spawn(&self, function: CompactString, step: impl FnOnce() + Send + 'static) {
        let activity = Activity { function, peer: self.peer.id, age: Instant::now() };
        self.callee.scheduler.spawn_unawaited(activity, step);
    }
}

impl Responder {
    /// The call that this answers.
    pub fn served(&self) -> Served {
        let is_stream = !self.is_counted;
        Served {
            callee: self.callee.clone(),
            peer: self.peer.clone(),
            call: self.call,
            deadline: self.deadline,
            ended_cancelled: self.ended_cancelled.clone(),
            is_stream,
            can_wait: !is_stream && self.visit.is_none(),
        }
    }
}
