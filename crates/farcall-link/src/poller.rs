//! Waiting on many streams.
//!
//! Streams are registered with an inner epoll, which any thread may ask without waiting. Idle threads
//! sleep on an outer one, the bell, which holds the inner as a one-shot. So while the bell is armed an
//! event wakes exactly one thread, and while it is not, an event wakes nobody.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::fork::Private;

const STREAMS: EventData = EventData::new_u64(0);
const SUMMONS: EventData = EventData::new_u64(1);

/// Why [`Poller::sleep`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakening {
    /// A stream is ready. The bell is no longer armed.
    Rang,
    /// [`Poller::summon`] was called.
    Summoned,
    /// The time passed, or a signal came.
    Nothing,
}

/// What a descriptor is reported for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Interest {
    pub input: bool,
    pub room: bool,
}

impl Interest {
    pub const NONE: Self = Self { input: false, room: false };

    fn flags(self) -> EventFlags {
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, self.input);
        flags.set(EventFlags::OUT, self.room);
        flags
    }
}

/// The readiness of an agent's streams.
pub struct Poller {
    streams: Private<OwnedFd>,
    bell: Private<OwnedFd>,
    summons: Private<OwnedFd>,
    interruptions: Private<OwnedFd>,
}

pub(crate) fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(1 << 20) as _, tv_nsec: duration.subsec_nanos() as _ }
}

impl Poller {
    /// A poller with no streams, whose bell is not armed.
    pub fn new() -> io::Result<Self> {
        let epoll = || epoll::create(CreateFlags::CLOEXEC).map(Private::new);
        let counter = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Private::new);
        let poller = Self { streams: epoll()?, bell: epoll()?, summons: counter()?, interruptions: counter()? };
        epoll::add(&poller.bell, &poller.streams, STREAMS, EventFlags::ONESHOT)?;
        epoll::add(&poller.bell, &poller.summons, SUMMONS, EventFlags::IN | EventFlags::ET)?;
        Ok(poller)
    }

    /// Reports `token` while `fd` is readable.
    pub fn add(&self, fd: BorrowedFd<'_>, token: u64) -> io::Result<()> {
        self.add_for(fd, token, Interest { input: true, room: false })
    }

    pub(crate) fn add_for(&self, fd: BorrowedFd<'_>, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.streams, fd, EventData::new_u64(token), interest.flags())?)
    }

    /// Sets whether `token` is also reported while `fd` is writable. Does nothing once it is removed.
    pub fn report_writable(&self, fd: BorrowedFd<'_>, token: u64, report: bool) {
        self.change(fd, token, Interest { input: true, room: report });
    }

    pub(crate) fn change(&self, fd: BorrowedFd<'_>, token: u64, interest: Interest) {
        let _ = epoll::modify(&self.streams, fd, EventData::new_u64(token), interest.flags());
    }

    /// Stops reporting `fd`.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.streams, fd);
    }

    /// Shows `each` the token of every ready stream, and whether it was reported writable. Never waits.
    pub fn ready(&self, mut each: impl FnMut(u64, bool)) {
        let mut space = [MaybeUninit::uninit(); 32];
        if let Ok((events, _)) = epoll::wait(&self.streams, &mut space, Some(&Timespec::default())) {
            events.iter().for_each(|event| each({ event.data }.u64(), { event.flags }.contains(EventFlags::OUT)));
        }
    }

    /// Sets whether a ready stream wakes a sleeper.
    pub fn arm(&self, armed: bool) {
        let flags = if armed { EventFlags::IN | EventFlags::ONESHOT } else { EventFlags::ONESHOT };
        let _ = epoll::modify(&self.bell, &self.streams, STREAMS, flags);
    }

    /// Sleeps on the bell. The thread that came last is woken first, while its cache is warm.
    pub fn sleep(&self, limit: Duration) -> Wakening {
        let mut space = [MaybeUninit::uninit(); 1];
        match epoll::wait(&self.bell, &mut space, Some(&timespec(limit))) {
            Ok(([event], _)) if { event.data }.u64() == STREAMS.u64() => Wakening::Rang,
            Ok(([_], _)) => Wakening::Summoned,
            _ => Wakening::Nothing,
        }
    }

    /// Wakes one sleeper, or the next to sleep. Summonses that nobody has answered yet merge.
    pub fn summon(&self) {
        let _ = rustix::io::write(&self.summons, &1u64.to_ne_bytes());
    }

    /// Sleeps until a stream is ready or [`interrupt`](Self::interrupt) is called. For one thread at a time.
    pub fn await_stream(&self, limit: Duration) {
        let mut fds = [PollFd::new(&self.streams, PollFlags::IN), PollFd::new(&self.interruptions, PollFlags::IN)];
        if poll(&mut fds, Some(&timespec(limit))).is_ok() && !fds[1].revents().is_empty() {
            let _ = rustix::io::read(&self.interruptions, &mut [0; 8]);
        }
    }

    /// Ends the present or the next [`await_stream`](Self::await_stream).
    pub fn interrupt(&self) {
        let _ = rustix::io::write(&self.interruptions, &1u64.to_ne_bytes());
    }
}
