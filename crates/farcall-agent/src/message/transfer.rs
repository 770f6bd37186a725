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

use farcall_link::channel::{Chunks, SLACK};
use farcall_link::{Buffer, Part};
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::local::{Local, deadline};
use crate::net::Peer;
use crate::scheduler::Scheduler;
use crate::{Error, Notify};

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

pub(crate) struct Transfers {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    numbers: AtomicU64,
    /// By sender and number.
    inboxes: Mutex<FxHashMap<(WorkerId, u64), Inbox>>,
    changed: Notify,
}

struct Inbox {
    chunks: VecDeque<Buffer>,
    allowed: u64,
    /// Set once no more is taken in: because the block is whole, or a chunk did not fit.
    end: Option<Result<(), Error>>,
}

/// The receiving end of one block's chunks. Those that come after it is dropped are discarded.
pub(super) struct Transfer {
    transfers: Arc<Transfers>,
    sender: Arc<Peer>,
    number: u64,
    /// When the last chunk is due. Without it, each may take the agent's timeout.
    pub deadline: Option<Instant>,
}

impl Transfers {
    pub(super) fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>) -> Arc<Self> {
        let (numbers, inboxes, changed) = Default::default();
        Arc::new(Self { local: local.clone(), scheduler: scheduler.clone(), numbers, inboxes, changed })
    }

    pub(super) fn fresh_number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    pub(super) fn open(self: &Arc<Self>, sender: &Arc<Peer>, number: u64, size: u64) -> Transfer {
        let allowed = size.saturating_add(SLACK + 1 + REASON as u64);
        self.inboxes.lock().insert((sender.id, number), Inbox { chunks: VecDeque::new(), allowed, end: None });
        Transfer { transfers: self.clone(), sender: sender.clone(), number, deadline: None }
    }

    /// Takes in a chunk, the end of a block, or why a chunk did not arrive.
    pub fn receive(&self, from: WorkerId, number: u64, chunk: Result<Option<Buffer>, Error>) -> Result<(), Violation> {
        let mut inboxes = self.inboxes.lock();
        let Some(inbox) = inboxes.get_mut(&(from, number)).filter(|inbox| inbox.end.is_none()) else { return Ok(()) };
        match chunk {
            Ok(Some(chunk)) => {
                let left = inbox.allowed.checked_sub(chunk.size().max(1) as u64);
                inbox.allowed = left.ok_or(Violation::Malformed("transfer: it is larger than its block"))?;
                inbox.chunks.push_back(chunk);
            }
            Ok(None) => inbox.end = Some(Ok(())),
            Err(error) => {
                inbox.chunks.clear();
                inbox.end = Some(Err(error));
            }
        }
        drop(inboxes);
        self.changed.notify();
        Ok(())
    }

    /// Has those that wait for a chunk look at whether its sender is lost.
    pub fn note_loss(&self) {
        self.changed.notify();
    }
}

impl Transfer {
    /// Waits for the next chunk. An error holds an [`Error`].
    pub fn next(&self) -> io::Result<Option<Buffer>> {
        match self.pop().map_err(io::Error::other)? {
            Some(chunk) if chunk.size() == 0 => {
                let reason = self.pop().map_err(io::Error::other)?;
                let reason = String::from_utf8_lossy(reason.as_deref().unwrap_or_default());
                let sender = self.sender.name();
                Err(io::Error::other(Error::Message(format!("{sender} gave up sending a tensor: {reason}"))))
            }
            chunk => Ok(chunk),
        }
    }

    fn key(&self) -> (WorkerId, u64) {
        (self.sender.id, self.number)
    }

    fn pop(&self) -> Result<Option<Buffer>, Error> {
        let Transfers { local, scheduler, inboxes, changed, .. } = &*self.transfers;
        let due = self.deadline.or_else(|| deadline(local.timeout()));
        scheduler.wait_for_arrival(changed, due, "the rest of a tensor", || {
            // Looked at first, so that a chunk which came before the loss is seen.
            let lost = self.sender.check_live().err();
            let mut inboxes = inboxes.lock();
            let Some(inbox) = inboxes.get_mut(&self.key()) else { return Some(Ok(None)) };
            match (inbox.chunks.pop_front(), &inbox.end) {
                (Some(chunk), _) => Some(Ok(Some(chunk))),
                (None, Some(end)) => Some(end.clone().map(|()| None)),
                (None, None) => lost.map(Err),
            }
        })?
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.transfers.local.is_inherited() {
            self.transfers.inboxes.lock().remove(&self.key());
        }
    }
}
