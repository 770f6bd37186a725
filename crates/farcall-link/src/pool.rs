//! Memory for what arrives. Filling 64 MiB takes 6 ms in reused pages and 41 ms in fresh small ones.
//!
//! 1. A buffer owns its memory, and may outlive the pool's agent.
//! 2. The pool keeps at most [`CAPACITY`] bytes that nobody uses, and [`Pool::trim`] returns idle ones.
//! 3. Taking and returning never wait long for the pool's lock: a forked child may find it held for good.

use std::alloc::{self, Layout};
use std::hint;
use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use farcall_proto::frame::Memory;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Buffer;

const CAPACITY: usize = 2 << 30;
/// Up to this size the allocator's own thread cache is faster than the pool.
const SMALL: usize = 512;
/// From this size memory is mapped, so that untouched pages cost nothing and trimming returns them.
const MAPPED: usize = 64 << 10;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// Decoding a head takes at most about so many times its size.
const HEAD_GROWTH: usize = 32;

/// Zeroed or previously filled memory, aligned for any element type.
pub(crate) struct Chunk {
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: a chunk is the only owner of its memory.
unsafe impl Send for Chunk {}
// SAFETY: a shared chunk gives out no access of its own.
unsafe impl Sync for Chunk {}

impl Chunk {
    /// Its start and size. An empty one has a byte, as its [`layout`](Self::layout) does.
    pub fn into_parts(self) -> (NonNull<u8>, NonZero<usize>) {
        let chunk = ManuallyDrop::new(self);
        (chunk.start, NonZero::new(chunk.size).unwrap_or(NonZero::<usize>::MIN))
    }

    /// # Safety
    ///
    /// They must come from [`into_parts`](Self::into_parts), and be given only once.
    pub unsafe fn from_parts(start: NonNull<u8>, size: NonZero<usize>) -> Self {
        Self { start, size: size.get() }
    }

    /// torch aligns its own tensors to 64 bytes; 16 serves every element type, and is malloc's fast path.
    fn layout(size: usize) -> Layout {
        Layout::from_size_align(size.max(1), if size <= SMALL { 16 } else { 64 }).expect("the size is below MAPPED")
    }

    fn new(size: usize) -> Option<Self> {
        if size < MAPPED {
            // SAFETY: the layout's size is not zero.
            let start = NonNull::new(unsafe { alloc::alloc(Self::layout(size)) })?;
            // The compiler would join the two steps into `calloc`, which does without the allocator's thread cache.
            // SAFETY: these bytes were just allocated.
            unsafe { hint::black_box(start).write_bytes(0, size) };
            return Some(Self { start, size });
        }
        // Only an aligned range can have huge pages, and Linux aligns only some lengths. So more is mapped, and cut.
        let slack = if size >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses an unused address.
        let mapped =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), size.checked_add(slack)?, access, MapFlags::PRIVATE) };
        let mut start = mapped.ok()?;
        if slack > 0 {
            let before = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
            // SAFETY: the ranges were just mapped, such a size is a whole number of pages, and the advice changes
            // no contents.
            unsafe {
                let _ = mm::munmap(start, before);
                start = start.byte_add(before);
                let _ = mm::munmap(start.byte_add(size), slack - before);
                #[cfg(target_os = "linux")]
                let _ = mm::madvise(start, size, mm::Advice::LinuxHugepage);
            }
        }
        NonNull::new(start.cast()).map(|start| Self { start, size })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: `new` made this memory in the same way, and nothing borrows it.
        unsafe {
            if self.size < MAPPED {
                alloc::dealloc(self.start.as_ptr(), Self::layout(self.size));
            } else {
                let _ = mm::munmap(self.start.as_ptr().cast(), self.size);
            }
        }
    }
}

#[derive(Default)]
struct Shelf {
    chunks: Vec<Chunk>,
    /// The fewest chunks that it has held since the last trim: so many were never needed.
    unneeded: usize,
}

