//! Stores are where workers meet. Nothing else depends on one: a group outlives its store.

mod directory;
mod tcp;

pub use directory::DirectoryStore;
pub use farcall_agent::Store;
pub use tcp::TcpStore;
