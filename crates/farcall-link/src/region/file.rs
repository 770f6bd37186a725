//! The file behind a region, as its keeper has it.
//!
//! ```text
//! | capacity | stamp:u64 |
//! ```
//!
//! 1. Its size is sealed, so no mapping of it can fault.
//! 2. Each reader opens it anew, and maps it under a shared lock. That lock lasts as long as the mapping, in forked
//!    children too.
//! 3. The stamp changes only under the exclusive lock, and before other contents are written. So a reader that has its
//!    lock and finds the stamp that it was told has the right contents, for good.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, process};

use farcall_proto::share::Location;
use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, SealFlags};
use rustix::mm::MapFlags;
use rustix::param::page_size;

use super::mapping::Mapping;
use super::room;
use super::stock::Rhythm;
use crate::fork::Private;
use crate::pool::HUGE_PAGE;

pub(super) const STAMP: usize = size_of::<u64>();
/// That of a file which holds no copy.
const NO_STAMP: u64 = 0;
/// These came with Linux 5.14 and 6.1. Without them a file only takes longer to fill and to map.
const MADV_POPULATE_WRITE: c_int = 23;
const MADV_COLLAPSE: c_int = 25;
/// The system is asked for at least so much at a time, since asking takes as long as filling a huge page.
const LEAST_CLAIM: usize = 64 << 20;

/// Whether a file of this `capacity` holds `size` bytes without much waste.
pub(super) fn fits(capacity: usize, size: usize) -> bool {
    size <= capacity && capacity - size <= size / 8
}

pub(super) struct File {
    pub descriptor: Private<OwnedFd>,
    mapping: Mapping,
    capacity: usize,
    location: Location,
    /// For each huge page's worth of it, whether it has its memory.
    reserved: Vec<AtomicBool>,
    /// Bytes that the system was found to have for it, less those reserved since.
    claimed: AtomicUsize,
    has_failed: AtomicBool,
    pub rhythm: Rhythm,
}

impl File {
    pub fn new(size: usize) -> io::Result<Self> {
        // Sixteen sizes to each doubling let it serve a snapshot that has grown a little.
        let step = page_size().max(1 << size.ilog2().saturating_sub(4));
        let capacity = size.checked_next_multiple_of(step).ok_or(io::ErrorKind::OutOfMemory)?;
        if !room::allows_file((capacity + STAMP) as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let descriptor = Private::open(|| Ok(fs::memfd_create("farcall-snapshot", flags)?))?;
        fs::ftruncate(&descriptor, (capacity + STAMP) as u64)?;
        fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::new(&descriptor, capacity, MapFlags::SHARED)?.unforked()?;

        let status = fs::fstat(&descriptor)?;
        let (pid, number) = (process::id(), descriptor.as_raw_fd() as u32);
        let location = Location { pid, descriptor: number, file: (status.st_dev, status.st_ino), stamp: NO_STAMP };
        let reserved = (0..capacity.div_ceil(HUGE_PAGE)).map(|_| AtomicBool::new(false)).collect();
        let (claimed, has_failed, rhythm) = Default::default();
        let mut file = Self { descriptor, mapping, capacity, location, reserved, claimed, has_failed, rhythm };
        if file.renew() { Ok(file) } else { Err(io::Error::other("the file cannot be locked")) }
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start.as_ptr()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn location(&self) -> Location {
        self.location
    }

    pub fn is_inherited(&self) -> bool {
        self.mapping.is_absent()
    }

    /// Whether it has been refused memory. What it has should then go back at once.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    pub fn fail(&self, error: io::Error) -> io::Error {
        self.has_failed.store(true, Relaxed);
        error
    }

    /// Readies it for new contents, unless a reader maps it.
    pub fn renew(&mut self) -> bool {
        self.location.stamp = u64::from_le_bytes(crate::random()) | 1;
        self.stamp(self.location.stamp)
    }

    /// Turns readers away from now on, unless one maps it.
    pub fn retire(&self) -> bool {
        self.stamp(NO_STAMP)
    }

    fn stamp(&self, stamp: u64) -> bool {
        if fs::flock(&self.descriptor, FlockOperation::NonBlockingLockExclusive).is_err() {
            return false;
        }
        let written = rustix::io::pwrite(&self.descriptor, &stamp.to_le_bytes(), self.capacity as u64);
        fs::flock(&self.descriptor, FlockOperation::Unlock).is_ok() && written == Ok(STAMP)
    }

    /// Whether the system has the memory that `span` still lacks.
    pub fn claim(&self, span: &Range<usize>) -> bool {
        let lacking =
            self.reserved[pages_of(span)].iter().filter(|reserved| !reserved.load(Relaxed)).count() * HUGE_PAGE;
        if lacking <= self.claimed.load(Relaxed) {
            return true;
        }
        let wanted = lacking.max(LEAST_CLAIM.min(self.capacity));
        let has_memory = room::has_memory(wanted as u64);
        self.claimed.store(if has_memory { wanted } else { 0 }, Relaxed);
        has_memory
    }

    /// Takes the memory for `span`. A page that is refused only when it is first written would kill the process.
    pub fn reserve(&self, span: Range<usize>) -> io::Result<()> {
        let pages = pages_of(&span);
        if self.reserved[pages.clone()].iter().all(|reserved| reserved.load(Relaxed)) {
            return Ok(());
        }
        let span = pages.start * HUGE_PAGE..self.capacity.min(pages.end * HUGE_PAGE);
        let _ = self.claimed.fetch_update(Relaxed, Relaxed, |left| Some(left.saturating_sub(span.len())));
        let allocate = |start: usize, length: usize| {
            let allocate = || fs::fallocate(&self.descriptor, FallocateFlags::empty(), start as u64, length as u64);
            rustix::io::retry_on_intr(allocate).map_err(|error| self.fail(error.into()))
        };
        // Most systems give such a file huge pages in no other way. Each must have one small page to begin with.
        for start in span.clone().step_by(HUGE_PAGE) {
            allocate(start, 1)?;
        }
        self.advise(&span, MADV_COLLAPSE);
        allocate(span.start, span.len())?;
        self.advise(&span, MADV_POPULATE_WRITE);
        for reserved in &self.reserved[pages] {
            reserved.store(true, Relaxed);
        }
        Ok(())
    }

    fn advise(&self, span: &Range<usize>, advice: c_int) {
        // SAFETY: the span lies within the mapping, and neither advice changes its contents.
        unsafe { libc::madvise(self.start().add(span.start).cast(), span.len(), advice) };
    }
}

/// The huge pages in which `span` lies.
fn pages_of(span: &Range<usize>) -> Range<usize> {
    span.start / HUGE_PAGE..span.end.div_ceil(HUGE_PAGE)
}
