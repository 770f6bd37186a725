//! Hands messages to a peer's session, or straight to this worker's own dispatch.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::channel::Chunks;
use farcall_link::{Part, Ticket, Withdrawn};
use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::envelope::{Contents, Envelope, Op};
use farcall_proto::frame::{self, Fate};
use farcall_proto::session::{Bytes, Label, Role};
use farcall_proto::tensor::Device;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::limit::Limit;
use super::pack::{Packed, trailing_size};
use super::transfer::abandonment;
use super::{Messenger, Outgoing, routes};
use crate::net::{Delivery, Peer, Urgency};
use crate::scheduler::Polled;
use crate::{Error, Ref};

/// Up to this size a message is copied at once, and sending it never waits for the link.
const QUICK: u64 = 12 << 10;
/// About what a block or a reference adds to an envelope.
const DESCRIPTION: u64 = 64;
/// A sender that must not wait still streams in place while the link does better than this. A copy
/// runs several times faster, so little is lost when it turns out to be needed.
const PROMPT_BYTES_PER_MICROSECOND: u64 = 1000;
const PROMPT_START: Duration = Duration::from_micros(100);
const PROMPT_STALL: Duration = Duration::from_millis(20);
/// Nothing announces room in a queue, so whoever waits for it looks this often.
pub(crate) const ROOM_POLL: Duration = Duration::from_millis(1);

pub(crate) fn fresh_lane() -> u32 {
    static LANES: AtomicU32 = AtomicU32::new(0);
    LANES.fetch_add(1, Relaxed) % u32::MAX + 1
}

/// The lane of the calling thread's requests.
pub(crate) fn own_lane() -> u32 {
    thread_local!(static LANE: u32 = fresh_lane());
    LANE.with(|lane| *lane)
}

/// The window in which a request with these references pays.
pub(crate) fn window_of(op: &Op, refs: &[Ref]) -> WindowId {
    let actor = op.subject().filter(|_| op.takes_turn()).and_then(|subject| refs.get(subject));
    actor.map_or(WindowId::PEER, |actor| WindowId::of_actor(actor.key().id))
}

/// Bytes of this worker's requests to itself that have not started, by window.
#[derive(Default)]
pub(crate) struct OwnBacklog(Mutex<FxHashMap<WindowId, u64>>);

impl OwnBacklog {
    fn of(&self, window: WindowId) -> u64 {
        self.0.lock().get(&window).copied().unwrap_or(0)
    }

    pub fn add(&self, window: WindowId, size: u64) {
        *self.0.lock().entry(window).or_default() += size;
    }

    pub fn remove(&self, window: WindowId, size: u64) {
        let mut windows = self.0.lock();
        if let Some(left @ 1..) = windows.remove(&window).map(|queued| queued - size) {
            windows.insert(window, left);
        }
    }
}

impl Messenger {
    /// Whether sending `message` to `peer`, in `window`, neither waits nor calls a channel that may.
    pub fn is_quick(&self, peer: &Peer, window: WindowId, message: &Outgoing<'_>) -> bool {
        let described = (message.blocks.len() + message.refs.len()) as u64;
        let is_plain = || {
            message.blocks.iter().all(|(_, device, _)| *device == Device::CPU) && routes::is_plain(&self.local, peer)
        };
        message.size().saturating_add(DESCRIPTION * described) <= QUICK
            && self.has_room(peer, window)
            && (message.blocks.is_empty() || is_plain())
    }

    pub fn has_room(&self, peer: &Peer, window: WindowId) -> bool {
        let backlog = match peer.id == self.local.id() {
            true => self.queued_for_self.of(window),
            false => peer.outbox.session().backlog_of(window),
        };
        backlog < self.local.config.settings.queue_limit
    }

    /// Waits until more requests may queue for `peer` in `window`.
    pub fn await_room(
        &self,
        peer: &Peer,
        window: WindowId,
        deadline: Option<Instant>,
        timeout: impl FnOnce() -> Error,
    ) -> Result<(), Error> {
        if self.has_room(peer, window) {
            return Ok(());
        }
        if !self.warned_of_backlog.swap(true, Relaxed) {
            let (me, limit) = (self.local.name(), self.local.config.settings.queue_limit);
            tracing::warn!(
                "{me} has queued {limit} bytes of calls for {} (FARCALL_QUEUE_LIMIT), so callers now wait",
                peer.name()
            );
        }
        let _place = self.scheduler.waiter(true).parked();
        let step = || {
            if self.has_room(peer, window) { ControlFlow::Break(()) } else { ControlFlow::Continue(ROOM_POLL) }
        };
        self.scheduler.repeat(deadline, step).map_err(|stop| stop.into_error(timeout))
    }

