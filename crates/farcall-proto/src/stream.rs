//! Bounds how far a stream's writer runs ahead of its reader.
//!
//! 1. The writer makes an item only while it has some of both a count and a size left. So one item of any size can go.
//! 2. The reader grants both back as its program takes the items, in batches too small to starve the writer.
//! 3. The count begins small, so that a slow reader gets fresh items. It doubles while the reader has to wait.

use serde::{Deserialize, Serialize};

use crate::{Violation, limits};

/// What a reader grants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// How many more items may be made.
    pub items: u32,
    /// How many more bytes.
    pub bytes: u64,
}

/// What a writer may still send.
#[derive(Debug)]
pub struct Allowance {
    items: u32,
    /// Below zero after an item that was larger than what was left.
    bytes: i64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { items: limits::FIRST_ITEMS, bytes: limits::ITEM_BYTES as i64 }
    }
}

impl Allowance {
    /// Whether another item may be made.
    pub fn has_room(&self) -> bool {
        self.items > 0 && self.bytes > 0
    }

    /// Pays for an item of `size` bytes.
    pub fn spend(&mut self, size: u64) {
        self.items = self.items.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub_unsigned(size);
    }

    /// Takes a grant. Whatever a reader says, the limits hold.
    pub fn refund(&mut self, grant: Grant) {
        self.items = self.items.saturating_add(grant.items).min(limits::MOST_ITEMS);
        self.bytes = self.bytes.saturating_add_unsigned(grant.bytes).min(limits::ITEM_BYTES as i64);
    }
}

/// The reader's account.
#[derive(Debug)]
pub struct Intake {
    /// The writer's allowance, once every grant has reached it.
    allowed: Allowance,
    window: u32,
    taken: Grant,
    has_waited: bool,
}

impl Default for Intake {
    fn default() -> Self {
        Self { allowed: Allowance::default(), window: limits::FIRST_ITEMS, taken: Grant::default(), has_waited: false }
    }
}

impl Intake {
    /// Notes an item's arrival. Fails if the writer had no room for it.
    pub fn arrive(&mut self, size: u64) -> Result<(), Violation> {
        if !self.allowed.has_room() {
            return Err(Violation::Malformed("item: its stream has no room for it"));
        }
        self.allowed.spend(size);
        Ok(())
    }

    /// Notes that the program wants an item that has not come.
    pub fn note_wait(&mut self) {
        self.has_waited = true;
    }

    /// Notes that the program has taken an item. Gives a grant when one is due.
    pub fn take(&mut self, size: u64) -> Option<Grant> {
        self.taken.items += 1;
        self.taken.bytes = self.taken.bytes.saturating_add(size);
        if self.taken.items < self.window / 2 && self.taken.bytes < limits::ITEM_BYTES / 4 {
            return None;
        }
        let mut grant = std::mem::take(&mut self.taken);
        if std::mem::take(&mut self.has_waited) {
            let growth = self.window.min(limits::MOST_ITEMS - self.window);
            self.window += growth;
            grant.items += growth;
        }
        self.allowed.refund(grant);
        Some(grant)
    }
}
