//! What one worker knows of its peer channels' dealings with one peer.
//!
//! A *course* is one channel, from one device to another. Its sender greets its receiver once, and the answer says
//! whether the channel serves. Each thing that a sender then sends may be a *loan*, which the receiver settles.
//!
//! 1. A course has at most one greeting under way, and a sender is used only after its greeting was accepted.
//! 2. A refusal that is final holds for the way back too, unless that is in use or being tried already.
//! 3. Each loan is given back once: by [`Pairings::settle`], or by [`Pairings::call_in`].

use std::collections::BTreeMap;
use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::Violation;
use crate::tensor::Device;

/// How long sends wait for the answer to a greeting, from when it was begun. The peer may have to start CUDA.
pub const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// How long a course that was refused for now is left alone.
pub const RETRY: Duration = Duration::from_secs(1);

/// One channel, from the sender's device to the receiver's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Course {
    /// The channel's name.
    pub channel: CompactString,
    /// The sender's device.
    pub source: Device,
    /// The receiver's device.
    pub target: Device,
}

impl Course {
    fn reversed(&self) -> Self {
        Self { channel: self.channel.clone(), source: self.target.clone(), target: self.source.clone() }
    }
}

/// Why a channel does not serve a course.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// Memory was short.
    ForNow,
    /// Any other cause.
    Final,
}

/// Bytes from a sender to its receiver that are no block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Letter {
    /// The course that they concern.
    pub course: Course,
    /// The channel's own.
    pub bytes: Vec<u8>,
    /// The number under which to settle them, if the sender wants to know.
    pub loan: Option<u64>,
}

/// What two workers say about their peer channels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// Asks for a receiver to be opened.
    Greet(Letter),
    /// Says whether one was.
    Answer(Course, Result<(), Refusal>),
    /// For a receiver that is open.
    Tell(Letter),
    /// The receiver is done with a loan.
    Settle {
        /// Its number.
        loan: u64,
        /// Whether the channel took it in without an error.
        consumed: bool,
    },
}

/// What a thread that has a block for a course should do.
#[derive(Debug, PartialEq, Eq)]
pub enum Choice<S> {
    /// Give it to this sender.
    Use(S),
    /// Open a sender, and report that with [`Pairings::greet`] or [`Pairings::give_up`].
    Open,
    /// Ask again when something changes, or at this time.
    Wait(Duration),
    /// Try the next channel.
    PassOver,
}

enum Sending<S> {
    Opening { until: Duration },
    Greeted { until: Duration, sender: S },
    Open(S),
    Resting { until: Duration },
    Refused,
}

/// The senders `S`, receivers `R` and loans `L` for one peer. Times count from any fixed moment.
pub struct Pairings<S, R, L> {
    senders: BTreeMap<Course, Sending<S>>,
    /// `None` while it is being opened.
    receivers: BTreeMap<Course, Option<R>>,
    loans: BTreeMap<u64, L>,
    next_loan: u64,
}

impl<S, R, L> Default for Pairings<S, R, L> {
    fn default() -> Self {
        Self { senders: BTreeMap::new(), receivers: BTreeMap::new(), loans: BTreeMap::new(), next_loan: 0 }
    }
}

/// The sending side.
impl<S: Clone, R, L> Pairings<S, R, L> {
    /// How to send a block by `course`.
    pub fn choose(&mut self, course: &Course, now: Duration) -> Choice<S> {
        match self.senders.get(course) {
            Some(Sending::Open(sender)) => Choice::Use(sender.clone()),
            Some(Sending::Opening { until } | Sending::Greeted { until, .. }) if now < *until => Choice::Wait(*until),
            Some(Sending::Opening { .. } | Sending::Greeted { .. } | Sending::Refused) => Choice::PassOver,
            Some(Sending::Resting { until }) if now < *until => Choice::PassOver,
            Some(Sending::Resting { .. }) | None => {
                self.senders.insert(course.clone(), Sending::Opening { until: now + ANSWER_WAIT });
                Choice::Open
            }
        }
    }

    /// Notes that `sender` has been opened, and that its greeting is about to go.
    pub fn greet(&mut self, course: &Course, sender: S, now: Duration) {
        self.senders.insert(course.clone(), Sending::Greeted { until: now + ANSWER_WAIT, sender });
    }

    /// Notes that no sender could be opened.
    pub fn give_up(&mut self, course: &Course, refusal: Refusal, now: Duration) {
        let state = match refusal {
            Refusal::ForNow => Sending::Resting { until: now + RETRY },
            Refusal::Final => Sending::Refused,
        };
        self.senders.insert(course.clone(), state);
    }

    /// Takes in the answer to a greeting. Gives the sender back if that was a refusal.
    pub fn take_answer(
        &mut self,
        course: &Course,
        answer: Result<(), Refusal>,
        now: Duration,
    ) -> Result<Option<S>, Violation> {
        let Some(Sending::Greeted { sender, .. }) = self.senders.get(course) else {
            return Err(Violation::Malformed("answer: no greeting was sent"));
        };
        let sender = sender.clone();
        match answer {
            Ok(()) => {
                self.senders.insert(course.clone(), Sending::Open(sender));
                Ok(None)
            }
            Err(refusal) => {
                self.give_up(course, refusal, now);
                Ok(Some(sender))
            }
        }
    }

    /// Whether `course` will never serve.
    pub fn is_refused(&self, course: &Course) -> bool {
        matches!(self.senders.get(course), Some(Sending::Refused))
    }

    /// Keeps `loan`, and gives its number.
    pub fn lend(&mut self, loan: L) -> u64 {
        self.next_loan += 1;
        self.loans.insert(self.next_loan, loan);
        self.next_loan
    }

    /// Gives a loan back.
    pub fn settle(&mut self, number: u64) -> Option<L> {
        self.loans.remove(&number)
    }

    /// Whether the peer has a loan to settle.
    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Gives back every loan, since the peer will settle no more.
    pub fn call_in(&mut self) -> Vec<L> {
        std::mem::take(&mut self.loans).into_values().collect()
    }
}

/// The receiving side.
impl<S, R: Clone, L> Pairings<S, R, L> {
    /// Takes in a greeting. Its receiver is to be opened, and that reported with [`answer`](Self::answer).
    pub fn take_greeting(&mut self, course: &Course) -> Result<(), Violation> {
        if self.receivers.contains_key(course) {
            return Err(Violation::Malformed("greeting: it is repeated"));
        }
        self.receivers.insert(course.clone(), None);
        Ok(())
    }

    /// Notes what a greeting came to, and gives the answer to send.
    pub fn answer(&mut self, course: &Course, opened: Result<R, Refusal>) -> Note {
        let answer = opened.map(|receiver| _ = self.receivers.insert(course.clone(), Some(receiver)));
        if answer.is_err() {
            self.receivers.remove(course);
        }
        if answer == Err(Refusal::Final) {
            self.senders.entry(course.reversed()).or_insert(Sending::Refused);
        }
        Note::Answer(course.clone(), answer)
    }

    /// The receiver of `course`, if it is open.
    pub fn receiver(&self, course: &Course) -> Option<R> {
        self.receivers.get(course)?.clone()
    }
}
