//! Keeps a forked child from holding its parent's connections open, which would hide the parent's death.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::{io, thread};

/// One bit for each descriptor below Linux's default `fs.nr_open`. The fork handler can take no lock.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// How many threads are between opening or closing a descriptor and changing its bit, or `FORKING`.
static GATE: AtomicU32 = AtomicU32::new(0);
const FORKING: u32 = u32::MAX;

/// Changes in a forked child, and only there. Objects of another generation must not be used.
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Starts counting forks, and returns the present generation.
pub fn count_forks() -> u32 {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handlers make only async-signal-safe calls.
        unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(in_child)) };
    });
    generation()
}

/// Holds off forks while it lives, so that no child sees half of a change. Its holder must not wait.
pub struct NoFork(());

impl NoFork {
    /// Waits for a fork that is under way.
    pub fn begin() -> Self {
        count_forks();
        while GATE.fetch_update(Acquire, Relaxed, |count| (count != FORKING).then(|| count + 1)).is_err() {
            thread::yield_now();
        }
        Self(())
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        // Pairs with the acquire in `close_gate`.
        GATE.fetch_sub(1, Release);
    }
}

extern "C" fn close_gate() {
    while GATE.compare_exchange(0, FORKING, Acquire, Relaxed).is_err() {
        thread::yield_now();
    }
}

extern "C" fn open_gate() {
    GATE.store(0, Release);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    for (index, word) in PRIVATE.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
        let bits = word.swap(0, Relaxed);
        for fd in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * index as i32 + bit) {
            // SAFETY: the child has one thread, and `fd` is owned by a `Private`. It is replaced, so that
            // its owner still has a descriptor to close. Closing comes first, since the table may be full.
            unsafe {
                libc::close(fd);
                let inert = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                if inert != fd {
                    libc::dup2(inert, fd);
                    libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                    libc::close(inert);
                }
            }
        }
    }
    open_gate();
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Private<T: AsFd>(ManuallyDrop<T>);

impl<T: AsFd> Private<T> {
    /// Marks `owner`'s descriptor. A child that was forked since it was opened has kept it.
    pub fn new(owner: T) -> Self {
        count_forks();
        let fd = owner.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            WORDS_USED.fetch_max(fd / 64 + 1, Relaxed);
            word.fetch_or(1 << (fd % 64), Relaxed);
        }
        Self(ManuallyDrop::new(owner))
    }

    /// Opens and marks a descriptor with no fork in between. `open` must not wait.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let _no_fork = NoFork::begin();
        open().map(Self::new)
    }
}

/// A connected pair of Unix sockets that no child keeps.
pub(crate) fn socket_pair() -> io::Result<(Private<UnixStream>, Private<UnixStream>)> {
    let _no_fork = NoFork::begin();
    UnixStream::pair().map(|(one, other)| (Private::new(one), Private::new(other)))
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        let _no_fork = NoFork::begin();
        let fd = self.0.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            word.fetch_and(!(1 << (fd % 64)), Relaxed);
        }
        // SAFETY: the owner is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
