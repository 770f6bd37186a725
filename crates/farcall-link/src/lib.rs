//! How bytes get from one worker to another, and the `unsafe` of sockets and shared memory.
//!
//! [Transports](transport) carry messages and [channels](channel) carry tensor memory. Each kind has
//! one [`Registry`]. This crate is internal to farcall, which re-exports what extensions need.

mod buffer;
pub mod bulk;
pub mod channel;
pub mod fork;
pub mod host;
mod outbox;
mod part;
mod poller;
mod pool;
pub mod region;
mod registry;
pub mod transport;

pub use buffer::Buffer;
pub use outbox::{Outbox, Pumped, Ticket, Withdrawn};
pub use part::Part;
pub use poller::{Poller, Wakening};
pub use pool::Pool;
pub use registry::{Plugin, Registry, RegistryError};

/// A random number from the operating system.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// Whether `error` says that the system is short of descriptors or memory, rather than anything about a peer.
pub fn is_shortage(error: &std::io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}
