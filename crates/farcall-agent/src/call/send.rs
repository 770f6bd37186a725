//! Hands messages to a peer's outbox, or straight to this worker's own dispatch.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::{Part, Ticket};
use farcall_proto::credit::Credit;
use farcall_proto::envelope::{Contents, Control, Envelope};
use farcall_proto::{WorkerId, frame};
use smallvec::{SmallVec, smallvec};

use super::message::{Packed, trailing_size};
use crate::net::{Peer, Urgency};
use crate::{Agent, Error};

/// A sender that must not wait still streams in place while the link does better than this. A copy
/// runs several times faster, so little is lost when it turns out to be needed.
const PROMPT_BYTES_PER_MICROSECOND: u64 = 1000;
const PROMPT_START: Duration = Duration::from_micros(100);
const PROMPT_STALL: Duration = Duration::from_millis(20);

fn fresh_lane() -> u32 {
    static LANES: AtomicU32 = AtomicU32::new(0);
    LANES.fetch_add(1, Relaxed) % u32::MAX + 1
}

/// The lane of the calling thread's requests.
pub(super) fn own_lane() -> u32 {
    thread_local!(static LANE: u32 = fresh_lane());
    LANE.with(|lane| *lane)
}

impl Agent {
    /// Sends a control message. Never waits.
    pub(crate) fn tell(&self, peer: &Arc<Peer>, control: Control, urgency: Urgency) {
        if peer.id == self.id() {
            let _ = self.control(peer, control);
        } else if !peer.is_gone() {
            peer.outbox.push_control(frame::head(&Envelope::Control(control), std::iter::empty()), &self.pool);
            self.flush(peer, urgency);
        }
    }

    pub(crate) fn tell_worker(&self, to: WorkerId, control: Control, urgency: Urgency) {
        self.tell(&self.peer(to), control, urgency);
    }

    pub(super) fn has_room(&self, peer: &Peer) -> bool {
        let backlog =
            if peer.id == self.id() { self.calls.queued_for_self.load(Relaxed) } else { peer.outbox.backlog() };
        backlog < self.config.settings.queue_limit
    }

    /// Waits until more requests may queue for `peer`.
    pub(super) fn await_room(
        &self,
        peer: &Peer,
        deadline: Option<Instant>,
        timeout: impl FnOnce() -> Error,
    ) -> Result<(), Error> {
        if self.has_room(peer) {
            return Ok(());
        }
        if !self.calls.warned_of_backlog.swap(true, Relaxed) {
            let (me, limit) = (&self.card.name, self.config.settings.queue_limit);
            tracing::warn!(
                "{me} has queued {limit} bytes of calls for {} (FARCALL_QUEUE_LIMIT), so callers now wait",
                peer.name()
            );
        }
        let _place = self.waiter(true).parked();
        let step = || {
            if self.has_room(peer) { ControlFlow::Break(()) } else { ControlFlow::Continue(Duration::from_millis(1)) }
        };
        self.repeat(deadline, step).map_err(|stop| stop.into_error(timeout))
    }

    /// Sends a message. It still reads the sender's memory while the ticket lives. After an error the
    /// peer may have the message's start, and finds the rest missing.
    pub(super) fn transmit<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        packed: Packed<'a>,
        lane: u32,
        urgency: Urgency,
        envelope: impl FnOnce(Contents) -> Envelope,
    ) -> Result<Option<Ticket<'a>>, Error> {
        let Packed { mut contents, refs, parts, trailing } = packed;
        let lane = if lane == 0 && !trailing.is_empty() { fresh_lane() } else { lane };
        contents.refs = self.export_refs(&refs, peer.id);
        let ticket = self.enqueue(peer, envelope(contents), parts, lane, urgency)?;
        if trailing.is_empty() {
            return Ok(ticket);
        }
        self.capture(ticket);
        let mut outcome = Ok(None);
        for (number, chunks) in trailing {
            let send = |parts| {
                self.enqueue(peer, Envelope::Chunk(number), parts, lane, Urgency::Now)
                    .map(|ticket| self.capture(ticket))
            };
            if outcome.is_ok() {
                let failed = |error| Error::Message(format!("a channel cannot send a tensor: {error}"));
                let mut chunks = chunks.filter(|chunk| !matches!(chunk, Ok(chunk) if chunk.size() == 0));
                outcome = chunks.try_for_each(|chunk| send(smallvec![chunk.map_err(failed)?])).map(|()| None);
            }
            outcome
                .as_ref()
                .err()
                .into_iter()
                .flat_map(super::transfer::abandonment)
                .try_for_each(|chunk| send(smallvec![chunk]))?;
            send(SmallVec::new())?;
        }
        outcome
    }

    fn enqueue<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        envelope: Envelope,
        parts: SmallVec<[Part<'a>; 2]>,
        lane: u32,
        urgency: Urgency,
    ) -> Result<Option<Ticket<'a>>, Error> {
        let size = parts.iter().map(Part::size).sum::<u64>();
        if peer.id == self.id() {
            let copies = parts.iter().map(|part| part.to_buffer(&self.pool)).collect::<Option<_>>();
            let copies = copies.ok_or_else(|| Error::Memory(format!("no memory to copy a message of {size} bytes")))?;
            return self
                .dispatch(peer, envelope, copies, size)
                .map(|()| None)
                .map_err(|ending| Error::Message(ending.cause));
        }
        let head = frame::head(&envelope, parts.iter().map(Part::size));
        let cost = match &envelope {
            Envelope::Request { op, contents, .. } if op.is_user() => {
                Some(Credit::cost(head.len() as u64 + size + trailing_size(contents)))
            }
            _ => None,
        };
        // SAFETY: every caller in this crate drops the ticket.
        let ticket = unsafe { peer.outbox.push(head, parts, lane, cost, &self.pool) };
        self.flush(peer, if ticket.is_some() { Urgency::Now } else { urgency });
        Ok(ticket)
    }

    /// Streams a message in place for as long as the link takes it promptly, and copies the rest.
    pub(super) fn capture(&self, ticket: Option<Ticket<'_>>) {
        let Some(ticket) = ticket else { return };
        let mut left = ticket.left();
        if left == 0 {
            return;
        }
        let (waiter, began) = (self.waiter(false), Instant::now());
        let (allowed, mut progress) =
            (PROMPT_START + Duration::from_micros(left / PROMPT_BYTES_PER_MICROSECOND), began);
        while left > 0 && began.elapsed() < allowed && progress.elapsed() < PROMPT_STALL && !self.is_stopped() {
            self.poll_links(false);
            if std::mem::replace(&mut left, ticket.left()) == left {
                thread::yield_now();
            } else {
                progress = Instant::now();
            }
        }
        drop(waiter);
    }
}
