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
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, process};

use farcall_proto::share::Location;
use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, SealFlags};
use rustix::mm::MapFlags;
use rustix::param::page_size;

use super::mapping::Mapping;
use crate::fork::Private;
use crate::pool::HUGE_PAGE;

pub(super) const STAMP: usize = size_of::<u64>();
/// That of a file which holds no copy.
const NO_STAMP: u64 = 0;
/// These came with Linux 5.14 and 6.1. Without them a file only takes longer to fill and to map.
const MADV_POPULATE_WRITE: c_int = 23;
const MADV_COLLAPSE: c_int = 25;
/// Memory that must be left to the host.
const MARGIN: u64 = 64 << 20;

pub(super) struct File {
    pub descriptor: Private<OwnedFd>,
    mapping: Mapping,
    capacity: usize,
    location: Location,
    /// For each huge page's worth of it, whether it has its memory.
    reserved: Vec<AtomicBool>,
}

impl File {
    pub fn new(size: usize) -> io::Result<Self> {
        // Sixteen sizes to each doubling let it serve a snapshot that has grown a little.
        let step = page_size().max(1 << size.ilog2().saturating_sub(4));
        let capacity = size.checked_next_multiple_of(step).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let descriptor = Private::open(|| Ok(fs::memfd_create("farcall-snapshot", flags)?))?;
        fs::ftruncate(&descriptor, (capacity + STAMP) as u64)?;
        fs::fcntl_add_seals(&descriptor, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::new(&descriptor, capacity, MapFlags::SHARED)?.unforked()?;

        let status = fs::fstat(&descriptor)?;
        let (pid, number) = (process::id(), descriptor.as_raw_fd() as u32);
        let location = Location { pid, descriptor: number, file: (status.st_dev, status.st_ino), stamp: NO_STAMP };
        let reserved = (0..capacity.div_ceil(HUGE_PAGE)).map(|_| AtomicBool::new(false)).collect();
        let mut file = Self { descriptor, mapping, capacity, location, reserved };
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

    /// Whether it would hold `size` bytes without much waste.
    pub fn fits(&self, size: usize) -> bool {
        size <= self.capacity && self.capacity - size <= size / 8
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

    /// Takes the memory for `span`. A page that is refused only when it is first written would kill the process.
    pub fn reserve(&self, span: Range<usize>) -> io::Result<()> {
        let pages = span.start / HUGE_PAGE..span.end.div_ceil(HUGE_PAGE);
        if self.reserved[pages.clone()].iter().all(|reserved| reserved.load(Relaxed)) {
            return Ok(());
        }
        let span = pages.start * HUGE_PAGE..self.capacity.min(pages.end * HUGE_PAGE);
        check_available(span.len() as u64)?;
        let allocate = |start: usize, length: usize| {
            let allocate = || fs::fallocate(&self.descriptor, FallocateFlags::empty(), start as u64, length as u64);
            rustix::io::retry_on_intr(allocate)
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

/// Linux does not refuse a file's pages when it has none left, but kills a process.
fn check_available(size: u64) -> io::Result<()> {
    let account = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = |name| {
        let line = account.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<u64>().ok()
    };
    match kibibytes("MemAvailable:").zip(kibibytes("SwapFree:")) {
        Some((memory, swap)) if (memory + swap) << 10 < size + MARGIN => Err(io::ErrorKind::OutOfMemory.into()),
        _ => Ok(()),
    }
}
