//! The memory of one GPU through which this worker sends, to all its peers.
//!
//! Each of these keeps the next alive: a [`Slot`] holds one piece of a block, a [`Buffer`] is what receivers have
//! open, and an [`Allocation`] is its memory. So dropping a buffer's last slot after it was retired asks its receivers
//! to close it, and their last answer frees it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use farcall_link::channel::{Pair, Parcel};
use farcall_proto::encode;
use parking_lot::Mutex;

use crate::device::Gpu;
use crate::free_list::FreeList;
use crate::runtime::Address;
use crate::ticket::{Label, Notice, PATTERN};

/// Buffers are multiples of this. CUDA packs smaller allocations together, and a handle would open them all.
pub const SMALLEST: u64 = 2 << 20;
/// A new buffer doubles the memory, up to this many bytes, or is as large as the block needs.
const LARGEST_STEP: u64 = 64 << 20;
/// A block that fits nowhere whole is split, into pieces of at least this size.
const LEAST_PIECE: u64 = 1 << 20;
const ALIGNMENT: u64 = 256;

pub struct Buffers {
    pub gpu: Gpu,
    limit: u64,
    /// Bytes that are allocated, those of retired buffers included.
    held: Arc<AtomicU64>,
    /// Held while slots are taken, so that the limit is kept. Giving one back does not need it.
    usable: Mutex<Vec<Arc<Buffer>>>,
    /// For this worker's calls to itself.
    by_id: Mutex<BTreeMap<u64, Weak<Allocation>>>,
}

impl Buffers {
    pub fn new(gpu: Gpu, limit: u64) -> Self {
        Self { gpu, limit, held: Arc::default(), usable: Mutex::default(), by_id: Mutex::default() }
    }

    /// Slots for `size` bytes that the receiver of `pair` will read, or `None` if there is no room. The device
    /// must be current.
    pub fn take(&self, size: u64, pair: &Pair) -> io::Result<Option<Vec<Slot>>> {
        let mut usable = self.usable.lock();
        let mut slots = Vec::new();
        let mut left = size.next_multiple_of(ALIGNMENT);
        while left > 0 {
            let whole = usable.iter().find_map(|buffer| buffer.take(left));
            if let Some(slot) = whole.or_else(|| usable.iter().find_map(|buffer| buffer.take_piece(left))) {
                left -= slot.range.end - slot.range.start;
                slots.push(slot);
            } else if let Some(buffer) = self.grow(left, pair)? {
                usable.push(buffer);
            } else {
                return Ok(None);
            }
        }
        Ok(Some(slots))
    }

    /// A new buffer with room for `needed` bytes, if the limit and the device allow one.
    fn grow(&self, needed: u64, pair: &Pair) -> io::Result<Option<Arc<Buffer>>> {
        let held = self.held.load(Relaxed);
        let least = (PATTERN + needed).next_multiple_of(SMALLEST);
        let most = (self.limit - held) / SMALLEST * SMALLEST;
        if least > most {
            return Ok(None);
        }
        let size = held.min(LARGEST_STEP).clamp(least, most);
        let address = match self.gpu.runtime.allocate(size) {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => return Ok(None),
            other => other?,
        };
        self.held.fetch_add(size, Relaxed);
        let (gpu, held, pair) = (self.gpu.clone(), self.held.clone(), pair.clone());
        let allocation = Arc::new(Allocation { gpu, held, pair, address, size });
        let id = u64::from_le_bytes(farcall_link::random());
        let label = Label { id, size, handle: self.gpu.runtime.share(address)?.0 };
        self.write_pattern(address, &label)?;

        let mut by_id = self.by_id.lock();
        by_id.retain(|_, allocation| allocation.strong_count() > 0);
        by_id.insert(id, Arc::downgrade(&allocation));
        let free = Mutex::new(FreeList::new(PATTERN..size));
        Ok(Some(Arc::new(Buffer {
            label,
            allocation,
            free,
            readers: Mutex::default(),
            retired: AtomicBool::new(false),
        })))
    }

