//! Bounds the memory that one peer's requests take before they start.
//!
//! 1. Ordinary requests of one window share [`limits::BUDGET`]. One is admitted while any of it is left.
//! 2. One oversized request is admitted beside them, so it never holds up the small ones.
//! 3. The callee grants credit back as requests start, in batches too small to starve the caller.

use serde::{Deserialize, Serialize};

use crate::refs::RefId;
use crate::{Violation, limits};

/// What a queued request costs its callee beyond its bytes.
const OVERHEAD: u64 = 512;
const OVERSIZED: u64 = limits::BUDGET / 2;

/// Names a window of a session. One that is full holds up only the requests that pay in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WindowId(pub u64);

impl WindowId {
    /// The window of plain calls.
    pub const PEER: Self = Self(0);

    /// The window of the calls to the actor's instance that `reference` stands for.
    pub fn of_actor(reference: RefId) -> Self {
        // Incarnations are random, so two actors all but never share one.
        Self(reference.creator.incarnation.wrapping_add(reference.serial) | 1 << 63)
    }
}

/// An amount of credit: what requests cost, or what is granted back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credit {
    bytes: u64,
    oversized: bool,
}

impl Credit {
    /// The cost of a request of `size` bytes.
    pub fn cost(size: u64) -> Self {
        if size > OVERSIZED {
            Self { bytes: 0, oversized: true }
        } else {
            Self { bytes: size + OVERHEAD, oversized: false }
        }
    }

    /// Whether this is the cost of an oversized request.
    pub fn is_oversized(self) -> bool {
        self.oversized
    }
}

/// The caller's account of one window: the credit in use.
#[derive(Debug, Default)]
pub struct Window(Credit);

impl Window {
    /// Takes `cost` if there is room for it.
    pub fn admit(&mut self, cost: Credit) -> bool {
        let room = if cost.oversized { !self.0.oversized } else { self.0.bytes < limits::BUDGET };
        if room {
            self.0.bytes += cost.bytes;
            self.0.oversized |= cost.oversized;
        }
        room
    }

    /// Whether all its credit has come back.
    pub fn is_unused(&self) -> bool {
        self.0 == Credit::default()
    }

    /// Takes back what the callee granted.
    pub fn refund(&mut self, grant: Credit) {
        self.0.bytes = self.0.bytes.saturating_sub(grant.bytes);
        self.0.oversized &= !grant.oversized;
    }
}

/// The callee's account of one window.
#[derive(Debug, Default)]
pub struct Ledger {
    waiting: Credit,
    owed: u64,
}

impl Ledger {
    /// Notes a request's arrival. Fails if the caller ignored its window.
    pub fn arrive(&mut self, cost: Credit) -> Result<(), Violation> {
        if cost.oversized && self.waiting.oversized {
            return Err(Violation::Limit { what: "a count of oversized requests", size: 2, limit: 1 });
        }
        self.waiting.oversized |= cost.oversized;
        self.waiting.bytes += cost.bytes;
        // Requests may finish arriving in any order, so the one that overshot need not be the last.
        Violation::check("a backlog in bytes", self.waiting.bytes, limits::BUDGET + OVERSIZED + OVERHEAD)
    }

    /// Whether every request that arrived has started.
    pub fn is_drained(&self) -> bool {
        self.waiting == Credit::default()
    }

    /// The credit that has not been granted back.
    pub fn into_owed(self) -> Credit {
        Credit { bytes: self.owed, oversized: false }
    }

    /// Notes that a request started or was dropped. Returns a grant when one is due.
    pub fn start(&mut self, cost: Credit) -> Option<Credit> {
        self.waiting.bytes -= cost.bytes;
        self.waiting.oversized &= !cost.oversized;
        self.owed += cost.bytes;
        (cost.oversized || self.owed >= limits::BUDGET / 4)
            .then(|| Credit { bytes: std::mem::take(&mut self.owed), oversized: cost.oversized })
    }
}
