//! A [`Session`], and the stream that it writes to for now.
//!
//! A large message is read in place. Its sender holds a [`Ticket`] until the session needs none of that memory.

use std::io::{self, IoSlice};
use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;

use farcall_proto::session::{Label, LinkId, MessageId, Phase, Pushed, Session, Terms};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::transport::Stream;
use crate::{Part, Pool};

const MOST_SLICES: usize = 128;

struct State {
    session: Session<Part<'static>>,
    stream: Option<(LinkId, Arc<dyn Stream>)>,
    /// Whether the stream holds bytes back.
    unflushed: bool,
}

impl State {
    /// Whether there is a stream, and the session still counts on its link.
    fn is_attached(&self) -> bool {
        let Phase::Linked { link, .. } = self.session.phase() else { return false };
        self.stream.as_ref().is_some_and(|(attached, _)| *attached == link)
    }

    /// Makes one write. Returns whether the stream took anything.
    fn write(&mut self) -> io::Result<bool> {
        let Some((_, stream)) = self.stream.as_ref().filter(|_| self.is_attached()) else { return Ok(false) };
        let mut slices = SmallVec::<[_; 8]>::new();
        self.session.to_write(|run| {
            slices.push(IoSlice::new(run));
            if slices.len() == MOST_SLICES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let count = if slices.is_empty() { 0 } else { unless_blocked(stream.write(&slices))?.unwrap_or(0) };
        drop(slices);
        self.session.wrote(count);
        self.unflushed = unless_blocked(stream.flush())?.is_none();
        Ok(count > 0)
    }

    fn wants_to_write(&self) -> bool {
        self.is_attached() && (self.session.wants_to_write() || self.unflushed)
    }
}

fn unless_blocked<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => Ok(None),
        other => other.map(Some),
    }
}

/// What came of one write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pumped {
    /// The stream took something.
    pub wrote: bool,
    /// More is ready for it.
    pub more: bool,
    /// The peer's calls that were told to start later may ask again.
    pub room: bool,
}

/// There was no memory to copy so many bytes of a message. The peer finds it withdrawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Withdrawn(pub u64);

/// The messages on their way to one peer. Any thread may push to it and pump it.
pub struct Outbox(Mutex<State>);

impl Outbox {
    /// An outbox with a new [`Session`] and no stream.
    pub fn new(wins_ties: bool, terms: Terms) -> Self {
        Self(Mutex::new(State { session: Session::new(wins_ties, terms), stream: None, unflushed: false }))
    }

    /// Locks the session. Messages go in only by [`push`](Self::push).
    pub fn session(&self) -> MappedMutexGuard<'_, Session<Part<'static>>> {
        MutexGuard::map(self.0.lock(), |state| &mut state.session)
    }

    /// Writes to `stream` for as long as `link` serves the session.
    pub fn attach(&self, link: LinkId, stream: Arc<dyn Stream>) {
        let mut state = self.0.lock();
        (state.stream, state.unflushed) = (Some((link, stream)), false);
    }

    /// Lets go of the stream.
    pub fn detach(&self) {
        let mut state = self.0.lock();
        (state.stream, state.unflushed) = (None, false);
    }

    /// Queues a message: `head`, then `parts`. A ticket means that it still borrows from them.
    ///
    /// # Safety
    ///
    /// The ticket must be dropped or released, not leaked.
    pub unsafe fn push<'a>(
        &'a self,
        head: Vec<u8>,
        parts: SmallVec<[Part<'a>; 2]>,
        label: Label,
        pool: &'a Pool,
    ) -> Result<Option<Ticket<'a>>, Withdrawn> {
        // SAFETY: the session keeps the parts only if it says that they are lent, and then the ticket takes
        // them back before their lifetime ends.
        let mut parts = parts.into_iter().map(|part| unsafe { part.unbound() }).collect();
        let pushed = self.0.lock().session.push(head, &mut parts, label);
        match pushed {
            Pushed::Copied => Ok(None),
            Pushed::Lent(message) => Ok(Some(Ticket { outbox: self, pool, message, parts: PhantomData })),
            Pushed::Withdrawn => Err(Withdrawn(parts.iter().map(Part::size).sum())),
        }
    }

    /// Queues a message that has no parts, no lane and no cost.
    pub fn push_control(&self, head: Vec<u8>) {
        self.0.lock().session.push(head, &mut SmallVec::new(), Label::default());
    }

    /// Makes one write, of at most about a frame. A stream that fails is closed and let go, and what it
    /// had brought can still be read.
    pub fn pump(&self) -> io::Result<Pumped> {
        let mut state = self.0.lock();
        match state.write() {
            Ok(wrote) => Ok(Pumped { wrote, more: state.wants_to_write(), room: state.session.take_room() }),
            Err(error) => {
                if let Some((_, stream)) = state.stream.take() {
                    stream.close();
                }
                Err(error)
            }
        }
    }

    /// Whether there is a stream, and bytes are ready for it. Requests that wait for credit are not.
    pub fn wants_to_write(&self) -> bool {
        self.0.lock().wants_to_write()
    }

    /// Bytes that have not been written, with some overhead for each message.
    pub fn backlog(&self) -> u64 {
        let state = self.0.lock();
        state.session.backlog() + u64::from(state.unflushed)
    }
}

/// A queued message that borrows its sender's memory. Dropping the ticket [releases](Self::release) it.
pub struct Ticket<'a> {
    outbox: &'a Outbox,
    pool: &'a Pool,
    message: MessageId,
    parts: PhantomData<Part<'a>>,
}

impl Ticket<'_> {
    /// Bytes of the message that have not been written.
    pub fn left(&self) -> u64 {
        self.outbox.session().unwritten_of(self.message)
    }

    /// Copies what the session may still need, so that the sender has its memory back.
    pub fn release(self) -> Result<(), Withdrawn> {
        std::mem::ManuallyDrop::new(self).give_back()
    }

    fn give_back(&self) -> Result<(), Withdrawn> {
        let Some(tail) = self.outbox.session().borrowed_tail(self.message) else { return Ok(()) };
        // The copy is made without the lock, so that other messages, and this one, keep flowing.
        let Some(mut copy) = self.pool.take(tail.size() as usize) else {
            let is_certain = self.outbox.session().withdraw(self.message);
            return if is_certain { Err(Withdrawn(tail.size())) } else { Ok(()) };
        };
        tail.copy_to(&mut copy);
        self.outbox.session().replace_tail(self.message, Part::owned(copy));
        Ok(())
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let _peer_is_told = self.give_back();
    }
}
