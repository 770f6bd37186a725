//! Streams whose bytes something else carries: the base of backends that bring their own delivery.
//!
//! Each is one end of a socket pair. The agent uses that end like any other stream, so credit, turns
//! and timeouts work unchanged, and the backend holds the other.

use std::io::{self, IoSlice, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::{Stream, send};
use crate::fork::{self, Private};

struct Relay(Private<UnixStream>);

/// The agent's end of a relay, and the backend's, which blocks.
pub fn pair() -> io::Result<(Arc<dyn Stream>, Private<UnixStream>)> {
    let (near, far) = fork::socket_pair()?;
    near.set_nonblocking(true)?;
    Ok((Arc::new(Relay(near)), far))
}

impl Stream for Relay {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(target)
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        send(self.fd(), slices)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
