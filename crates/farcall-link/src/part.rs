//! Bytes to send, read where they lie.

use std::marker::PhantomData;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::{fmt, slice};

use farcall_proto::layout::Runs;
use farcall_proto::session::Bytes;

use crate::{Buffer, Pool, bulk};

/// A sequence of bytes in host memory, borrowed or owned, contiguous or strided.
#[derive(Clone)]
pub struct Part<'a> {
    start: *const u8,
    runs: Runs,
    /// Lives as long as the part does.
    held: Option<Arc<dyn Send + Sync>>,
    /// Whether that keeps the bytes readable beyond the lifetime.
    is_owned: bool,
    lifetime: PhantomData<&'a [u8]>,
}

// SAFETY: a part only reads, from memory that its lifetime or its owner keeps alive.
unsafe impl Send for Part<'_> {}
// SAFETY: as above.
unsafe impl Sync for Part<'_> {}

impl<'a> From<&'a [u8]> for Part<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the bytes are borrowed for 'a.
        unsafe { Self::from_raw(bytes.as_ptr(), Runs::contiguous(bytes.len() as u64)) }
    }
}

impl fmt::Debug for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("size", &self.size()).finish_non_exhaustive()
    }
}

impl Default for Part<'_> {
    fn default() -> Self {
        Self::from([].as_slice())
    }
}

impl<'a> Part<'a> {
    /// A part that owns its bytes.
    pub fn owned(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(bytes);
        let bytes = (*owner).as_ref();
        let (start, runs) = (bytes.as_ptr(), Runs::contiguous(bytes.len() as u64));
        Self { start, runs, held: Some(owner), is_owned: true, lifetime: PhantomData }
    }

    /// A part that reads `runs` from `start`.
    ///
    /// # Safety
    ///
    /// Every run must stay readable for `'a`. The bytes are only ever copied, so a foreign writer
    /// can tear them but do no other harm.
    #[doc(hidden)]
    pub unsafe fn from_raw(start: *const u8, runs: Runs) -> Self {
        Self { start, runs, held: None, is_owned: false, lifetime: PhantomData }
    }

    /// The same borrowed bytes, with a `guard` that is let go once nothing reads them any more.
    #[doc(hidden)]
    pub fn holding(self, guard: Arc<dyn Send + Sync>) -> Self {
        assert!(self.held.is_none(), "a part holds one thing only");
        Self { held: Some(guard), ..self }
    }

    /// The same bytes, for as long as anybody needs them.
    ///
    /// # Safety
    ///
    /// They must stay readable while `owner` lives.
    #[doc(hidden)]
    pub unsafe fn kept_by(self, owner: Arc<dyn Send + Sync>) -> Part<'static> {
        Part { start: self.start, runs: self.runs, held: Some(owner), is_owned: true, lifetime: PhantomData }
    }

    /// Bytes in the part.
    pub fn size(&self) -> u64 {
        self.runs.size()
    }

    /// # Safety
    ///
    /// The result must not be read after `'a` ends.
    pub(crate) unsafe fn unbound(self) -> Part<'static> {
        Part { start: self.start, runs: self.runs, held: self.held, is_owned: self.is_owned, lifetime: PhantomData }
    }

    /// Fills `target` with the bytes from `from` on, and returns how many there were.
    pub fn read_at(&self, from: u64, target: &mut [u8]) -> usize {
        let mut filled = 0;
        let _ = self.visit(from, |run| {
            let room = &mut target[filled..];
            let count = run.len().min(room.len());
            // A column of single elements is the common strided case, and a fixed size needs no call.
            match count {
                4 => room[..4].copy_from_slice(&run[..4]),
                8 => room[..8].copy_from_slice(&run[..8]),
                _ => room[..count].copy_from_slice(&run[..count]),
            }
            filled += count;
            if count == room.len() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        filled
    }

    /// As [`read_at`](Self::read_at), for bytes that would not stay in the cache until they are read.
    pub(crate) fn stream_at(&self, from: u64, target: &mut [u8]) -> usize {
        if self.runs.count() != 1 || from >= self.size() {
            return self.read_at(from, target);
        }
        let count = target.len().min((self.size() - from) as usize);
        // SAFETY: these bytes lie within the one run, which the constructor's contract makes readable.
        unsafe { bulk::stream(target.as_mut_ptr(), self.start.add(from as usize), count) };
        count
    }

    /// A contiguous copy, or `None` if the system has no memory.
    pub fn to_buffer(&self, pool: &Pool) -> Option<Buffer> {
        let mut buffer = pool.take(usize::try_from(self.size()).ok()?)?;
        self.read_at(0, &mut buffer);
        Some(buffer)
    }
}

impl Bytes for Part<'_> {
    fn size(&self) -> u64 {
        self.runs.size()
    }

    fn run_count(&self) -> u64 {
        self.runs.count()
    }

    fn is_borrowed(&self) -> bool {
        !self.is_owned && self.size() > 0
    }

    fn visit<'s>(&'s self, from: u64, mut each: impl FnMut(&'s [u8]) -> ControlFlow<()>) -> ControlFlow<()> {
        if from >= self.size() {
            return ControlFlow::Continue(());
        }
        let (length, count) = (self.runs.length, self.runs.count());
        let (row, step) = self.runs.steps.first().copied().unwrap_or((1, 0));
        let (mut run, mut skip) = (from / length, from % length);
        while run < count {
            let (first, in_row) = (self.runs.offset(run), row - run % row);
            for offset in (0..in_row).map(|index| first + index * step) {
                // SAFETY: this is the end of one run, which the constructor's contract makes readable.
                each(unsafe {
                    slice::from_raw_parts(self.start.add((offset + skip) as usize), (length - skip) as usize)
                })?;
                skip = 0;
            }
            run += in_row;
        }
        ControlFlow::Continue(())
    }

    fn read_at(&self, from: u64, target: &mut [u8]) -> usize {
        Part::read_at(self, from, target)
    }
}
