//! Which outgoing message may send a frame next.
//!
//! 1. Messages of one lane go out whole and in order. Lane 0 has no order.
//! 2. Large messages of different lanes take turns, a frame each. Small ones go first, up to [`SMALL_RUN`] in a row.
//! 3. A request waits here for credit in its window, and holds up only its own lane.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::{Label, MessageId};
use crate::credit::{Credit, Window, WindowId};

/// So many small messages may pass a large one before it sends its next frame.
const SMALL_RUN: u32 = 64;

/// A message that waits for its turn.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub id: MessageId,
    pub is_small: bool,
}

/// One window, and the requests that wait for it.
#[derive(Default)]
struct Gate {
    window: Window,
    /// Ordinary requests, and oversized ones.
    waiting: [VecDeque<(Turn, Credit)>; 2],
}

/// The messages that may send, next first.
#[derive(Default)]
struct Ready {
    small: VecDeque<MessageId>,
    large: VecDeque<MessageId>,
}

impl Ready {
    fn is_empty(&self) -> bool {
        self.small.is_empty() && self.large.is_empty()
    }

    fn push(&mut self, Turn { id, is_small }: Turn) {
        if is_small { self.small.push_back(id) } else { self.large.push_back(id) }
    }
}

#[derive(Default)]
pub(super) struct Turns {
    ready: Ready,
    /// Small messages that have gone since the last frame of a large one.
    small_run: u32,
    /// For each lane with a message under way, those behind it.
    lanes: FxHashMap<(WindowId, u32), VecDeque<(Turn, Label)>>,
    gates: FxHashMap<WindowId, Gate>,
}

impl Turns {
    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Lets a message go at once and whole, if that gets it ahead of nobody. It then pays its cost.
    pub fn pass(&mut self, label: &Label) -> bool {
        // While others wait for a turn so does this, or a flood of small messages would starve them.
        self.ready.is_empty() && !self.lanes.contains_key(&(label.window, label.lane)) && self.pay(label)
    }

    pub fn add(&mut self, turn: Turn, label: Label) {
        if label.lane != 0 {
            match self.lanes.entry((label.window, label.lane)) {
                Entry::Occupied(behind) => return behind.into_mut().push_back((turn, label)),
                Entry::Vacant(lane) => drop(lane.insert(VecDeque::new())),
            }
        }
        self.activate(turn, &label);
    }

    /// Gives the turn to the next message, passing over large ones unless they `may_go`. It must then `go_again`
    /// or `finish`.
    pub fn take(&mut self, may_go: impl FnMut(&MessageId) -> bool) -> Option<MessageId> {
        let is_due = self.ready.small.is_empty() || self.small_run >= SMALL_RUN;
        if let Some(index) = is_due.then(|| self.ready.large.iter().position(may_go)).flatten() {
            self.small_run = 0;
            return self.ready.large.remove(index);
        }
        self.small_run = if self.ready.large.is_empty() { 0 } else { self.small_run.saturating_add(1) };
        self.ready.small.pop_front()
    }

    pub fn go_again(&mut self, id: MessageId) {
        self.ready.large.push_back(id);
    }

    /// Notes that a message has sent its last frame, so that the next of its lane may begin.
    pub fn finish(&mut self, label: &Label) {
        let Entry::Occupied(mut lane) = self.lanes.entry((label.window, label.lane)) else { return };
        match lane.get_mut().pop_front() {
            Some((next, label)) => self.activate(next, &label),
            None => drop(lane.remove()),
        }
    }

    /// Takes back credit, and lets the requests go that it pays for.
    pub fn refund(&mut self, window: WindowId, grant: Credit) {
        let Some(gate) = self.gates.get_mut(&window) else { return };
        gate.window.refund(grant);
        for waiting in &mut gate.waiting {
            while let Some(&(turn, cost)) = waiting.front()
                && gate.window.admit(cost)
            {
                waiting.pop_front();
                self.ready.push(turn);
            }
        }
        if gate.window.is_unused() {
            self.gates.remove(&window);
        }
    }

    fn pay(&mut self, label: &Label) -> bool {
        let Some(cost) = label.cost() else { return true };
        let gate = self.gates.entry(label.window).or_default();
        gate.waiting[usize::from(cost.is_oversized())].is_empty() && gate.window.admit(cost)
    }

    fn activate(&mut self, turn: Turn, label: &Label) {
        match label.cost() {
            Some(cost) if !self.pay(label) => {
                let gate = self.gates.entry(label.window).or_default();
                gate.waiting[usize::from(cost.is_oversized())].push_back((turn, cost));
            }
            _ => self.ready.push(turn),
        }
    }
}
