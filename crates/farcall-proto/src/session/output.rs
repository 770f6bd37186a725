//! The writing half of a session: cuts queued messages into frames, and keeps them until they are acknowledged.
//!
//! 1. A small message is copied when it is pushed. A large one is read in place, and is kept until no
//!    stretch of the tape lies in it.
//! 2. Frames are put on the tape only just before they are written, so a small message waits for at
//!    most about two frames of large ones.

use std::ops::ControlFlow;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::body::{Body, Bytes, Tail};
use super::tape::{Stretch, Tape};
use super::turns::{Turn, Turns};
use super::{Label, MessageId, Pushed, Role};
use crate::credit::{Credit, WindowId};
use crate::frame::{HEADER, Header, Kind};
use crate::{Violation, limits};

/// Small frames are gathered into writes of about this size.
const BATCH: u64 = 64 << 10;
/// Bytes offered to one write.
const MOST_WRITTEN: u64 = limits::FRAME as u64 + BATCH;
/// Runs shorter than this on average are gathered by copying rather than by the transport.
const SHORT_RUN: u64 = 512;
/// What a queued message costs beyond its bytes.
const OVERHEAD: u64 = 256;

struct Queued<P> {
    label: Label,
    body: Body<P>,
    head_length: u64,
    /// Whether its frames are copied onto the tape.
    copied: bool,
    withdrawn: bool,
    /// Whether its last frame is on the tape.
    finished: bool,
    /// Offsets in the body: how far it has been put on the tape, and how far it has ever been written.
    framed: u64,
    written: u64,
    /// Bytes of it that the tape still names.
    on_tape: u64,
    /// What it adds to the backlog until it is finished.
    weight: u64,
}

impl<P: Bytes> Queued<P> {
    /// The offset at which its last frame ends.
    fn end(&self) -> u64 {
        if self.withdrawn { self.framed.max(self.head_length) } else { self.body.length() }
    }

    fn next_frame_length(&self) -> u64 {
        (self.end() - self.framed).min(if self.copied { BATCH } else { limits::FRAME as u64 })
    }
}

/// Bytes of the messages that are not finished.
#[derive(Default)]
struct Backlog {
    all: u64,
    replies: u64,
    /// Those that pay in each window but the peer's, and their sum.
    windows: FxHashMap<WindowId, u64>,
    of_windows: u64,
}

impl Backlog {
    /// Changes a message's weight.
    fn reweigh<P>(&mut self, message: &mut Queued<P>, weight: u64) {
        self.all = self.all - message.weight + weight;
        if message.label.role == Role::Reply {
            self.replies = self.replies - message.weight + weight;
        }
        if message.label.window != WindowId::PEER {
            self.of_windows = self.of_windows - message.weight + weight;
            let own = self.windows.remove(&message.label.window).unwrap_or(0) - message.weight + weight;
            if own > 0 {
                self.windows.insert(message.label.window, own);
            }
        }
        message.weight = weight;
    }
}

pub(super) struct Output<P> {
    messages: FxHashMap<MessageId, Queued<P>>,
    /// The requests that are not finished, by call.
    requests: FxHashMap<u64, MessageId>,
    last_id: u64,
    turns: Turns,
    tape: Tape,
    /// Messages of which the tape has some frames and not all.
    open: usize,
    backlog: Backlog,
    /// Bytes that this end has read, and what its latest frame says of that.
    pub read: u64,
    pub reported: u64,
    /// Whether to send a frame even if there is no message.
    pub must_report: bool,
}

impl<P> Default for Output<P> {
    fn default() -> Self {
        let (messages, requests, turns, tape, backlog) = Default::default();
        Self { messages, requests, last_id: 0, turns, tape, open: 0, backlog, read: 0, reported: 0, must_report: false }
    }
}

fn append_parts(bytes: &mut Vec<u8>, parts: &[impl Bytes]) {
    for part in parts {
        let _ = part.visit(0, |run| {
            bytes.extend_from_slice(run);
            ControlFlow::Continue(())
        });
    }
}

