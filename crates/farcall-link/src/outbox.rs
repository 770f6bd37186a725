//! The messages on their way to one peer.
//!
//! 1. Messages of one lane go out whole and in order. Lane 0 has no order.
//! 2. Messages of different lanes take turns, a frame each.
//! 3. A request waits here for credit, and holds up only its own lane.
//! 4. A large message is read in place. Its sender holds a [`Ticket`] until it has gone or been copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use farcall_proto::credit::{Credit, Window};
use farcall_proto::{frame, limits};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::transport::Stream;
use crate::{Part, Pool};

/// Up to this size a copy costs less than the bookkeeping for reading in place.
const SMALL: u64 = 16 << 10;
/// Small frames are gathered into writes of about this size.
const BATCH: usize = 64 << 10;
/// Runs shorter than this on average are gathered by copying rather than by the transport.
const SHORT_RUN: u64 = 512;
const MOST_SLICES: usize = 128;
/// What a queued message costs beyond its bytes.
const OVERHEAD: u64 = 256;

struct Queued {
    lane: u32,
    cost: Option<Credit>,
    rest: Rest,
    /// Whether the peer has some of it.
    open: bool,
    scattered: bool,
    accounted: u64,
}

/// The unsent bytes of a message.
#[derive(Clone)]
struct Rest {
    parts: SmallVec<[Part<'static>; 1]>,
    index: usize,
    offset: u64,
    left: u64,
}

impl Rest {
    fn owning(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let part = Part::owned(bytes);
        Self { left: part.size(), parts: SmallVec::from_buf([part]), index: 0, offset: 0 }
    }

    fn skip(&mut self, count: u64) {
        (self.left, self.offset) = (self.left - count, self.offset + count);
        while let Some(size) = self.parts.get(self.index).map(Part::size).filter(|size| *size <= self.offset) {
            (self.index, self.offset) = (self.index + 1, self.offset - size);
        }
    }

    fn take_into(&mut self, mut target: &mut [u8]) {
        while !target.is_empty() {
            let count = self.parts[self.index].read_at(self.offset, target);
            self.skip(count as u64);
            target = &mut target[count..];
        }
    }

    fn slices<'s>(&'s self, mut wanted: usize, slices: &mut SmallVec<[IoSlice<'s>; 8]>) {
        let offsets = std::iter::once(self.offset).chain(std::iter::repeat(0));
        let _ = self.parts[self.index..].iter().zip(offsets).try_for_each(|(part, from)| {
            part.visit(from, |run| {
                let run = &run[..run.len().min(wanted)];
                slices.push(IoSlice::new(run));
                wanted -= run.len();
                if wanted == 0 || slices.len() == MOST_SLICES {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })
        });
    }
}

#[derive(Default)]
struct State {
    stream: Option<Arc<dyn Stream>>,
    closed: bool,
    /// Bytes that go out next, from `written` on.
    staged: Vec<u8>,
    written: usize,
    /// The message whose frame follows `staged`, and the bytes of it still to write.
    frame: Option<(u64, usize)>,
    /// Whether the stream holds bytes back.
    unflushed: bool,
    messages: FxHashMap<u64, Queued>,
    next_id: u64,
    turns: VecDeque<u64>,
    /// For each lane with a message under way, those behind it.
    lanes: FxHashMap<u32, VecDeque<u64>>,
    /// Ordinary and oversized requests that wait for credit.
    starved: [VecDeque<u64>; 2],
    window: Window,
    open: usize,
    queued_bytes: u64,
}

impl State {
    fn admit(&mut self, cost: Option<Credit>) -> bool {
        cost.is_none_or(|cost| self.starved[usize::from(cost.is_oversized())].is_empty() && self.window.admit(cost))
    }

    /// Stream numbers only need to differ among the few messages that are open at once.
    fn fresh_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn enqueue(&mut self, message: Queued) -> u64 {
        let (id, lane) = (self.fresh_id(), message.lane);
        self.queued_bytes += message.accounted;
        self.messages.insert(id, message);
        if let Some(behind) = self.lanes.get_mut(&lane) {
            behind.push_back(id);
        } else {
            if lane != 0 {
                self.lanes.insert(lane, VecDeque::new());
            }
            self.activate(id);
        }
        id
    }

    fn activate(&mut self, id: u64) {
        let cost = self.messages[&id].cost;
        match cost {
            Some(unpaid) if !self.admit(cost) => self.starved[usize::from(unpaid.is_oversized())].push_back(id),
            _ => self.turns.push_back(id),
        }
    }

