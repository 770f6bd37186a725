//! Keeps a forked child from holding its parent's connections open, which would hide the parent's death.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// One bit for each descriptor below Linux's default `fs.nr_open`. The fork handler can take no lock.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Changes in a forked child, and only there. Objects of another generation must not be used.
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Starts counting forks, and returns the present generation.
pub fn watch() -> u32 {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: `in_child` makes only async-signal-safe calls.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    generation()
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: each marked descriptor is owned by a `Private`. It is replaced rather than closed, so
    // that its owner still has a descriptor of its own to close.
    unsafe {
        let inert = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        for (index, word) in PRIVATE.iter().enumerate().take(WORDS_USED.load(Relaxed)) {
            let bits = word.swap(0, Relaxed);
            for fd in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * index as i32 + bit) {
                libc::dup2(inert, fd);
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
        libc::close(inert);
    }
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Private<T: AsFd>(T);

impl<T: AsFd> Private<T> {
    /// Marks `owner`'s descriptor.
    pub fn new(owner: T) -> Self {
        watch();
        let fd = owner.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            WORDS_USED.fetch_max(fd / 64 + 1, Relaxed);
            word.fetch_or(1 << (fd % 64), Relaxed);
        }
        Self(owner)
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        let fd = self.0.as_fd().as_raw_fd() as usize;
        if let Some(word) = PRIVATE.get(fd / 64) {
            word.fetch_and(!(1 << (fd % 64)), Relaxed);
        }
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
