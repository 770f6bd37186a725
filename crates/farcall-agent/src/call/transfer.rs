//! The chunks that follow a message, kept until its channel asks for them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farcall_link::Buffer;
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::agent::deadline;
use crate::{Agent, Notify};

/// How much more than the block its chunks may hold.
const SLACK: u64 = 64 << 10;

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
        let inbox = Inbox { chunks: VecDeque::new(), allowed: size.saturating_add(SLACK), ended: false };
        self.transfers.open.lock().insert((from, number), inbox);
        Transfer { agent: self.handle(), key: (from, number) }
    }
}

impl Transfer {
    /// Waits for the next chunk. An error holds an [`Error`](crate::Error).
    pub fn next(&self) -> io::Result<Option<Buffer>> {
        let (agent, sender) = (&self.agent, self.agent.peer(self.key.0));
        let chunk = agent.wait(&agent.transfers.changed, deadline(agent.timeout()), "the rest of a tensor", || {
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
