//! Copies blocks into buffers, and says where they lie.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farcall_link::Pool;
use farcall_link::channel::{Block, Outcome, Pair, Parcel, Sender};
use farcall_proto::encode;

use crate::buffer::{Buffer, Buffers, Reader, Slot};
use crate::runtime::{Address, Stream};
use crate::ticket::{Notice, Piece};

pub struct IpcSender {
    buffers: Arc<Buffers>,
    reader: Arc<Reader>,
}

impl IpcSender {
    /// Gives the sender, and as its greeting a buffer for the receiver to try.
    pub fn open(buffers: Arc<Buffers>, pair: Pair) -> io::Result<(Self, Parcel)> {
        let _current = buffers.gpu.enter()?;
        let slot = buffers.take(1, &pair)?.and_then(|mut slots| slots.pop());
        let slot = slot.ok_or_else(|| io::Error::new(io::ErrorKind::OutOfMemory, "there is no room for a buffer"))?;
        let reader = Arc::new(Reader { pair, is_broken: AtomicBool::new(false) });
        slot.buffer.add_reader(&reader);
        let greeting = Parcel::with_settlement(encode(&slot.buffer.label), |_| drop(slot));
        Ok((Self { buffers, reader }, greeting))
    }

    /// Has the receiver open `buffer`, unless it has been told to. The buffer stays until then.
    fn introduce(&self, buffer: &Arc<Buffer>) {
        if !buffer.add_reader(&self.reader) {
            return;
        }
        let (notice, buffer, reader) = (encode(&Notice::Open(buffer.label)), buffer.clone(), self.reader.clone());
        self.reader.pair.tell(Parcel::with_settlement(notice, move |outcome| {
            reader.is_broken.fetch_or(outcome == Outcome::Discarded, Relaxed);
            drop(buffer);
        }));
    }

    /// Copies `size` bytes from `source` into `slots`, after the work on `stream`, and waits for that.
    fn fill(&self, slots: &[Slot], source: Address, size: u64, stream: Stream) -> io::Result<Vec<Piece>> {
        let runtime = self.buffers.gpu.runtime;
        let (mut pieces, mut done) = (Vec::with_capacity(slots.len()), 0);
        for slot in slots {
            let length = (slot.range.end - slot.range.start).min(size - done);
            // SAFETY: the framework vouches for the block and its stream. Freeing either memory waits for the copy.
            unsafe { runtime.copy(slot.address(), source + done as usize, length, stream)? };
            pieces.push(Piece { buffer: slot.buffer.label, offset: slot.range.start, length });
            done += length;
        }
        // SAFETY: as above.
        unsafe { runtime.await_stream(stream)? };
        Ok(pieces)
    }
}

fn retire(slots: &[Slot]) {
    for slot in slots {
        slot.buffer.retire();
    }
}

impl Sender for IpcSender {
    fn send(&self, block: &Block<'_>, size: u64, _: &Pool) -> io::Result<Option<Parcel>> {
        let gpu = &self.buffers.gpu;
        let (source, stream) = gpu.framework.locate(block).ok_or_else(|| io::Error::other("the block is on no GPU"))?;
        if self.reader.is_broken.load(Relaxed) {
            return Ok(None);
        }
        let _current = gpu.enter()?;
        let Some(slots) = self.buffers.take(size, &self.reader.pair)? else { return Ok(None) };
        for slot in &slots {
            self.introduce(&slot.buffer);
        }
        let pieces = self.fill(&slots, source, size, stream).inspect_err(|_| {
            // The copies are still queued.
            retire(&slots);
            self.buffers.sweep();
        })?;
        Ok(Some(Parcel::with_settlement(encode(&pieces), move |outcome| {
            if outcome == Outcome::PeerGone {
                retire(&slots);
            }
        })))
    }
}

impl Drop for IpcSender {
    fn drop(&mut self) {
        self.buffers.forget(&self.reader);
    }
}
