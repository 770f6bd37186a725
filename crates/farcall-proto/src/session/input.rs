//! The peer's calls, from their arrival to their answer.
//!
//! A cancellation never overtakes its request, since a caller withdraws one that it has not sent whole.
//! So a cancellation is remembered only while its call is open, and there is no limit on how many are.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::Violation;
use crate::credit::{Credit, Ledger, WindowId};

struct OpenCall {
    /// The credit that it holds until it starts.
    charge: Option<(WindowId, Credit)>,
    cancelled: bool,
}

#[derive(Default)]
pub(super) struct Input {
    calls: FxHashMap<u64, OpenCall>,
    ledgers: FxHashMap<WindowId, Ledger>,
}

impl Input {
    pub fn arrive(&mut self, call: u64, charge: Option<(WindowId, Credit)>) -> Result<(), Violation> {
        let Entry::Vacant(entry) = self.calls.entry(call) else {
            return Err(Violation::Malformed("request: its number is in use"));
        };
        if let Some((window, cost)) = charge {
            self.ledgers.entry(window).or_default().arrive(cost)?;
        }
        entry.insert(OpenCall { charge, cancelled: false });
        Ok(())
    }

    pub fn cancel(&mut self, call: u64) -> bool {
        self.calls.get_mut(&call).is_some_and(|call| !std::mem::replace(&mut call.cancelled, true))
    }

    pub fn is_open(&self, call: u64) -> bool {
        self.calls.contains_key(&call)
    }

    pub fn is_cancelled(&self, call: u64) -> bool {
        self.calls.get(&call).is_some_and(|call| call.cancelled)
    }

    pub fn release(&mut self, call: u64) -> Option<(WindowId, Credit)> {
        let (window, cost) = self.calls.get_mut(&call)?.charge.take()?;
        let ledger = self.ledgers.get_mut(&window)?;
        let grant = ledger.start(cost);
        if window == WindowId::PEER || !ledger.is_drained() {
            return Some((window, grant?));
        }
        // Other windows come and go, so one that has drained returns all its credit and leaves no trace.
        let rest = self.ledgers.remove(&window)?.into_owed();
        Some((window, grant.unwrap_or(rest)))
    }

    pub fn close(&mut self, call: u64) {
        self.calls.remove(&call);
    }
}
