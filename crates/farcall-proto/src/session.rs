//! All that passes between two incarnations. A link is one connection that serves it for a while.
//!
//! 1. Each direction is one stream of bytes, numbered from the session's start. When a link ends, the next
//!    goes on where the other end has read to. So nothing is lost, repeated or reordered.
//! 2. At most one link serves at a time. An end stops reading the old link before it says where it is.
//! 3. Bytes are kept until they are acknowledged, unless the link cannot be resumed. They are never
//!    copied for that, except the [`Tail`] of a large message whose sender moves on.
//! 4. Requests wait at the caller for credit. A callee starts none while its unsent replies exceed a limit.
//! 5. One message can be withdrawn or refused, and the session goes on. A breach of the protocol ends it.
//!
//! The reading half is a [`frame::Assembler`](crate::frame::Assembler), which stands apart so that one
//! thread can read a large message while another writes.

mod body;
mod input;
mod output;
mod phase;
mod tape;
mod turns;

use std::ops::ControlFlow;
use std::time::Duration;

use smallvec::SmallVec;

use crate::Violation;
use crate::credit::{Credit, WindowId};
use crate::frame::Progress;
pub use body::{Bytes, Tail};
use input::Input;
use output::Output;
use phase::Contact;
pub use phase::{Bookmark, Declined, Due, LinkId, Phase, Reach};

/// After reading this much, an end acknowledges even if it has nothing to send.
const ACKNOWLEDGE_EVERY: u64 = 1 << 20;

/// How long a session bears silence, and how much it queues.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// How long a peer on another host may be silent.
    pub patience: Duration,
    /// Bytes of unsent replies above which none of the peer's calls starts.
    pub reply_limit: u64,
}

/// Names a large message while the session reads it in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(u64);

/// What the session must know of an outgoing message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// The window that it pays in, if it pays.
    pub window: WindowId,
    /// Messages of one window and lane arrive in order. Lane 0 has no order.
    pub lane: u32,
    /// What it is.
    pub role: Role,
}

/// What an outgoing message is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It begins a call.
    Request {
        /// The call's number.
        call: u64,
        /// The credit that it waits for, if any.
        cost: Option<Credit>,
    },
    /// It is, or belongs to, an answer.
    Reply,
    /// Its receiver can do without it, so it is withdrawn when the session [rests](Session::rest).
    Expendable,
    /// Anything else.
    #[default]
    Other,
}

impl Label {
    fn cost(&self) -> Option<Credit> {
        if let Role::Request { cost, .. } = self.role { cost } else { None }
    }
}

/// What became of a message that was pushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    /// Its parts are no longer needed.
    Copied,
    /// It is read in place, until [`Session::borrowed_tail`] gives nothing.
    Lent(MessageId),
    /// There was no memory to copy it, so only its head will arrive.
    Withdrawn,
}

/// Whether one of the peer's calls may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// It may.
    Now,
    /// Not until [`Session::take_room`] says so.
    Later,
    /// Its caller has cancelled it.
    Never,
}

/// One end of a session. `P` is a part of an outgoing message.
pub struct Session<P> {
    contact: Contact,
    output: Output<P>,
    input: Input,
    reply_limit: u64,
    /// Whether a call has been told to start later.
    holds_calls: bool,
    /// Bytes read, up to the last that was part of a message.
    read_of_messages: u64,
}

/// Links.
impl<P: Bytes> Session<P> {
    /// A session with no link. Exactly one of its ends `wins_ties`.
    pub fn new(wins_ties: bool, terms: Terms) -> Self {
        Self {
            contact: Contact::new(wins_ties, terms.patience),
            output: Output::default(),
            input: Input::default(),
            reply_limit: terms.reply_limit,
            holds_calls: false,
            read_of_messages: 0,
        }
    }

    /// Where the session stands.
    pub fn phase(&self) -> Phase {
        self.contact.phase
    }

    /// Whether it has ever had a link.
    pub fn has_linked(&self) -> bool {
        self.contact.has_linked()
    }

    /// Whether it has lost its link, and a dial has failed since.
    pub fn is_cut_off(&self) -> bool {
        self.contact.is_cut_off()
    }

    /// Asks for a link, if it has gone without. Returns whether that is news.
    pub fn seek(&mut self) -> bool {
        let idle = self.contact.phase == Phase::Idle;
        if idle {
            self.contact.phase = Phase::Seeking;
        }
        idle
    }

    /// As the dialer: offers to go on from `read`, unless no link is needed. No link may be read until the
    /// offer is [concluded](Self::conclude) or [retracted](Self::retract).
    pub fn offer(&mut self, read: u64) -> Option<Bookmark> {
        self.contact.offer(read)
    }

