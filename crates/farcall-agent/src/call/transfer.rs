//! The chunks that follow a message, kept until its channel asks for them.
//!
//! A chunk message with no part ends the block. One with an empty part says that the sender has given
//! up, and the next holds its reason: a channel cannot be relied on to tell half a block from a whole one.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use farcall_link::channel::Chunks;
use farcall_link::{Buffer, Part};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::agent::deadline;
use crate::{Agent, Error, Notify};

/// How much more than the block its chunks may hold.
const SLACK: u64 = 64 << 10;
/// Bytes in the reason for giving up.
const REASON: usize = 2000;

/// Fails a channel that sends too much for a block of `size`, for which the peer would close the link.
pub(super) fn bounded(chunks: Chunks<'_>, size: u64) -> Chunks<'_> {
    let mut allowed = size.saturating_add(SLACK);
    Box::new(chunks.map(move |chunk| {
        let chunk = chunk?;
        let excess = || io::Error::other(format!("its chunks exceed the block's {size} bytes by more than {SLACK}"));
        allowed = allowed.checked_sub(chunk.size()).ok_or_else(excess)?;
        Ok(chunk)
    }))
}

/// The chunks that tell the receiver why it will not get the rest of a block.
pub(super) fn abandonment<'a>(error: &Error) -> [Part<'a>; 2] {
    let mut reason = error.to_string().into_bytes();
    reason.truncate(REASON);
    [Part::default(), Part::owned(reason)]
}

#[derive(Default)]
pub(crate) struct Transfers {
    numbers: AtomicU64,
    open: Mutex<FxHashMap<(WorkerId, u64), Inbox>>,
    pub changed: Notify,
}

struct Inbox {
    chunks: VecDeque<Buffer>,
    allowed: u64,
    ended: bool,
}

/// The receiving end of one block's chunks. Those that come after it is dropped are discarded.
pub(super) struct Transfer {
    agent: Arc<Agent>,
    key: (WorkerId, u64),
    /// When the last chunk is due. Without it, each may take the agent's timeout.
    pub deadline: Option<Instant>,
}

impl Transfers {
    pub(super) fn fresh_number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    pub(super) fn receive(&self, from: WorkerId, number: u64, chunk: Option<Buffer>) -> Result<(), Violation> {
        if let Some(inbox) = self.open.lock().get_mut(&(from, number)) {
            if let Some(chunk) = &chunk {
                let left = inbox.allowed.checked_sub(chunk.size().max(1) as u64);
                inbox.allowed = left.ok_or(Violation::Malformed("transfer: it is larger than its block"))?;
            }
            inbox.ended |= chunk.is_none();
            inbox.chunks.extend(chunk);
        }
        self.changed.notify();
        Ok(())
    }
}

impl Agent {
    pub(super) fn open_transfer(&self, from: WorkerId, number: u64, size: u64) -> Transfer {
        let allowed = size.saturating_add(SLACK + 1 + REASON as u64);
        let inbox = Inbox { chunks: VecDeque::new(), allowed, ended: false };
        self.transfers.open.lock().insert((from, number), inbox);
        Transfer { agent: self.handle(), key: (from, number), deadline: None }
    }
}

impl Transfer {
    /// Waits for the next chunk. An error holds an [`Error`].
    pub fn next(&self) -> io::Result<Option<Buffer>> {
        match self.pop()? {
            Some(chunk) if chunk.size() == 0 => {
                let reason = self.pop()?;
                let reason = String::from_utf8_lossy(reason.as_deref().unwrap_or_default());
                let sender = self.agent.peer(self.key.0).name();
                Err(io::Error::other(Error::Message(format!("{sender} gave up sending a tensor: {reason}"))))
            }
            chunk => Ok(chunk),
        }
    }

    fn pop(&self) -> io::Result<Option<Buffer>> {
        let (agent, sender) = (&self.agent, self.agent.peer(self.key.0));
        let due = self.deadline.or_else(|| deadline(agent.timeout()));
        let chunk = agent.wait(&agent.transfers.changed, due, "the rest of a tensor", || {
            let lost = sender.check_live().err();
            match agent.transfers.open.lock().get_mut(&self.key) {
                Some(inbox) if inbox.chunks.is_empty() && !inbox.ended => lost.map(Err),
                inbox => Some(Ok(inbox.and_then(|inbox| inbox.chunks.pop_front()))),
            }
        });
        chunk.and_then(|chunk| chunk).map_err(io::Error::other)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.agent.is_inherited() {
            self.agent.transfers.open.lock().remove(&self.key);
        }
    }
}
