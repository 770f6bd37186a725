//! The memory of one connection.
//!
//! ```text
//! | header 0, header 1 (one page) | ring 0 | ring 1 |
//! ```

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::ring::{Header, Memory};
use crate::fork;

const RING: usize = 1 << 20;
const HEADERS: usize = 4096;
const SIZE: usize = HEADERS + 2 * RING;

pub struct Segment {
    start: *mut u8,
    generation: u32,
}

// SAFETY: the mapping is reached only through atomics and the ring's protocol.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    pub fn create() -> io::Result<OwnedFd> {
        let memory = fs::memfd_create("farcall", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&memory, SIZE as u64)?;
        fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(memory)
    }

    pub fn open(memory: impl AsFd) -> io::Result<Arc<Self>> {
        // Memory that the peer could shrink would let it kill this process with SIGBUS.
        if !fs::fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK) || fs::fstat(&memory)?.st_size != SIZE as i64 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the peer's shared memory is unsealed or of another size",
            ));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an unused address, and the advice concerns only forked children.
        unsafe {
            let start = mm::mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, &memory, 0)?;
            let segment = Self { start: start.cast(), generation: fork::count_forks() };
            mm::madvise(start, SIZE, Advice::LinuxDontFork)?;
            Ok(Arc::new(segment))
        }
    }

    pub fn half(self: &Arc<Self>, side: usize) -> Half {
        assert!(side < 2);
        Half { segment: self.clone(), side }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // A forked child has no such mapping, and may have put another in its place.
        if self.generation == fork::generation() {
            // SAFETY: `open` mapped this range, and no half is left.
            let _ = unsafe { mm::munmap(self.start.cast(), SIZE) };
        }
    }
}

/// One direction's header and ring.
pub struct Half {
    segment: Arc<Segment>,
    side: usize,
}

impl Half {
    fn at(&self, offset: usize) -> *mut u8 {
        self.segment.start.wrapping_add(HEADERS + self.side * RING + offset)
    }
}

impl Memory for Half {
    const CAPACITY: usize = RING;

    fn header(&self) -> &Header {
        // SAFETY: both headers fit in the first page, and any bytes are a valid header of atomics.
        unsafe { &*self.segment.start.cast::<Header>().add(self.side) }
    }

    fn copy_in(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= RING);
        // SAFETY: the range is within the ring, to which no reference ever exists.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(at), bytes.len()) }
    }

    fn copy_out(&self, at: usize, target: &mut [u8]) {
        assert!(at + target.len() <= RING);
        // SAFETY: as for `copy_in`. A peer that breaks the protocol changes only which bytes are
        // copied, and they are parsed from the copy.
        unsafe { ptr::copy_nonoverlapping(self.at(at), target.as_mut_ptr(), target.len()) }
    }
}