    /// Notes that an offer was declined, or that its connection failed.
    pub fn retract(&mut self, offer: &Bookmark) {
        if self.contact.is_offering(offer) {
            self.contact.phase = Phase::Seeking;
        }
    }

    /// Takes the answer to an offer. Gives the new link, unless another has come first.
    pub fn conclude(
        &mut self,
        offer: &Bookmark,
        answer: &Bookmark,
        resumable: bool,
    ) -> Result<Option<LinkId>, Violation> {
        if !self.contact.is_offering(offer) {
            return Ok(None);
        }
        self.contact.reach = Reach::Reached;
        self.begin_link(answer, resumable).map(Some)
    }

    /// As the acceptor: takes an offer, and gives the new link and the answer. The old link must not be read
    /// beyond `read`, and the new one is written only after the answer.
    pub fn accept(
        &mut self,
        offer: &Bookmark,
        read: u64,
        resumable: bool,
    ) -> Result<Result<(LinkId, Bookmark), Declined>, Violation> {
        match self.contact.consider(offer, read) {
            Ok(answer) => Ok(Ok((self.begin_link(offer, resumable)?, answer))),
            Err(declined) => Ok(Err(declined)),
        }
    }

    fn begin_link(&mut self, theirs: &Bookmark, resumable: bool) -> Result<LinkId, Violation> {
        self.output.rewind(theirs.read)?;
        // The peer has been counting silence.
        self.output.must_report |= self.has_linked();
        Ok(self.contact.link(theirs, resumable))
    }

    /// Notes that a link has closed or failed.
    pub fn link_ended(&mut self, link: LinkId) -> Due {
        self.contact.link_ended(link)
    }

    /// Notes that a dial failed. `refused` says that nobody listens at the peer's address, or another worker.
    pub fn dial_failed(&mut self, refused: bool) -> Due {
        self.contact.dial_failed(refused)
    }

    /// What is known of the peer's address.
    pub fn reach(&self) -> Reach {
        self.contact.reach
    }

    /// Notes what has been learned of the peer's address, if nothing was known.
    pub fn learn_reach(&mut self, reach: Reach) {
        if self.contact.reach == Reach::Untried {
            self.contact.reach = reach;
        }
    }

    /// Does not hold the present silence against the peer, since a shortage explains it.
    pub fn excuse_silence(&mut self) {
        self.contact.heard = true;
    }

    /// How often a session with a peer on another host must [`tick`](Self::tick).
    pub fn heartbeat_interval(&self) -> Duration {
        self.contact.heartbeat_interval()
    }

    /// Lets `step` pass. Silence counts only against a peer that is `afar`: on one host a death always shows.
    pub fn tick(&mut self, step: Duration, afar: bool) -> Due {
        self.output.trim();
        if let Phase::Linked { resumable, .. } = self.contact.phase {
            self.output.must_report |= afar || (resumable && self.output.reported < self.read_of_messages);
        }
        self.contact.tick(step, afar)
    }

    /// Instead of giving up a peer that is not needed: goes without a link until one is [sought](Self::seek) or
    /// offered, and withdraws what is [expendable](Role::Expendable). The present link must be closed.
    pub fn rest(&mut self) {
        self.contact.rest();
        self.output.withdraw_expendable();
    }

    /// Ends the session. Gives what it had queued, for the caller to drop.
    pub fn end(&mut self) -> impl Sized + use<P> {
        self.contact.phase = Phase::Ended;
        std::mem::take(&mut self.output)
    }
}

/// Sending.
impl<P: Bytes> Session<P> {
    /// Queues a message: `head`, then `parts`, which are taken only if it is lent.
    pub fn push(&mut self, head: Vec<u8>, parts: &mut SmallVec<[P; 2]>, label: Label) -> Pushed {
        if self.contact.phase == Phase::Ended { Pushed::Copied } else { self.output.push(head, parts, label) }
    }

    /// Bytes of a lent message that have never been written.
    pub fn unwritten_of(&self, message: MessageId) -> u64 {
        self.output.unwritten_of(message)
    }

    /// The sender's memory that a lent message may still need.
    pub fn borrowed_tail(&self, message: MessageId) -> Option<Tail<P>> {
        self.output.borrowed_tail(message)
    }

    /// Frees a sender's memory by taking a copy of a tail of it.
    pub fn replace_tail(&mut self, message: MessageId, copy: P) {
        self.output.replace_tail(message, copy);
    }