impl<P: Bytes> Output<P> {
    pub fn push(&mut self, mut head: Vec<u8>, parts: &mut SmallVec<[P; 2]>, label: Label) -> Pushed {
        self.last_id += 1;
        let (id, head_length) = (MessageId(self.last_id), head.len() as u64);
        let size = head_length + parts.iter().map(P::size).sum::<u64>();
        if size > limits::SMALL {
            let runs = parts.iter().map(P::run_count).sum::<u64>();
            let scattered = size / runs.max(1) < SHORT_RUN;
            self.enqueue(id, label, Body::new(head, parts.drain(..)), head_length, scattered);
            return Pushed::Lent(id);
        }
        if self.tape.unwritten_size() < 2 * BATCH
            && self.has_window()
            && self.tape.reserve(HEADER + size as usize)
            && self.turns.pass(&label)
        {
            let header = self.header(Kind::Data, size, id);
            self.tape.copy(|bytes| {
                bytes.extend_from_slice(&header);
                bytes.extend_from_slice(&head);
                append_parts(bytes, parts);
            });
            return Pushed::Copied;
        }
        let has_memory = head.try_reserve_exact((size - head_length) as usize).is_ok();
        if has_memory {
            append_parts(&mut head, parts);
        }
        self.enqueue(id, label, Body::new(head, std::iter::empty()), head_length, true);
        if has_memory {
            return Pushed::Copied;
        }
        self.withdraw(id);
        Pushed::Withdrawn
    }

    fn enqueue(&mut self, id: MessageId, label: Label, body: Body<P>, head_length: u64, copied: bool) {
        let (weight, is_small) = (body.length() + OVERHEAD, body.length() <= limits::SMALL);
        let (withdrawn, finished, framed, written, on_tape) = Default::default();
        let mut message =
            Queued { label, body, head_length, copied, withdrawn, finished, framed, written, on_tape, weight: 0 };
        self.backlog.reweigh(&mut message, weight);
        self.messages.insert(id, message);
        if let Role::Request { call, .. } = label.role {
            self.requests.insert(call, id);
        }
        self.turns.add(Turn { id, is_small }, label);
    }

    /// Gives up a message's parts. Returns whether the peer is sure not to get it whole.
    pub fn withdraw(&mut self, id: MessageId) -> bool {
        let Some(message) = self.messages.get_mut(&id) else { return false };
        message.body.give_up_parts();
        if message.finished {
            return message.withdrawn || message.written < message.end();
        }
        message.withdrawn = true;
        self.backlog.reweigh(message, message.head_length + OVERHEAD);
        true
    }

