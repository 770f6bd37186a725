//! Which of an instance's calls may run.
//!
//! 1. No more calls have a turn than the instance's concurrency, and none has one before its constructor has ended.
//! 2. Calls get their turns in the order in which they came.

use std::collections::VecDeque;

/// One instance's turns, and the calls `J` that wait for one.
#[derive(Debug)]
pub struct Turns<J> {
    /// Zero until the constructor has ended.
    concurrency: u32,
    running: u32,
    waiting: VecDeque<J>,
}

impl<J> Default for Turns<J> {
    fn default() -> Self {
        Self { concurrency: 0, running: 0, waiting: VecDeque::new() }
    }
}

impl<J> Turns<J> {
    /// Notes that the constructor has ended.
    pub fn open(&mut self, concurrency: u32) {
        self.concurrency = concurrency;
    }

    /// Queues a call.
    pub fn push(&mut self, call: J) {
        self.waiting.push_back(call);
    }

    /// Gives the next call a turn, if one is free. Ask until it gives none, after every change.
    pub fn grant(&mut self) -> Option<J> {
        let call = if self.running < self.concurrency { self.waiting.pop_front() } else { None };
        self.running += u32::from(call.is_some());
        call
    }

    /// Takes a turn back.
    pub fn release(&mut self) {
        self.running -= 1;
    }

    /// Whether a call that came now would get a turn at once.
    pub fn has_free_turn(&self) -> bool {
        self.running < self.concurrency && self.waiting.is_empty()
    }

    /// How many calls have a turn.
    pub fn running(&self) -> u32 {
        self.running
    }

    /// How many wait for one.
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Removes those that wait.
    pub fn drain(&mut self) -> VecDeque<J> {
        std::mem::take(&mut self.waiting)
    }
}
