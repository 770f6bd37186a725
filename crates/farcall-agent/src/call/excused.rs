//! The calls whose functions have shut their own worker down. Its end waits for them only after all else.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use farcall_proto::WorkerId;
use parking_lot::Mutex;

use super::Served;

#[derive(Default)]
pub(crate) struct Excused {
    calls: Mutex<Vec<Served>>,
    /// Spares every other answer that lock.
    has_any: AtomicBool,
}

impl Excused {
    /// Returns false if `call` has been answered.
    pub(super) fn add(&self, call: &Served) -> bool {
        // Set first, so that an answer which is given after the call was found open finds it in the list.
        self.has_any.store(true, SeqCst);
        let mut calls = self.calls.lock();
        let is_open = call.is_open();
        if is_open && !calls.iter().any(|other| other.origin() == call.origin()) {
            calls.push(call.clone());
        }
        is_open
    }

    pub(super) fn note_answer(&self, origin: (WorkerId, u64)) {
        if self.has_any.load(SeqCst) {
            self.calls.lock().retain(|call| call.origin() != origin);
        }
    }

    /// How many are no streams.
    pub(super) fn count_plain(&self) -> usize {
        self.calls.lock().iter().filter(|call| !call.is_stream()).count()
    }

    /// Whether somebody still waits for the answer of one.
    pub fn is_any_awaited(&self) -> bool {
        self.calls.lock().iter().any(|call| !call.is_cancelled())
    }

    /// They keep the callee alive.
    pub fn forget(&self) {
        let _dropped_unlocked = std::mem::take(&mut *self.calls.lock());
    }
}
