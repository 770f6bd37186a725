//! Transports carry messages: each makes ordered, reliable byte streams between two workers.

mod blocking;
pub mod relay;
pub mod shm;
pub mod tcp;

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub use blocking::{Blocking, wait_readable};
use rustix::net::{SendAncillaryBuffer, SendFlags};

use crate::{Plugin, Registry};

/// A way for workers to connect.
pub trait Transport: Plugin {
    /// Starts accepting streams. If this fails, the worker goes on with its other transports.
    fn listen(&self) -> io::Result<Box<dyn Listener>>;

    /// Connects to what a peer's [`Listener::address`] returned, waiting at most `limit`.
    ///
    /// `ConnectionRefused` must mean that nobody listens there, and `TimedOut` that somebody may.
    fn connect(&self, address: &str, same_host: bool, limit: Duration) -> io::Result<Arc<dyn Stream>>;
}

/// Accepts a transport's streams.
pub trait Listener: Send + Sync {
    /// Whatever [`Transport::connect`] needs. It is published on the worker's card.
    fn address(&self) -> String;

    /// Whether other hosts can reach it.
    fn is_exposed(&self) -> bool;

    /// Readable when `accept` may succeed.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Accepts one stream without waiting.
    fn accept(&self) -> io::Result<Arc<dyn Stream>>;
}

/// One end of a connection. No method waits: one that cannot go on fails with `WouldBlock`.
///
/// At most one thread reads and one writes at a time. Whatever the peer does may cause an error, but
/// never a panic. A stream over a socket needs only the first four methods.
pub trait Stream: Send + Sync {
    /// Reads some bytes. Zero means that the peer has gone and all that it wrote has been read.
    fn read(&self, target: &mut [u8]) -> io::Result<usize>;

    /// Writes some bytes, and returns how many. After an error, none of them reaches the peer.
    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Readable when `read` may succeed, and writable when `write` may.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Ends the connection, so that the reads of both ends come to an end.
    fn close(&self);

    /// Writes what `write` accepted and held back.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Whether the stream is still being set up with the peer, so that `write` waits for input rather
    /// than for room. Reading and writing both advance that, and [`Blocking`] knows how to wait for it.
    fn is_opening(&self) -> bool {
        false
    }

    /// Whether `read` has something to work on although `fd` is not readable.
    fn has_input(&self) -> bool {
        false
    }

    /// Whether the stream is polled in memory with `has_input`. Its `fd` is then only a doorbell,
    /// which becomes readable after `arm`, or when the peer goes.
    fn in_memory(&self) -> bool {
        false
    }

    /// Asks for the doorbell when input comes and, if `writing`, when there is room. Returns whether
    /// that is so already.
    fn arm(&self, _writing: bool) -> bool {
        self.has_input()
    }

    /// Withdraws `arm`, since a thread is polling.
    fn disarm(&self) {}

    /// Called when `fd` has been found readable, before `read`.
    fn signalled(&self) {}
}

/// Writes to a socket. A peer that has gone gives an error, whatever the program has done to SIGPIPE.
fn send(socket: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
    Ok(match slices {
        [only] => rustix::net::send(socket, only, SendFlags::NOSIGNAL),
        _ => rustix::net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
    }?)
}

/// The least that is waited for a connection, since a socket takes a timeout of zero to mean none.
const LEAST_WAIT: Duration = Duration::from_millis(1);

/// A registry of `shm` and `tcp` that also knows TensorPipe's names.
pub fn registry(tcp: tcp::Tcp) -> Registry<dyn Transport> {
    let mut registry = Registry::new(&[("uv", &["tcp"]), ("ibv", &["tcp"])]);
    for transport in [Arc::new(shm::Shm) as Arc<dyn Transport>, Arc::new(tcp)] {
        registry.register(transport).expect("the built-in names differ");
    }
    registry
}