    /// Stages the next frame's header, and its bytes too if they are better copied.
    fn open_frame(&mut self) -> bool {
        let most = |message: &Queued| if message.scattered { BATCH } else { limits::FRAME } as u64;
        let may_go = |id: &u64| {
            let message = &self.messages[id];
            self.open < limits::OPEN_MESSAGES || message.open || message.rest.left <= most(message)
        };
        let Some(id) = self.turns.iter().position(may_go).and_then(|at| self.turns.remove(at)) else { return false };
        let message = self.messages.get_mut(&id).expect("a message with a turn is queued");
        let length = message.rest.left.min(most(message));
        if length < message.rest.left && !std::mem::replace(&mut message.open, true) {
            self.open += 1;
        }
        self.staged.extend(frame::header(length as usize, id as u32));
        if message.scattered || length <= SMALL {
            let at = self.staged.len();
            self.staged.resize(at + length as usize, 0);
            message.rest.take_into(&mut self.staged[at..]);
            self.end_frame(id);
        } else {
            self.frame = Some((id, length as usize));
        }
        true
    }

    fn end_frame(&mut self, id: u64) {
        if self.messages[&id].rest.left > 0 {
            return self.turns.push_back(id);
        }
        let message = self.messages.remove(&id).expect("the message was just looked at");
        self.open -= usize::from(message.open);
        self.queued_bytes -= message.accounted;
        match self.lanes.get_mut(&message.lane).and_then(VecDeque::pop_front) {
            Some(next) => self.activate(next),
            None => drop(self.lanes.remove(&message.lane)),
        }
    }

    /// Makes one write. Returns whether the stream took anything.
    fn pump(&mut self) -> io::Result<bool> {
        while self.frame.is_none() && self.staged.len() - self.written < BATCH && self.open_frame() {}
        let Some(stream) = &self.stream else { return Ok(false) };
        let staged = &self.staged[self.written..];
        let mut slices = SmallVec::new();
        slices.extend((!staged.is_empty()).then(|| IoSlice::new(staged)));
        if let Some((id, left)) = self.frame {
            self.messages[&id].rest.slices(left, &mut slices);
        }
        let count = if slices.is_empty() { 0 } else { unless_blocked(stream.write(&slices))?.unwrap_or(0) };
        drop(slices);
        self.unflushed = unless_blocked(stream.flush())?.is_none();
        let in_place = count.saturating_sub(staged.len());
        self.written += count - in_place;
        if self.written == self.staged.len() || self.written >= BATCH {
            self.staged.drain(..std::mem::take(&mut self.written));
        }
        if let Some((id, left)) = self.frame.filter(|_| in_place > 0) {
            self.messages.get_mut(&id).expect("a message with a frame is queued").rest.skip(in_place as u64);
            self.frame = (left > in_place).then_some((id, left - in_place));
            if self.frame.is_none() {
                self.end_frame(id);
            }
        }
        Ok(count > 0)
    }

    fn wants_to_write(&self) -> bool {
        self.stream.is_some()
            && (!self.staged.is_empty() || self.frame.is_some() || !self.turns.is_empty() || self.unflushed)
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(None),
        other => other.map(Some),
    }
}

/// The queue of messages to one peer. Any thread may push to it and pump it.
#[derive(Default)]
pub struct Outbox(Mutex<State>);

impl Outbox {
    /// Writes to `stream` from now on, unless the outbox has one already. Returns whether it does.
    pub fn attach(&self, stream: &Arc<dyn Stream>) -> bool {
        let mut state = self.0.lock();
        let first = state.stream.is_none() && !state.closed;
        if first {
            state.stream = Some(stream.clone());
        }
        first
    }

