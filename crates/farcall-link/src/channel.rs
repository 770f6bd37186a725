//! Channels carry tensor memory, for the CPU and accelerators alike.
//!
//! A channel turns a block on the source device into bytes for the link, and those bytes into a block
//! on the target device. A [`Channel`] treats all peers alike, and suits bytes that are the block itself. A
//! [`PeerChannel`] knows its peer, and suits bytes that only say where to find the block.

mod basic;
mod peer;
mod wait;

use std::any::Any;
use std::io;
use std::sync::Arc;

pub use basic::Basic;
use farcall_proto::tensor::Device;
pub use peer::{Outcome, Pair, Parcel, PeerChannel, Receiver, Sender, Services, Settlement};
pub use wait::{WaitLimit, wait_until};

use crate::{Buffer, Part, Plugin, Pool, Registry};

/// Memory to send.
#[derive(Debug)]
pub enum Block<'a> {
    /// Memory of the host.
    Host(Part<'a>),
    /// Memory that only channels for its device understand.
    Foreign(Box<dyn Any + Send>),
}

/// Memory that has arrived.
#[derive(Debug)]
pub enum Arrival {
    /// Memory of the host.
    Host(Buffer),
    /// Memory that only the program's runtime understands.
    Foreign(Box<dyn Any + Send>),
}

/// How much more than its block a channel may put on the link.
pub const SLACK: u64 = 64 << 10;

/// One block's journey.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The sender's device.
    pub source: Device,
    /// The receiver's device.
    pub target: Device,
    /// Bytes in the block.
    pub size: u64,
}

/// Bytes that follow a message. Each chunk has been sent or copied before the next is asked for.
pub type Chunks<'a> = Box<dyn Iterator<Item = io::Result<Part<'a>>> + Send + 'a>;

/// What a channel puts on the link for one block.
pub struct Shipment<'a> {
    /// Travels within the message.
    pub first: Part<'a>,
    /// Follows the message, so that producing, sending and consuming it overlap. The chunks together
    /// may be larger than the block by at most 64 KiB.
    pub rest: Option<Chunks<'a>>,
}

impl std::fmt::Debug for Shipment<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Shipment").field("first", &self.first).finish_non_exhaustive()
    }
}

/// A way to move tensor memory between some pairs of devices.
pub trait Channel: Plugin {
    /// Whether it moves memory from a device of type `source` to one of type `target`. Must probe no
    /// hardware, and give the same answer on every worker.
    fn serves(&self, source: &str, target: &str) -> bool;

    /// Captures `block`, on the thread that sends it. The receiver may never collect the shipment.
    fn send<'a>(&self, block: Block<'a>, route: &Route, pool: &Pool) -> io::Result<Shipment<'a>>;

    /// Rebuilds a block of `route.size` bytes, on the thread that will use it. `rest` waits for each chunk.
    fn receive(
        &self,
        first: Buffer,
        rest: &mut (dyn Iterator<Item = io::Result<Buffer>> + Send),
        route: &Route,
        pool: &Pool,
    ) -> io::Result<Arrival>;
}

/// A channel of either kind.
pub enum AnyChannel {
    /// It treats all peers alike.
    Plain(Box<dyn Channel>),
    /// It has ends for each.
    Peer(Box<dyn PeerChannel>),
}

impl AnyChannel {
    /// `channel`, ready to register.
    pub fn plain(channel: impl Channel) -> Arc<Self> {
        Arc::new(Self::Plain(Box::new(channel)))
    }

    /// `channel`, ready to register.
    pub fn peer(channel: impl PeerChannel) -> Arc<Self> {
        Arc::new(Self::Peer(Box::new(channel)))
    }

    /// Whether it moves memory between devices of these types.
    pub fn serves(&self, source: &Device, target: &Device) -> bool {
        match self {
            Self::Plain(channel) => channel.serves(&source.kind, &target.kind),
            Self::Peer(channel) => channel.serves(&source.kind, &target.kind),
        }
    }

    fn plugin(&self) -> &dyn Plugin {
        match self {
            Self::Plain(channel) => &**channel,
            Self::Peer(channel) => &**channel,
        }
    }
}

impl Plugin for AnyChannel {
    fn name(&self) -> &str {
        self.plugin().name()
    }

    fn priority(&self) -> i32 {
        self.plugin().priority()
    }

    fn same_host_only(&self) -> bool {
        self.plugin().same_host_only()
    }
}

/// A registry of [`Basic`] that also knows TensorPipe's names.
pub fn registry() -> Registry<AnyChannel> {
    const DIRECT_OR_STAGED: &[&str] = &["cuda_ipc", "cuda_basic"];
    let mut registry = Registry::new(&[
        ("cma", &[Basic::NAME]),
        ("mpt_uv", &[Basic::NAME]),
        ("cuda_basic", &["cuda_basic"]),
        ("cuda_ipc", DIRECT_OR_STAGED),
        ("cuda_xth", DIRECT_OR_STAGED),
        ("cuda_gdr", DIRECT_OR_STAGED),
    ]);
    registry.register(AnyChannel::plain(Basic)).expect("the registry is empty");
    registry
}