#[derive(Default)]
struct Shelves {
    by_size: FxHashMap<usize, Shelf>,
    bytes: usize,
    closed: bool,
}

/// A cache of memory for [`Buffer`]s. Clones share it.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Shelves>>);

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

impl Pool {
    fn shelves(&self) -> Option<MutexGuard<'_, Shelves>> {
        (0..256).find_map(|_| self.0.try_lock())
    }

    /// A buffer of `length` bytes with arbitrary contents, or `None` if the system has no memory.
    pub fn take(&self, length: usize) -> Option<Buffer> {
        if length <= SMALL {
            return Chunk::new(length).map(|chunk| Buffer::of_chunk(chunk, length, None));
        }
        // Sixteen sizes to each doubling waste at most 6%.
        let size = length.checked_next_multiple_of(1 << (length.ilog2() - 4))?;
        let reused = self.shelves().and_then(|mut shelves| {
            let shelf = shelves.by_size.get_mut(&size)?;
            let chunk = shelf.chunks.pop()?;
            shelf.unneeded = shelf.unneeded.min(shelf.chunks.len());
            shelves.bytes -= size;
            Some(chunk)
        });
        let chunk = reused.or_else(|| self.fresh_chunk(size))?;
        Some(Buffer::of_chunk(chunk, length, Some(self.clone())))
    }

    pub(crate) fn take_back(&self, chunk: Chunk) {
        if let Some(mut shelves) = self.shelves()
            && !shelves.closed
            && shelves.bytes + chunk.size <= CAPACITY
        {
            shelves.bytes += chunk.size;
            shelves.by_size.entry(chunk.size).or_default().chunks.push(chunk);
        }
    }

    /// If the system refuses, the memory that is kept for reuse goes back to it, and it is asked again.
    fn fresh_chunk(&self, size: usize) -> Option<Chunk> {
        Chunk::new(size).or_else(|| {
            let kept = self.shelves().map(|mut shelves| {
                shelves.bytes = 0;
                std::mem::take(&mut shelves.by_size)
            });
            drop(kept);
            Chunk::new(size)
        })
    }

    /// Whether the system would give `size` more bytes now. It guards work whose own allocations cannot fail.
    #[doc(hidden)]
    pub fn has_headroom(&self, size: usize) -> bool {
        size.checked_next_multiple_of(HUGE_PAGE).and_then(|size| self.fresh_chunk(size)).is_some()
    }

    /// Whether there is memory to decode a head of `length` bytes.
    #[doc(hidden)]
    pub fn can_decode(&self, length: usize) -> bool {
        length < MAPPED || self.has_headroom(HEAD_GROWTH * length)
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy(&self, bytes: &[u8]) -> Option<Buffer> {
        let mut buffer = self.take(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Some(buffer)
    }

    /// Bytes that are kept for reuse.
    #[doc(hidden)]
    pub fn cached(&self) -> usize {
        self.0.lock().bytes
    }

    /// Frees the memory that has not been needed since the last trim.
    #[doc(hidden)]
    pub fn trim(&self) {
        let mut freed = Vec::new();
        let mut shelves = self.0.lock();
        shelves.by_size.retain(|_, shelf| {
            freed.extend(shelf.chunks.drain(..shelf.unneeded));
            shelf.unneeded = shelf.chunks.len();
            !shelf.chunks.is_empty()
        });
        shelves.bytes -= freed.iter().map(|chunk| chunk.size).sum::<usize>();
        drop(shelves);
    }

    /// Frees everything, and keeps nothing from now on.
    #[doc(hidden)]
    pub fn close(&self) {
        let _freed = std::mem::replace(&mut *self.0.lock(), Shelves { closed: true, ..Shelves::default() });
    }
}

impl Memory for Pool {
    type Buffer = Buffer;

    fn for_head(&mut self, length: usize) -> Option<Buffer> {
        self.take(length).filter(|_| self.can_decode(length))
    }

    fn for_part(&mut self, _envelope: &[u8], _index: usize, length: usize) -> Option<Buffer> {
        self.take(length)
    }
}