    fn write_pattern(&self, address: Address, label: &Label) -> io::Result<()> {
        let (Gpu { runtime, own_stream, .. }, pattern) = (&self.gpu, label.pattern());
        // SAFETY: the pattern is read at once, and freeing the buffer waits for the copy.
        unsafe {
            runtime.copy(address, pattern.as_ptr().expose_provenance(), PATTERN, *own_stream)?;
            runtime.await_stream(*own_stream)
        }
    }

    pub fn find(&self, id: u64) -> Option<Arc<Allocation>> {
        self.by_id.lock().get(&id)?.upgrade()
    }

    /// Retires the buffers that `reader` has been told of, since it has gone.
    pub fn forget(&self, reader: &Arc<Reader>) {
        let is_spent = |buffer: &mut Arc<Buffer>| buffer.remove_reader(reader) || buffer.retired.load(Relaxed);
        let _dropped_unlocked: Vec<_> = self.usable.lock().extract_if(.., is_spent).collect();
    }

    /// Lets go of the buffers that were retired.
    pub fn sweep(&self) {
        let is_spent = |buffer: &mut Arc<Buffer>| buffer.retired.load(Relaxed);
        let _dropped_unlocked: Vec<_> = self.usable.lock().extract_if(.., is_spent).collect();
    }
}

/// A receiver, as the buffers know it.
pub struct Reader {
    pub pair: Pair,
    /// Set once it has failed to open a buffer.
    pub is_broken: AtomicBool,
}

pub struct Buffer {
    pub label: Label,
    allocation: Arc<Allocation>,
    free: Mutex<FreeList>,
    readers: Mutex<Vec<Arc<Reader>>>,
    retired: AtomicBool,
}

impl Buffer {
    fn take(self: &Arc<Self>, length: u64) -> Option<Slot> {
        let mut free = self.free.lock();
        // Looked at under the lock, since a slot that retires its buffer is given back just afterwards.
        let range = if self.retired.load(Relaxed) { None } else { free.take(length) }?;
        Some(Slot { buffer: self.clone(), range })
    }

    /// The longest run, if that is worth a copy of its own, or `most` bytes of it.
    fn take_piece(self: &Arc<Self>, most: u64) -> Option<Slot> {
        let longest = self.free.lock().longest();
        if longest >= LEAST_PIECE { self.take(longest.min(most)) } else { None }
    }

    /// Gives out no more slots, since something may still read or write one that is given back.
    pub fn retire(&self) {
        self.retired.store(true, Relaxed);
    }

    /// Returns whether `reader` is new to this buffer.
    pub fn add_reader(&self, reader: &Arc<Reader>) -> bool {
        let mut readers = self.readers.lock();
        let is_new = !readers.iter().any(|other| Arc::ptr_eq(other, reader));
        if is_new {
            readers.push(reader.clone());
        }
        is_new
    }

    fn remove_reader(&self, reader: &Arc<Reader>) -> bool {
        self.readers.lock().extract_if(.., |other| Arc::ptr_eq(other, reader)).count() > 0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        for reader in self.readers.get_mut() {
            let allocation = self.allocation.clone();
            reader.pair.tell(Parcel::with_settlement(encode(&Notice::Close(self.label.id)), |_| drop(allocation)));
        }
    }
}

pub struct Slot {
    pub buffer: Arc<Buffer>,
    pub range: Range<u64>,
}

impl Slot {
    pub fn address(&self) -> Address {
        self.buffer.allocation.address + self.range.start as usize
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.buffer.free.lock().give_back(self.range.clone());
    }
}

pub struct Allocation {
    gpu: Gpu,
    held: Arc<AtomicU64>,
    /// Any pair of this worker's, for a thread that may wait.
    pair: Pair,
    pub address: Address,
    pub size: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (gpu, held, address, size) = (self.gpu.clone(), self.held.clone(), self.address, self.size);
        self.pair.spawn(move || {
            // SAFETY: the address came from `allocate`, and nothing holds it any more.
            let freed = gpu.enter().and_then(|_current| unsafe { gpu.runtime.free(address) });
            if freed.is_ok() {
                held.fetch_sub(size, Relaxed);
            }
        });
    }
}
