//! Blocking reads and writes on a stream, for handshakes.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use super::Stream;
use crate::poller::timespec;

fn wait(fds: &mut [PollFd<'_>], limit: Duration) -> io::Result<()> {
    match poll(fds, Some(&timespec(limit))) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Waits at most `limit` for one of `fds` to be readable. May return early.
pub fn wait_readable<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>, limit: Duration) -> io::Result<()> {
    wait(&mut fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect::<Vec<_>>(), limit)
}

/// A stream whose reads and writes wait, and fail with `TimedOut` after a deadline.
pub struct Blocking<'a> {
    /// The stream, which nobody else may be using.
    pub stream: &'a dyn Stream,
    /// When to give up.
    pub deadline: Instant,
}

impl Blocking<'_> {
    fn retry<T>(&self, writing: bool, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt() {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                done => return done,
            }
            let left = self.deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let mut events = PollFlags::IN;
            if self.stream.in_memory() {
                if self.stream.arm(writing) {
                    continue;
                }
            } else if writing && !self.stream.is_opening() {
                events = PollFlags::OUT;
            } else if !writing && self.stream.arm(false) {
                continue;
            } else if self.stream.flush().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                // The peer may say nothing until it has what the stream holds back.
                events |= PollFlags::OUT;
            }
            wait(&mut [PollFd::from_borrowed_fd(self.stream.fd(), events)], left)?;
            self.stream.signalled();
        }
    }
}

impl Read for Blocking<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.retry(false, || self.stream.read(target))
    }
}

impl Write for Blocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(true, || self.stream.write(&[IoSlice::new(bytes)]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.retry(true, || self.stream.flush())
    }
}