    /// Queues a message: `head`, then `parts`. A ticket means that it still borrows from them.
    ///
    /// # Safety
    ///
    /// The ticket must be dropped, not leaked.
    pub unsafe fn push<'a>(
        &'a self,
        mut head: Vec<u8>,
        parts: impl IntoIterator<Item = Part<'a>> + AsRef<[Part<'a>]>,
        lane: u32,
        cost: Option<Credit>,
        pool: &'a Pool,
    ) -> Option<Ticket<'a>> {
        let size = head.len() as u64 + parts.as_ref().iter().map(Part::size).sum::<u64>();
        let append = |bytes: &mut Vec<u8>| {
            for part in parts.as_ref() {
                let _ = part.visit(0, |run| {
                    bytes.extend_from_slice(run);
                    ControlFlow::Continue(())
                });
            }
        };
        let queued = |rest, scattered| Queued { lane, cost, rest, open: false, scattered, accounted: size + OVERHEAD };
        let mut state = self.0.lock();
        if state.closed {
            return None;
        }
        if size > SMALL {
            let scattered = size / parts.as_ref().iter().map(Part::run_count).sum::<u64>().max(1) < SHORT_RUN;
            let mut rest = Rest { left: size, ..Rest::owning(head) };
            // SAFETY: the ticket's drop replaces these parts before their lifetime ends.
            rest.parts.extend(parts.into_iter().map(|part| unsafe { part.unbound() }));
            let id = state.enqueue(queued(rest, scattered));
            return Some(Ticket { outbox: self, pool, id, parts: PhantomData });
        }
        // While others wait for a turn so does this, or a flood of small messages would starve them.
        if state.frame.is_none()
            && state.turns.is_empty()
            && state.staged.len() < 2 * BATCH
            && !state.lanes.contains_key(&lane)
            && state.admit(cost)
        {
            let id = state.fresh_id();
            state.staged.extend(frame::header(size as usize, id as u32));
            state.staged.extend_from_slice(&head);
            append(&mut state.staged);
        } else {
            head.reserve_exact(size as usize - head.len());
            append(&mut head);
            state.enqueue(queued(Rest::owning(head), false));
        }
        None
    }

    /// Queues a message that has no parts, no lane and no cost.
    pub fn push_control(&self, head: Vec<u8>, pool: &Pool) {
        // SAFETY: the ticket is dropped at once.
        drop(unsafe { self.push(head, [], 0, None, pool) });
    }

    /// Makes one write, of at most about a frame. Returns whether the stream took anything, and
    /// whether there is more to write.
    pub fn pump(&self) -> io::Result<(bool, bool)> {
        let mut state = self.0.lock();
        Ok((state.pump()?, state.wants_to_write()))
    }

    /// Whether bytes are ready for the stream. Requests that wait for credit are not.
    pub fn wants_to_write(&self) -> bool {
        self.0.lock().wants_to_write()
    }

    /// Bytes that have not been written, with some overhead for each message.
    pub fn backlog(&self) -> u64 {
        let state = self.0.lock();
        state.queued_bytes + (state.staged.len() - state.written) as u64 + u64::from(state.unflushed)
    }

    /// Takes back credit, and lets the requests go that it pays for.
    pub fn refund(&self, grant: Credit) {
        let state = &mut *self.0.lock();
        state.window.refund(grant);
        for starved in &mut state.starved {
            while let Some(&id) = starved.front()
                && state.messages[&id].cost.is_none_or(|cost| state.window.admit(cost))
            {
                starved.pop_front();
                state.turns.push_back(id);
            }
        }
    }

    /// Drops everything, now and from now on.
    pub fn close(&self) {
        let _dropped = std::mem::replace(&mut *self.0.lock(), State { closed: true, ..State::default() });
    }
}

/// A queued message that borrows its sender's memory. Dropping the ticket copies what has not gone.
pub struct Ticket<'a> {
    outbox: &'a Outbox,
    pool: &'a Pool,
    id: u64,
    parts: PhantomData<Part<'a>>,
}

impl Ticket<'_> {
    /// Bytes of the message that have not been written.
    pub fn left(&self) -> u64 {
        self.outbox.0.lock().messages.get(&self.id).map_or(0, |message| message.rest.left)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let rest = self.outbox.0.lock().messages.get(&self.id).map(|message| message.rest.clone());
        let Some(mut rest) = rest.filter(|rest| rest.parts[rest.index..].iter().any(Part::is_borrowed)) else { return };
        // The copy is made without the lock, so that other messages, and this one, keep flowing.
        let Some(mut copy) = self.pool.take(rest.left as usize) else {
            // The message can be neither finished nor withdrawn, so the link cannot go on.
            let stream = self.outbox.0.lock().stream.clone();
            self.outbox.close();
            return stream.iter().for_each(|stream| stream.close());
        };
        rest.take_into(&mut copy);
        let mut copy = Rest::owning(copy);
        if let Some(message) = self.outbox.0.lock().messages.get_mut(&self.id) {
            copy.skip(copy.left - message.rest.left);
            (message.rest, message.scattered) = (copy, false);
        }
    }
}
