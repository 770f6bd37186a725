//! Memory for snapshots, which other processes of the host can map.
//!
//! 1. A region is a file without a name, so nothing outlives a crash. Where there can be no file it is ordinary
//!    memory, and each reader gets a copy.
//! 2. Filling fresh pages takes several times as long as a copy, so a region's file serves the next region.
//! 3. That happens only once no reader maps the file, which only the kernel knows: see [`file`].

mod file;
mod mapping;
mod room;
mod stock;
mod view;

use std::ops::Range;
use std::sync::Arc;
use std::{io, mem, slice};

use farcall_proto::share::Location;
use parking_lot::Mutex;

use crate::bulk::{self, SLICE};
use crate::{Buffer, Part, Pool};
use file::File;
use stock::Stock;
pub use view::{Pin, View};

/// Up to this size, a copy for each reader costs about what a mapping does.
pub const SMALL: u64 = 256 << 10;

/// Where regions come from. Clones share it.
#[derive(Clone)]
pub struct Regions {
    pool: Pool,
    stock: Arc<Mutex<Stock>>,
}

impl Regions {
    /// Regions that are no files come from `pool`.
    pub fn new(pool: &Pool) -> Self {
        Self { pool: pool.clone(), stock: Arc::default() }
    }

    /// A region of `size` bytes with arbitrary contents. It takes memory only as it is written.
    pub fn take(&self, size: u64) -> io::Result<Region> {
        let length = usize::try_from(size).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let backing = match (size > SMALL).then(|| self.stock.lock().take(length)).flatten() {
            Some(file) => Backing::File(file),
            None => Backing::Private(self.pool.take(length).ok_or(io::ErrorKind::OutOfMemory)?),
        };
        Ok(Region { backing, size, home: self.clone() })
    }

    /// Bytes of files that are kept for reuse.
    pub fn spare(&self) -> usize {
        self.stock.lock().spare_bytes()
    }

    /// Closes the files that have not been needed for too long. That is one trim, unless a loop comes back for them.
    pub fn trim(&self) {
        let _closed = self.stock.lock().trim();
    }

    /// Closes every spare file, and keeps none from now on.
    pub fn close(&self) {
        self.stock.lock().end();
    }
}

enum Backing {
    File(File),
    Private(Buffer),
}

/// The bytes of one copy of a snapshot. Each is written once, and then only read.
pub struct Region {
    backing: Backing,
    size: u64,
    home: Regions,
}

impl Region {
    /// Its bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where other processes can map it, if they can.
    pub fn location(&self) -> Option<Location> {
        self.file().map(File::location)
    }

    /// Whether no process maps it. After a yes, none can begin to.
    pub fn retire(&self) -> bool {
        self.file().is_none_or(File::retire)
    }

    fn file(&self) -> Option<&File> {
        if let Backing::File(file) = &self.backing { Some(file) } else { None }
    }

    fn address_of(&self, span: &Range<u64>) -> (*mut u8, usize) {
        assert!(span.start <= span.end && span.end <= self.size);
        let start = match &self.backing {
            Backing::File(file) => file.start(),
            Backing::Private(buffer) => buffer.as_raw(),
        };
        (start.wrapping_add(span.start as usize), (span.end - span.start) as usize)
    }

    /// Fails unless the system has the memory that `span` still lacks.
    fn claim(&self, file: &File, span: &Range<usize>) -> io::Result<()> {
        if file.claim(span) || (self.home.stock.lock().close_spares() && file.claim(span)) {
            return Ok(());
        }
        Err(file.fail(io::ErrorKind::OutOfMemory.into()))
    }

    /// Takes memory for `span`, and has `write` fill it.
    ///
    /// # Safety
    ///
    /// Nothing else may read or write that span meanwhile, nor keep a [`part`](Self::part) of it.
    pub unsafe fn write(&self, span: Range<u64>, write: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let (start, length) = self.address_of(&span);
        if let Some(file) = self.file() {
            let span = span.start as usize..span.end as usize;
            self.claim(file, &span)?;
            file.reserve(span)?;
        }
        // SAFETY: the span lies within the region, and the caller has it to itself.
        write(unsafe { slice::from_raw_parts_mut(start, length) });
        Ok(())
    }

    /// Copies each part to its offset, on several threads if they are large. They must ascend and not overlap.
    pub fn fill(&mut self, parts: &[(u64, &Part<'_>)]) -> io::Result<()> {
        let (this, size) = (&*self, self.size as usize);
        if let Some(file) = this.file() {
            this.claim(file, &(0..size))?;
        }
        bulk::spread(size.div_ceil(SLICE), size, |index| {
            let span = (index * SLICE) as u64..size.min((index + 1) * SLICE) as u64;
            // SAFETY: the region is borrowed exclusively, and each slice goes to one thread.
            unsafe { this.write(span.clone(), |slice| fill_slice(slice, span.start, parts, size > SLICE)) }
        })
    }

    /// Copies `part` to `offset`.
    pub fn put(&mut self, offset: u64, part: &Part<'_>) -> io::Result<()> {
        // SAFETY: the region is borrowed exclusively.
        unsafe { self.write(offset..offset + part.size(), |bytes| _ = part.read_at(0, bytes)) }
    }

    /// Bytes that have been written, to send from where they lie.
    pub fn part(self: &Arc<Self>, span: Range<u64>) -> Part<'static> {
        Part::owned(Written(self.clone(), span))
    }

    /// A buffer of the region's size, in which these `spans` are copied from it.
    pub fn copy(self: &Arc<Self>, spans: impl Iterator<Item = Range<u64>>) -> io::Result<Buffer> {
        let mut copy = self.home.pool.take(self.size as usize).ok_or(io::ErrorKind::OutOfMemory)?;
        for span in spans {
            self.part(span.clone()).read_at(0, &mut copy[span.start as usize..span.end as usize]);
        }
        Ok(copy)
    }

    /// Opens it for a reader in this process, unless it is no file.
    pub fn view(&self) -> Option<io::Result<View>> {
        self.file().map(|file| View::of_own(file, self.size))
    }
}

fn fill_slice(slice: &mut [u8], start: u64, parts: &[(u64, &Part<'_>)], is_large: bool) {
    let end = start + slice.len() as u64;
    let first = parts.partition_point(|(offset, part)| offset + part.size() <= start);
    for (offset, part) in parts[first..].iter().take_while(|(offset, _)| *offset < end) {
        let from = start.max(*offset);
        let target = &mut slice[(from - start) as usize..];
        if is_large {
            part.stream_at(from - offset, target)
        } else {
            part.read_at(from - offset, target)
        };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A forked child may find the lock held for good.
        if let Backing::File(file) = mem::replace(&mut self.backing, Backing::Private(Buffer::empty()))
            && !file.is_inherited()
        {
            self.home.stock.lock().take_back(file);
        }
    }
}

struct Written(Arc<Region>, Range<u64>);

impl AsRef<[u8]> for Written {
    fn as_ref(&self) -> &[u8] {
        let (start, length) = self.0.address_of(&self.1);
        // SAFETY: the span lies within the region, and `write` is not used on it while this lives.
        unsafe { slice::from_raw_parts(start, length) }
    }
}