    /// Sends a message, in order with the others of `lane` unless that is 0. It still reads the sender's memory
    /// while the ticket lives. After an error the peer may have the message's start, and finds the rest missing.
    pub fn transmit<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        packed: Packed<'a>,
        lane: u32,
        urgency: Urgency,
        envelope: impl FnOnce(Contents) -> Envelope,
    ) -> Result<Option<Ticket<'a>>, Error> {
        let Packed { mut contents, refs, parts, trailing, loans, deadline } = packed;
        let lane = if lane == 0 && !trailing.is_empty() { fresh_lane() } else { lane };
        contents.refs = self.references.export(&refs, peer.id);
        for (place, loan) in loans {
            contents.routed[place].loan = self.pairs.lend(peer, loan);
        }
        let envelope = envelope(contents);
        let (role, window) = match &envelope {
            Envelope::Reply { .. } | Envelope::Item(..) => (Role::Reply, WindowId::PEER),
            Envelope::Request { op, .. } => (Role::Other, window_of(op, &refs)),
            _ => (Role::Other, WindowId::PEER),
        };
        let label = Label { window, lane, role };
        let is_borrowed = parts.iter().any(Part::is_borrowed);
        let ticket = self.enqueue(peer, envelope, parts, label, urgency)?;
        if trailing.is_empty() {
            return Ok(ticket.filter(|_| is_borrowed));
        }
        self.capture(ticket)?;
        self.send_transfers(peer, trailing, label, deadline).map(|()| None)
    }

    /// Sends one part that owns its bytes and that `peer` can do without, in order with those of `lane`. Never waits.
    pub fn send_expendable(&self, peer: &Arc<Peer>, envelope: Envelope, part: Part<'static>, lane: u32) {
        if !peer.is_gone() {
            let label = Label { lane, role: Role::Expendable, ..Label::default() };
            let _peer_finds_it_withdrawn = self.enqueue(peer, envelope, smallvec![part], label, Urgency::Now);
        }
    }

    /// Sends the chunks of each block. After a failure, the receiver is told of it in place of the rest.
    fn send_transfers(
        &self,
        peer: &Arc<Peer>,
        transfers: Vec<(u64, Chunks<'_>)>,
        label: Label,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let limit = Limit::of_sending(&self.local, peer, deadline);
        let mut outcome = Ok(());
        for (number, chunks) in transfers {
            let send = |parts| self.capture(self.enqueue(peer, Envelope::Chunk(number), parts, label, Urgency::Now)?);
            if outcome.is_ok() {
                let failed = |error| limit.explain("a channel cannot send a tensor", error);
                let mut chunks = chunks.filter(|chunk| !matches!(chunk, Ok(chunk) if chunk.size() == 0));
                outcome = chunks.try_for_each(|chunk| send(smallvec![chunk.map_err(failed)?]));
            }
            if let Err(error) = &outcome {
                for chunk in abandonment(error) {
                    let _peer_finds_it_withdrawn = send(smallvec![chunk]);
                }
            }
            send(SmallVec::new())?;
        }
        outcome
    }

    fn enqueue<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        envelope: Envelope,
        parts: SmallVec<[Part<'a>; 2]>,
        mut label: Label,
        urgency: Urgency,
    ) -> Result<Option<Ticket<'a>>, Error> {
        let size = parts.iter().map(Part::size).sum::<u64>();
        if peer.id == self.local.id() {
            let copies: Option<_> = parts.iter().map(|part| part.to_buffer(&self.local.pool)).collect();
            let fate = if copies.is_some() { Fate::Whole } else { Fate::Refused };
            let delivery = Delivery { envelope, parts: copies.unwrap_or_default(), size, fate };
            return self.network.deliver_to_self(peer, delivery).map(|()| None);
        }
        peer.note_traffic(&envelope);
        let head = frame::head(&envelope, parts.iter().map(Part::size));
        if let Envelope::Request { call, op, contents, .. } = &envelope {
            let cost = op.is_user().then(|| Credit::cost(head.len() as u64 + size + trailing_size(contents)));
            label.role = Role::Request { call: *call, cost };
        }
        // SAFETY: every caller in this crate drops or releases the ticket.
        let pushed = unsafe { peer.outbox.push(head, parts, label, &self.local.pool) };
        self.network.flush(peer, if let Ok(None) = pushed { urgency } else { Urgency::Now });
        pushed.map_err(|withdrawn| self.no_memory_to_queue(withdrawn))
    }

    /// Streams a message in place for as long as the link takes it promptly, and copies the rest.
    pub fn capture(&self, ticket: Option<Ticket<'_>>) -> Result<(), Error> {
        let Some(ticket) = ticket else { return Ok(()) };
        if ticket.left() > 0 {
            self.stream_in_place(&ticket);
        }
        ticket.release().map_err(|withdrawn| self.no_memory_to_queue(withdrawn))
    }

    fn stream_in_place(&self, ticket: &Ticket<'_>) {
        let _waiter = self.scheduler.waiter(false);
        let (mut left, began) = (ticket.left(), Instant::now());
        let allowed = PROMPT_START + Duration::from_micros(left / PROMPT_BYTES_PER_MICROSECOND);
        let mut progress = began;
        while left > 0 && began.elapsed() < allowed && progress.elapsed() < PROMPT_STALL && !self.local.is_stopped() {
            self.network.poll(false);
            if std::mem::replace(&mut left, ticket.left()) == left {
                thread::yield_now();
            } else {
                progress = Instant::now();
            }
        }
    }

    fn no_memory_to_queue(&self, Withdrawn(size): Withdrawn) -> Error {
        Error::Memory(format!("{} has no memory to queue {size} bytes of a message", self.local.name()))
    }
}
