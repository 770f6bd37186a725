//! Bytes that have arrived.

use std::num::NonZero;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use crate::Pool;
use crate::pool::Chunk;

/// Bytes that go back to their pool when dropped. They are aligned for any element type.
pub struct Buffer {
    start: NonNull<u8>,
    length: usize,
    home: Home,
}

/// What keeps a buffer's bytes. It takes two words, since a message's buffers are moved many times.
enum Home {
    /// A chunk of this size, which begins where the buffer does.
    Chunk(NonZero<usize>, Option<Pool>),
    /// Other buffers may have other bytes of it. `None` for an empty buffer.
    Within { _whole: Option<Whole> },
}

pub(crate) type Whole = Arc<Box<dyn Send + Sync>>;

// SAFETY: no other buffer has these bytes, and its home can be sent.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer only reads them.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// A buffer of no bytes, which takes no memory.
    #[doc(hidden)]
    pub fn empty() -> Self {
        Self { start: NonNull::dangling(), length: 0, home: Home::Within { _whole: None } }
    }

    pub(crate) fn of_chunk(chunk: Chunk, length: usize, pool: Option<Pool>) -> Self {
        let (start, size) = chunk.into_parts();
        Self { start, length, home: Home::Chunk(size, pool) }
    }

    /// # Safety
    ///
    /// While `whole` lives, the bytes must be readable and writable, and nothing else in this process may use them.
    pub(crate) unsafe fn within(whole: Whole, start: NonNull<u8>, length: usize) -> Self {
        Self { start, length, home: Home::Within { _whole: Some(whole) } }
    }

    /// Cuts it into buffers of these `spans`. Its memory stays until the last of them is dropped.
    ///
    /// # Panics
    ///
    /// Unless the spans ascend, do not overlap, and lie within the buffer.
    #[doc(hidden)]
    pub fn split(self, spans: impl Iterator<Item = Range<usize>>) -> impl Iterator<Item = Self> {
        let (start, length, mut end) = (self.start, self.length, 0);
        let whole: Whole = Arc::new(Box::new(self));
        spans.map(move |span| {
            assert!(end <= span.start && span.start <= span.end && span.end <= length);
            end = span.end;
            // SAFETY: the span lies within `whole`, which is not used again, and apart from every earlier one.
            unsafe { Self::within(whole.clone(), start.add(span.start), span.len()) }
        })
    }

    /// The first byte, for a foreign owner that will write through it. No slice of the buffer may be
    /// alive while it does.
    pub fn as_raw(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The length in bytes, without forming a slice.
    pub fn size(&self) -> usize {
        self.length
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Home::Chunk(size, pool) = &self.home {
            // SAFETY: these are the parts that `of_chunk` took, and they are not used again.
            let chunk = unsafe { Chunk::from_parts(self.start, *size) };
            if let Some(pool) = pool {
                pool.take_back(chunk);
            }
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: its home has at least `length` initialized bytes.
        unsafe { slice::from_raw_parts(self.as_raw(), self.length) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.as_raw(), self.length) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.length)
    }
}
