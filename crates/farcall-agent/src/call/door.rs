//! Which users' calls a worker takes in, as it moves towards its end.
//!
//! A dynamic worker that shuts down waits for its own calls, and those may call back. So while it *drains*, it admits
//! calls as long as one of its own is out. But such a *late* call may make calls too, and under load that would never
//! end. Therefore, once a late call may have made one, the door stays open only for the work that was under way then.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use parking_lot::Mutex;

use super::{Call, Caller};

/// A door is open at first, and only moves down this list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Draining = 1,
    /// It admits only the worker's calls to itself. The calls that have been admitted still start.
    Ajar,
    /// As `Ajar`, but the queued calls of others are refused too.
    Shut,
    /// No call starts.
    Locked,
}

pub(super) enum Admission {
    Free,
    /// With the count of calls that this worker has made so far.
    Late(u64),
    Refused,
}

#[derive(Default)]
pub(crate) struct Door {
    stage: AtomicU8,
    turns_clients_away: AtomicBool,
    /// Late calls that have not been answered.
    late: AtomicUsize,
    /// This worker's calls that were out when a late one first may have made a call. Some may have ended.
    last_own_calls: Mutex<Option<Vec<Arc<Call>>>>,
}

impl Door {
    pub fn close_to(&self, stage: Stage) {
        self.stage.fetch_max(stage as u8, SeqCst);
    }

    fn has_reached(&self, stage: Stage) -> bool {
        self.stage.load(SeqCst) >= stage as u8
    }

    /// Says whether to refuse the requests of clients, which could otherwise keep a group from ever finishing.
    pub fn turn_clients_away(&self, yes: bool) {
        self.turns_clients_away.store(yes, Relaxed);
    }

    pub(super) fn turns_clients_away(&self) -> bool {
        self.turns_clients_away.load(Relaxed)
    }

    /// Decides on a call that has arrived. `others` counts the requests that the worker still has to answer.
    pub(super) fn admit(&self, is_own: bool, caller: &Caller, others: impl FnOnce() -> usize) -> Admission {
        if !self.has_reached(Stage::Draining) {
            return Admission::Free;
        }
        if self.has_reached(Stage::Shut) {
            return if self.lets_start(is_own) { Admission::Free } else { Admission::Refused };
        }
        if caller.made_if_idle().is_some() {
            return Admission::Refused;
        }
        if !self.has_reached(Stage::Ajar) && self.has_earlier_work_ended(others) {
            self.close_to(Stage::Ajar);
        }
        if self.has_reached(Stage::Ajar) && !is_own { Admission::Refused } else { Admission::Late(caller.made()) }
    }

    fn has_earlier_work_ended(&self, others: impl FnOnce() -> usize) -> bool {
        let mut last_own_calls = self.last_own_calls.lock();
        let Some(calls) = &mut *last_own_calls else { return false };
        while calls.pop_if(|call| call.is_done()).is_some() {}
        let have_ended = calls.is_empty();
        drop(last_own_calls);
        have_ended && others() <= self.late.load(SeqCst)
    }

    /// Whether a call that has been admitted may start now.
    pub(super) fn lets_start(&self, is_own: bool) -> bool {
        !self.has_reached(if is_own { Stage::Locked } else { Stage::Shut })
    }

    pub(super) fn begin_late_call(&self) {
        self.late.fetch_add(1, SeqCst);
    }

    /// `made` is what its admission gave.
    pub(super) fn end_late_call(&self, made: u64, caller: &Caller) {
        if caller.made() > made && self.last_own_calls.lock().is_none() {
            let calls = caller.in_flight();
            self.last_own_calls.lock().get_or_insert(calls);
        }
        self.late.fetch_sub(1, SeqCst);
    }
}
