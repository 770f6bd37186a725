//! The stores in which workers meet. This crate is internal to farcall; programs use `farcall::store`.

#![forbid(unsafe_code)]

mod directory;
mod tcp;

pub use directory::DirectoryStore;
pub use tcp::TcpStore;