    /// Frees a sender's memory by giving the message up. Returns whether the peer is sure to find it withdrawn.
    /// Otherwise all of it has been written, and that happens only if some must be written again.
    pub fn withdraw(&mut self, message: MessageId) -> bool {
        self.output.withdraw(message)
    }

    /// Withdraws the request of a cancelled call, if it has not gone. Otherwise returns false, and a
    /// cancellation that is pushed now arrives after it.
    pub fn withdraw_request(&mut self, call: u64) -> bool {
        self.output.withdraw_request(call)
    }

    /// Takes back credit that the peer has granted.
    pub fn refund(&mut self, window: WindowId, grant: Credit) {
        self.output.refund(window, grant);
    }

    /// Bytes that have not been written, with some overhead for each queued message.
    pub fn backlog(&self) -> u64 {
        self.output.backlog()
    }

    /// The part of the backlog that belongs to one window. All that pays in none counts for the peer's.
    pub fn backlog_of(&self, window: WindowId) -> u64 {
        self.output.backlog_of(window)
    }

    /// Bytes that have been written, and are kept in case they must be written again.
    pub fn retained(&self) -> u64 {
        self.output.retained()
    }

    /// Whether there is a link, and bytes are ready for it. Requests that wait for credit are not.
    pub fn wants_to_write(&self) -> bool {
        matches!(self.contact.phase, Phase::Linked { .. }) && self.output.wants_to_write()
    }

    /// Shows `each` the bytes to write to the present link next, until it breaks: at most about a frame.
    pub fn to_write<'s>(&'s mut self, each: impl FnMut(&'s [u8]) -> ControlFlow<()>) {
        if let Phase::Linked { .. } = self.contact.phase {
            self.output.stage();
            self.output.unwritten(each);
        }
    }

    /// Notes that the link took `count` of the bytes just shown.
    pub fn wrote(&mut self, count: usize) {
        let position = self.output.wrote(count);
        if let Phase::Linked { resumable: false, .. } = self.contact.phase {
            self.output.acknowledge(position).expect("those bytes have been written");
        }
    }
}

/// Receiving.
impl<P: Bytes> Session<P> {
    /// Notes that the reading half has come further.
    pub fn note_progress(&mut self, progress: Progress) -> Result<(), Violation> {
        let Phase::Linked { resumable, .. } = self.contact.phase else { return Ok(()) };
        self.contact.heard = true;
        (self.output.read, self.read_of_messages) = (progress.read, progress.read_of_messages);
        self.output.must_report |= resumable && progress.read - self.output.reported >= ACKNOWLEDGE_EVERY;
        self.output.acknowledge(progress.acknowledged)
    }

    /// Has what was read acknowledged, even if there is nothing to send.
    pub fn acknowledge(&mut self) {
        self.output.must_report |= matches!(self.contact.phase, Phase::Linked { resumable: true, .. });
    }

    /// Opens one of the peer's calls. Fails if the caller has ignored its window.
    pub fn open_call(&mut self, call: u64, charge: Option<(WindowId, Credit)>) -> Result<(), Violation> {
        self.input.arrive(call, charge)
    }

    /// Marks one of the peer's calls as cancelled. Returns whether it was open and not yet marked.
    pub fn cancel_call(&mut self, call: u64) -> bool {
        self.input.cancel(call)
    }

    /// Whether one of the peer's calls has arrived and is not yet being answered.
    pub fn is_open(&self, call: u64) -> bool {
        self.input.is_open(call)
    }

    /// Whether an open call has been cancelled.
    pub fn is_cancelled(&self, call: u64) -> bool {
        self.input.is_cancelled(call)
    }

    /// Decides on an open call whose turn has come.
    pub fn may_start(&mut self, call: u64) -> Start {
        if self.is_cancelled(call) {
            Start::Never
        } else if self.output.unsent_replies() > self.reply_limit {
            self.holds_calls = true;
            Start::Later
        } else {
            Start::Now
        }
    }

    /// Returns true, once, when the calls that were told to start later may ask again.
    pub fn take_room(&mut self) -> bool {
        let room = self.holds_calls && self.output.unsent_replies() <= self.reply_limit;
        self.holds_calls &= !room;
        room
    }

    /// Stops counting an open call against its window. Gives a grant to send when one is due.
    pub fn release_credit(&mut self, call: u64) -> Option<(WindowId, Credit)> {
        self.input.release(call)
    }

    /// Forgets a call that has released its credit, and is being answered.
    pub fn close_call(&mut self, call: u64) {
        self.input.close(call);
    }
}
