//! What a network does to connections.

use std::collections::VecDeque;
use std::time::Duration;

use farcall_proto::session::{Bookmark, Declined, LinkId};
use fastrand::Rng;

/// What becomes of end 1's dials. End 0's always get through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Open,
    /// A firewall drops them.
    Dropped,
    /// A firewall refuses them.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Death {
    /// Its connections are reset, and its address refuses.
    Killed,
    /// Its connections are silent, and another incarnation has its address.
    Rebooted,
    /// Nothing more comes from its host.
    SwitchedOff,
}

/// How far a connection's handshake has come: the step that is in flight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// The hello, and the challenge that answers it.
    Greeting,
    Offer(Bookmark),
    Verdict(Result<Bookmark, Declined>),
    /// None is.
    Over,
}

/// One direction of a connection.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    /// Nothing comes out of it, not even the news that it is closed.
    pub silent: bool,
    /// Its reader finds it closed, after `bytes`.
    pub closed: bool,
    /// The connection is reset once so many more bytes have been read from this.
    pub fuse: Option<usize>,
}

pub struct Connection {
    pub dialer: usize,
    pub step: Step,
    /// When `step` arrives.
    pub due: Duration,
    /// When the dialer stops waiting for a verdict, while it waits for one.
    pub deadline: Option<Duration>,
    pub offer: Option<Bookmark>,
    /// For each end: the link that it takes this for, and what comes to it.
    pub links: [Option<LinkId>; 2],
    pub pipes: [Pipe; 2],
}

impl Connection {
    pub fn new(dialer: usize, due: Duration, deadline: Duration) -> Self {
        let (step, deadline) = (Step::Greeting, Some(deadline));
        Self { dialer, step, due, deadline, offer: None, links: [None; 2], pipes: Default::default() }
    }

    /// Closes one end. What it has written may still arrive.
    pub fn close(&mut self, end: usize) {
        self.links[end] = None;
        self.pipes[1 - end].closed = true;
    }

    /// Loses any amount of what is in flight.
    pub fn reset(&mut self, rng: &mut Rng) {
        for pipe in &mut self.pipes {
            pipe.bytes.truncate(rng.usize(..=pipe.bytes.len()));
            (pipe.closed, pipe.fuse) = (true, None);
        }
    }

    pub fn silence(&mut self) {
        for pipe in &mut self.pipes {
            pipe.silent = true;
        }
    }

    /// Whether it can make no more difference.
    pub fn is_spent(&self) -> bool {
        self.links == [None; 2] && self.deadline.is_none() && !matches!(self.step, Step::Offer(_))
    }
}

/// Bytes in one read or write, or before a cut: within a header, a small message or a frame, or beyond.
pub fn any_amount(rng: &mut Rng) -> usize {
    let most = [20, 300, 20_000, 1 << 19, 1 << 19][rng.usize(..5)];
    rng.usize(1..most)
}
