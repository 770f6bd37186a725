//! A file in this process's address space.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::fork;
use crate::pool::HUGE_PAGE;

pub(super) struct Mapping {
    pub start: NonNull<u8>,
    length: usize,
    /// Set if forked children do not get it.
    only_in: Option<u32>,
}

// SAFETY: a mapping gives out no access of its own.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `length` bytes of `file` for reading and writing, at an address that suits huge pages.
    pub fn new(file: impl AsFd, length: usize, sharing: MapFlags) -> io::Result<Self> {
        let length = length.next_multiple_of(page_size());
        let slack = if length >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, sharing | MapFlags::FIXED | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses an unused range. Only parts of that range are then replaced or unmapped.
        unsafe {
            let room = mm::mmap_anonymous(ptr::null_mut(), length + slack, ProtFlags::empty(), MapFlags::PRIVATE)?;
            let before = if slack > 0 { room.addr().next_multiple_of(HUGE_PAGE) - room.addr() } else { 0 };
            let start = room.byte_add(before);
            let _ = mm::munmap(room, before);
            let _ = mm::munmap(start.byte_add(length), slack - before);
            let mapping = Self { start: NonNull::new_unchecked(start.cast()), length, only_in: None };
            mm::mmap(start, length, access, flags, file, 0)?;
            Ok(mapping)
        }
    }

    /// Keeps it from the children that are forked from now on.
    pub fn unforked(mut self) -> io::Result<Self> {
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.length, Advice::LinuxDontFork) }?;
        self.only_in = Some(fork::count_forks());
        Ok(self)
    }

    /// Whether this is a forked child that has not got it.
    pub fn is_absent(&self) -> bool {
        self.only_in.is_some_and(|generation| generation != fork::generation())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // Such a child may have put another mapping in its place.
        if !self.is_absent() {
            // SAFETY: `new` mapped this range, and whatever points into it keeps this alive.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
        }
    }
}
