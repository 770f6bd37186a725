//! Opens a sender's buffers, and copies blocks out of them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use farcall_link::Pool;
use farcall_link::channel::{Arrival, Receiver};
use parking_lot::Mutex;

use crate::buffer::{Allocation, Buffers};
use crate::device::Gpu;
use crate::runtime::{Address, Handle};
use crate::ticket::{Label, Notice, PATTERN, Piece, decode};

pub struct IpcReceiver {
    gpu: Gpu,
    /// The sender's, if it is this worker. A process cannot open its own handles, and need not.
    own_buffers: Option<Arc<Buffers>>,
    opened: Mutex<BTreeMap<u64, Arc<Mapping>>>,
}

/// Another process's buffer.
struct Mapping {
    gpu: Gpu,
    address: Address,
    size: u64,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Gpu { runtime, own_stream, .. } = self.gpu;
        // SAFETY: copies from it are queued on this stream only, and nothing holds the mapping any more.
        let close = || unsafe { runtime.synchronize(own_stream).and(runtime.close(self.address)) };
        let _context_has_failed = self.gpu.enter().and_then(|_current| close());
    }
}

/// A buffer that stays mapped for as long as this lives.
enum Source {
    Opened(Arc<Mapping>),
    Own(Arc<Allocation>),
}

impl Source {
    fn address_of(&self, Piece { offset, length, .. }: &Piece) -> io::Result<Address> {
        let (address, size) = match self {
            Self::Opened(mapping) => (mapping.address, mapping.size),
            Self::Own(allocation) => (allocation.address, allocation.size),
        };
        if offset.checked_add(*length).is_none_or(|end| end > size) {
            return Err(io::Error::other("a block lies outside its buffer"));
        }
        Ok(address.wrapping_add(*offset as usize))
    }
}

impl IpcReceiver {
    /// Fails unless the pattern of the buffer in `greeting` arrives as a block would. Where a copy between two GPUs
    /// is broken, as it can be behind an IOMMU, that gives wrong bytes rather than an error.
    pub fn open(gpu: Gpu, own_buffers: Option<Arc<Buffers>>, greeting: &[u8]) -> io::Result<Self> {
        let receiver = Self { gpu, own_buffers, opened: Mutex::default() };
        let buffer: Label = decode(greeting)?;
        let _current = receiver.gpu.enter()?;
        let (_block, address) = receiver.gather(&[Piece { buffer, offset: 0, length: PATTERN }], PATTERN)?;
        receiver.check_pattern(address, &buffer)?;
        Ok(receiver)
    }

    fn check_pattern(&self, address: Address, buffer: &Label) -> io::Result<()> {
        let mut found = vec![0; PATTERN as usize];
        // SAFETY: a copy into memory that is not pinned is complete when it returns.
        unsafe {
            self.gpu.runtime.copy(found.as_mut_ptr().expose_provenance(), address, PATTERN, self.gpu.own_stream)?
        };
        if found == buffer.pattern() { Ok(()) } else { Err(io::Error::other("a known pattern arrived damaged")) }
    }

    /// Opens `buffer` if it is not open. The device must be current.
    fn source(&self, buffer: &Label) -> io::Result<Source> {
        if let Some(own) = &self.own_buffers {
            return own.find(buffer.id).map(Source::Own).ok_or_else(|| io::Error::other("its buffer has been freed"));
        }
        let mut opened = self.opened.lock();
        if let Some(mapping) = opened.get(&buffer.id) {
            return Ok(Source::Opened(mapping.clone()));
        }
        let address = self.gpu.runtime.open(Handle(buffer.handle))?;
        let mapping = Arc::new(Mapping { gpu: self.gpu.clone(), address, size: buffer.size });
        self.check_pattern(address, buffer)?;
        opened.insert(buffer.id, mapping.clone());
        Ok(Source::Opened(mapping))
    }

    /// Copies `pieces` into a new block, and waits for that. The device must be current.
    fn gather(&self, pieces: &[Piece], size: u64) -> io::Result<(Arrival, Address)> {
        if pieces.iter().try_fold(0, |sum: u64, piece| sum.checked_add(piece.length)) != Some(size) {
            return Err(io::Error::other("the pieces of a block do not add up to it"));
        }
        let Gpu { runtime, framework, index, own_stream } = &self.gpu;
        let sources = pieces.iter().map(|piece| self.source(&piece.buffer)).collect::<io::Result<Vec<_>>>()?;
        let (block, start) = framework.allocate(*index, size)?;
        let mut place = start;
        for (piece, source) in pieces.iter().zip(&sources) {
            // SAFETY: both ranges have been checked. The block is reused only in this stream's order, and closing or
            // freeing the source waits for the copy.
            unsafe { runtime.copy(place, source.address_of(piece)?, piece.length, *own_stream)? };
            place += piece.length as usize;
        }
        // SAFETY: the stream belongs to this device.
        unsafe { runtime.await_stream(*own_stream)? };
        Ok((block, start))
    }
}

impl Receiver for IpcReceiver {
    fn receive(&self, parcel: &[u8], size: u64, _: &Pool) -> io::Result<Arrival> {
        let pieces: Vec<Piece> = decode(parcel)?;
        let _current = self.gpu.enter()?;
        Ok(self.gather(&pieces, size)?.0)
    }

    fn hear(&self, parcel: &[u8]) -> io::Result<()> {
        match decode(parcel)? {
            Notice::Open(buffer) => {
                let _current = self.gpu.enter()?;
                self.source(&buffer)?;
            }
            Notice::Close(id) => {
                let _closed_unlocked = self.opened.lock().remove(&id);
            }
        }
        Ok(())
    }
}
