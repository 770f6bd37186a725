//! Channels that keep state for each peer, and learn what became of each block.

use std::io;
use std::sync::Arc;

use farcall_proto::tensor::Device;

use super::{Arrival, Block};
use crate::{Plugin, Pool};

/// A way to move tensor memory that has a [`Sender`] and a [`Receiver`] for each [`Pair`] of devices on two workers.
/// This suits memory that the receiver fetches itself, as with RDMA.
///
/// 1. The first block for a pair opens its sender, and waits until the other worker has opened the receiver, for at
///    most 10 seconds. Until that has happened, blocks go by the next channel.
/// 2. If either cannot be opened, the channel has *declined* the pair, and the next channel serves it. An error of
///    the kind `OutOfMemory` is tried again after a second, and any other is final. One of the kind `Unsupported` is
///    not worth a warning.
/// 3. Each [`Parcel`] is settled exactly once.
/// 4. A sender is dropped once its peer is gone or this worker has left, after its last parcel is settled. A receiver
///    is dropped then too, but not before the messages that had arrived for it. Both drops may wait.
pub trait PeerChannel: Plugin {
    /// As [`Channel::serves`](super::Channel::serves).
    fn serves(&self, source: &str, target: &str) -> bool;

    /// Gives the sender for `pair`, and a greeting of at most 64 KiB for its receiver.
    fn open_sender(&self, pair: Pair) -> io::Result<(Box<dyn Sender>, Parcel)>;

    /// Gives the receiver for `pair`. This is the place to try whether the peer can be reached.
    fn open_receiver(&self, pair: Pair, greeting: &[u8]) -> io::Result<Box<dyn Receiver>>;
}

/// The sending end of a [`Pair`]. Many threads use it at once.
pub trait Sender: Send + Sync {
    /// Captures `block`, which has `size` bytes, on the thread that sends it. The parcel may be larger than the block
    /// by at most 64 KiB. `None` leaves this one block to the next channel, and an error fails its call.
    fn send(&self, block: &Block<'_>, size: u64, pool: &Pool) -> io::Result<Option<Parcel>>;
}

/// The receiving end of a [`Pair`]. Many threads use it at once, and parcels come in any order.
pub trait Receiver: Send + Sync {
    /// Rebuilds a block of `size` bytes from its parcel, in memory that owes nothing to the sender. An error fails
    /// its call.
    fn receive(&self, parcel: &[u8], size: u64, pool: &Pool) -> io::Result<Arrival>;

    /// Takes in what the sender gave to [`Pair::tell`], on a thread that may wait.
    fn hear(&self, _parcel: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// What became of a [`Parcel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The receiver has taken it in.
    Consumed,
    /// The receiver has failed to, or never will try.
    Discarded,
    /// The workers have parted. The peer may still be alive, and reading.
    PeerGone,
}

/// Bytes for a receiver: a block, or where to find it.
#[must_use]
pub struct Parcel {
    bytes: Vec<u8>,
    settlement: Option<Settlement>,
}

impl std::fmt::Debug for Parcel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Parcel").field("size", &self.bytes.len()).finish_non_exhaustive()
    }
}

impl Parcel {
    /// A parcel whose sender need not know what becomes of it.
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, settlement: None }
    }

    /// A parcel that is settled by a call of `settle`. That may come on a thread that reads links, so it must not
    /// wait: see [`Pair::spawn`].
    pub fn with_settlement(bytes: Vec<u8>, settle: impl FnOnce(Outcome) + Send + 'static) -> Self {
        Self { bytes, settlement: Some(Settlement(Some(Box::new(settle)))) }
    }

    #[doc(hidden)]
    pub fn into_parts(self) -> (Vec<u8>, Option<Settlement>) {
        (self.bytes, self.settlement)
    }
}

/// The duty to settle a parcel. Dropping it says that the parcel was discarded.
pub struct Settlement(Option<Box<dyn FnOnce(Outcome) + Send>>);

impl Settlement {
    /// Tells the sender.
    pub fn settle(mut self, outcome: Outcome) {
        if let Some(settle) = self.0.take() {
            settle(outcome);
        }
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        if let Some(settle) = self.0.take() {
            settle(Outcome::Discarded);
        }
    }
}

/// One device on a sending worker, and one on a receiving worker.
#[derive(Clone)]
#[non_exhaustive]
pub struct Pair {
    /// The other worker's name.
    pub peer: String,
    /// Whether it is on this host.
    pub same_host: bool,
    /// Whether it is this very worker.
    pub same_worker: bool,
    /// The sender's device.
    pub source: Device,
    /// The receiver's device.
    pub target: Device,
    services: Arc<dyn Services>,
}

impl std::fmt::Debug for Pair {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pair")
            .field("peer", &self.peer)
            .field("source", &self.source)
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}

/// What the agent does for a [`Pair`].
pub trait Services: Send + Sync {
    /// See [`Pair::tell`].
    fn tell(&self, parcel: Parcel);

    /// See [`Pair::spawn`].
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);
}

impl Pair {
    #[doc(hidden)]
    pub fn new(
        peer: String,
        [same_host, same_worker]: [bool; 2],
        [source, target]: [Device; 2],
        services: Arc<dyn Services>,
    ) -> Self {
        Self { peer, same_host, same_worker, source, target, services }
    }

    /// From the sender: has the receiver [`hear`](Receiver::hear) `parcel`, which holds at most 64 KiB. Never waits.
    pub fn tell(&self, parcel: Parcel) {
        self.services.tell(parcel);
    }

    /// Runs `job` soon, on a thread that may wait.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.services.spawn(Box::new(job));
    }
}
