//! Channels carry tensor memory, for the CPU and accelerators alike.
//!
//! A channel turns a block on the source device into bytes for the link, and those bytes into a block
//! on the target device. The bytes may be the block itself, or only say where to find it.

mod basic;

use std::any::Any;
use std::io;
use std::sync::Arc;

pub use basic::Basic;
use farcall_proto::tensor::Device;

use crate::{Buffer, Part, Plugin, Pool, Registry};

/// Memory to send.
pub enum Block<'a> {
    /// Memory of the host.
    Host(Part<'a>),
    /// Memory that only channels for its device understand.
    Foreign(Box<dyn Any + Send>),
}

/// Memory that has arrived.
pub enum Arrival {
    /// Memory of the host.
    Host(Buffer),
    /// Memory that only the program's runtime understands.
    Foreign(Box<dyn Any + Send>),
}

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

/// A registry of [`Basic`] that also knows TensorPipe's names.
pub fn registry() -> Registry<dyn Channel> {
    let mut registry = Registry::<dyn Channel>::new(&[
        ("cma", Some(Basic::NAME)),
        ("mpt_uv", Some(Basic::NAME)),
        ("cuda_basic", None),
        ("cuda_ipc", Some("cuda_basic")),
        ("cuda_xth", Some("cuda_basic")),
        ("cuda_gdr", Some("cuda_basic")),
    ]);
    registry.register(Arc::new(Basic)).expect("the registry is empty");
    registry
}
