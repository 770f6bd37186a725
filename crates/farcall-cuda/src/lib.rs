//! `cuda_ipc`: tensors go from GPU to GPU between the workers of one host, and never through its memory.
//!
//! ```text
//! sender's tensor --copy--> slot in a buffer of the sender's --copy--> receiver's tensor
//!      (current stream)      (each peer opens its handle once)   (farcall's own stream)
//! ```
//!
//! 1. Each side waits for its own copy, so no event is shared between processes.
//! 2. A slot is used again only after its receiver has said that it is done with it. A buffer that a peer which has
//!    gone could read is never used again, since that peer may only have been stopped.
//! 3. A buffer is freed only after each live peer has closed its handle.
//! 4. A buffer begins with a pattern, which a receiver checks when it opens the handle.
//!
//! The buffers come from CUDA itself rather than from torch's allocator. So they can be shared whatever allocator
//! torch uses, a peer can reach no other tensor through them, and no file has to count their users.

mod buffer;
mod device;
mod free_list;
mod receiver;
mod runtime;
mod sender;
mod ticket;

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use buffer::Buffers;
use device::Gpu;
use farcall_link::Plugin;
use farcall_link::channel::{Arrival, Block, Pair, Parcel, PeerChannel, Receiver, Sender};
use parking_lot::Mutex;
use receiver::IpcReceiver;
pub use runtime::{Address, Stream};
use sender::IpcSender;

/// The library whose tensors travel, and whose CUDA runtime is used.
pub trait Framework: Send + Sync + 'static {
    /// Makes `device` this thread's current one, until the result is dropped. Going back must start CUDA on no
    /// other device, which only the framework can see to.
    fn enter_device(&self, device: u16) -> io::Result<Box<dyn Any>>;

    /// Where a block lies, and the stream whose work it must follow.
    fn locate(&self, block: &Block<'_>) -> Option<(Address, Stream)>;

    /// A new block on `device`, which its [`own_stream`] may write at once.
    fn allocate(&self, device: u16, size: u64) -> io::Result<(Arrival, Address)>;
}

/// The stream on which tensors arrive on `device`. Nothing else is ever queued on it.
pub fn own_stream(framework: Arc<dyn Framework>, device: u16) -> io::Result<Stream> {
    Ok(Gpu::open(framework, device)?.own_stream)
}

/// The channel. It does not touch CUDA before a tensor on a GPU is sent or received.
pub struct CudaIpc {
    framework: Arc<dyn Framework>,
    limit: u64,
    buffers: Mutex<BTreeMap<u16, Arc<Buffers>>>,
}

impl CudaIpc {
    /// Its registered name.
    pub const NAME: &str = "cuda_ipc";

    /// A channel whose buffers take at most `limit` bytes of each GPU.
    pub fn new(framework: Arc<dyn Framework>, limit: u64) -> Self {
        Self { framework, limit, buffers: Mutex::default() }
    }

    fn buffers_on(&self, device: u16) -> io::Result<Arc<Buffers>> {
        let gpu = Gpu::open(self.framework.clone(), device)?;
        Ok(self.buffers.lock().entry(device).or_insert_with(|| Arc::new(Buffers::new(gpu, self.limit))).clone())
    }
}

impl Plugin for CudaIpc {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn priority(&self) -> i32 {
        0
    }

    fn same_host_only(&self) -> bool {
        true
    }
}

impl PeerChannel for CudaIpc {
    fn serves(&self, source: &str, target: &str) -> bool {
        (source, target) == ("cuda", "cuda")
    }

    fn open_sender(&self, pair: Pair) -> io::Result<(Box<dyn Sender>, Parcel)> {
        if self.limit < buffer::SMALLEST {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "FARCALL_CUDA_IPC_LIMIT leaves it no memory"));
        }
        let (sender, greeting) = IpcSender::open(self.buffers_on(pair.source.index)?, pair)?;
        Ok((Box::new(sender), greeting))
    }

    fn open_receiver(&self, pair: Pair, greeting: &[u8]) -> io::Result<Box<dyn Receiver>> {
        let own_buffers = if pair.same_worker { Some(self.buffers_on(pair.source.index)?) } else { None };
        let gpu = Gpu::open(self.framework.clone(), pair.target.index)?;
        Ok(Box::new(IpcReceiver::open(gpu, own_buffers, greeting)?))
    }
}