    pub fn withdraw_expendable(&mut self) {
        let expendable = self.messages.iter().filter(|(_, message)| message.label.role == Role::Expendable);
        for id in expendable.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.withdraw(id);
        }
    }

    /// Withdraws the request of a call, unless all of it is on the tape. Returns whether it did.
    pub fn withdraw_request(&mut self, call: u64) -> bool {
        self.requests.get(&call).copied().is_some_and(|id| self.withdraw(id))
    }

    pub fn unwritten_of(&self, id: MessageId) -> u64 {
        self.messages.get(&id).map_or(0, |message| message.end() - message.written)
    }

    pub fn borrowed_tail(&self, id: MessageId) -> Option<Tail<P>> {
        let message = self.messages.get(&id)?;
        message.body.borrowed_tail(message.framed - message.on_tape)
    }

    pub fn replace_tail(&mut self, id: MessageId, copy: P) {
        if let Some(message) = self.messages.get_mut(&id) {
            message.body.replace_tail(copy);
            message.copied = false;
        }
    }

    pub fn refund(&mut self, window: WindowId, grant: Credit) {
        self.turns.refund(window, grant);
    }

    pub fn backlog(&self) -> u64 {
        self.backlog.all + self.tape.unwritten_size()
    }

    pub fn backlog_of(&self, window: WindowId) -> u64 {
        match window {
            WindowId::PEER => self.backlog() - self.backlog.of_windows,
            _ => self.backlog.windows.get(&window).copied().unwrap_or(0),
        }
    }

    pub fn unsent_replies(&self) -> u64 {
        self.backlog.replies
    }

    fn has_window(&self) -> bool {
        self.tape.unacknowledged_size() < limits::UNACKNOWLEDGED
    }

    /// An acknowledgement may pass a full window, or two ends that are both full would wait for each other.
    fn may_report(&self) -> bool {
        self.must_report && self.tape.unacknowledged_size() < 2 * limits::UNACKNOWLEDGED
    }

    pub fn wants_to_write(&self) -> bool {
        self.tape.unwritten_size() > 0 || (self.turns.any_ready() && self.has_window()) || self.may_report()
    }

    fn header(&mut self, kind: Kind, length: u64, id: MessageId) -> [u8; HEADER] {
        (self.reported, self.must_report) = (self.read, false);
        // Stream numbers only need to differ among the few messages that are open at once.
        Header { kind, length: length as usize, stream: id.0 as u32, read: self.read }.encode()
    }

    /// Puts enough frames on the tape for one write.
    pub fn stage(&mut self) {
        while self.turns.any_ready() && self.tape.unwritten_size() < BATCH && self.has_window() && self.add_frame() {}
        if self.may_report() && self.tape.unwritten_size() < BATCH && self.tape.reserve(HEADER) {
            let header = self.header(Kind::Ack, 0, MessageId(0));
            self.tape.copy(|bytes| bytes.extend_from_slice(&header));
        }
    }

    /// Returns whether any message could send one.
    fn add_frame(&mut self) -> bool {
        let may_go = |id: &MessageId| {
            let message = &self.messages[id];
            let opens = message.framed == 0 && message.next_frame_length() < message.end();
            self.open < limits::OPEN_MESSAGES || !opens
        };
        if !self.tape.reserve(HEADER) {
            return false;
        }
        let Some(id) = self.turns.take(may_go) else { return false };
        let message = self.messages.get_mut(&id).expect("a message with a turn is queued");
        // Without memory for the copy, it is read in place.
        message.copied = message.copied && self.tape.reserve(HEADER + message.next_frame_length() as usize);
        let (offset, length, withdrawn) = (message.framed, message.next_frame_length(), message.withdrawn);
        let last = offset + length == message.end();
        let header = self.header(if last && withdrawn { Kind::Withdraw } else { Kind::Data }, length, id);
        self.tape.copy(|bytes| bytes.extend_from_slice(&header));

        let message = self.messages.get_mut(&id).expect("a message with a turn is queued");
        message.framed += length;
        if message.copied {
            message.written = message.framed;
            self.tape.copy(|bytes| {
                let start = bytes.len();
                bytes.resize(start + length as usize, 0);
                message.body.read(offset, &mut bytes[start..]);
            });
        } else if length > 0 {
            message.on_tape += length;
            self.tape.add(Stretch { length, place: Some((id, offset)) });
        }
        if last {
            self.open -= usize::from(offset > 0);
            self.finish(id);
        } else {
            self.open += usize::from(offset == 0);
            self.turns.go_again(id);
        }
        true
    }

    fn finish(&mut self, id: MessageId) {
        let message = self.messages.get_mut(&id).expect("a message with a turn is queued");
        message.finished = true;
        self.backlog.reweigh(message, 0);
        self.turns.finish(&message.label);
        if let Role::Request { call, .. } = message.label.role {
            self.requests.remove(&call);
        }
        if message.on_tape == 0 {
            self.messages.remove(&id);
        }
    }

    /// Shows `each` the bytes to write next, until it breaks.
    pub fn unwritten<'s>(&'s self, mut each: impl FnMut(&'s [u8]) -> ControlFlow<()>) {
        let mut room = MOST_WRITTEN;
        for (stretch, copies) in self.tape.unwritten() {
            let mut left = stretch.length.min(room) as usize;
            room -= left as u64;
            let mut wanted = ControlFlow::Continue(());
            let mut show = |run: &'s [u8]| {
                let run = &run[..run.len().min(left)];
                left -= run.len();
                wanted = each(run);
                if left == 0 { ControlFlow::Break(()) } else { wanted }
            };
            let _ = match stretch.place {
                Some((id, offset)) => self.messages[&id].body.visit(offset, show),
                None => show(copies),
            };
            if wanted.is_break() || room == 0 {
                return;
            }
        }
    }

    /// Notes a write of `count` bytes, and gives the position after them.
    pub fn wrote(&mut self, count: usize) -> u64 {
        self.tape.advance(count as u64, |id, end| {
            let message = self.messages.get_mut(&id).expect("a message on the tape is kept");
            message.written = message.written.max(end);
        });
        self.tape.written()
    }

    pub fn acknowledge(&mut self, position: u64) -> Result<(), Violation> {
        self.tape.acknowledge(position, |id, length| {
            let message = self.messages.get_mut(&id).expect("a message on the tape is kept");
            message.on_tape -= length;
            if message.finished && message.on_tape == 0 {
                self.messages.remove(&id);
            }
        })
    }

    /// Writes from `position` on again.
    pub fn rewind(&mut self, position: u64) -> Result<(), Violation> {
        self.acknowledge(position)?;
        self.tape.rewind(position)
    }

    pub fn retained(&self) -> u64 {
        self.tape.unacknowledged_size() - self.tape.unwritten_size()
    }

    pub fn trim(&mut self) {
        self.tape.trim();
    }
}
