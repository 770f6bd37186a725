//! The transport between hosts.

mod address;

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::{Listener, Stream, Transport};
use crate::Plugin;
use crate::fork::Private;
pub use address::{Network, is_loopback_name};

/// Small reads are served from a buffer of this size, so that one system call brings many messages.
const READ_AHEAD: usize = 64 << 10;
/// A read this large goes straight to its target.
const DIRECT: usize = 16 << 10;

/// The TCP transport.
#[derive(Clone, Debug)]
pub struct Tcp {
    network: Network,
}

impl Tcp {
    /// A transport that listens and advertises as `network` says.
    pub fn new(network: Network) -> Self {
        Self { network }
    }
}

impl Plugin for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn priority(&self) -> i32 {
        100
    }
}

impl Transport for Tcp {
    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        let (socket, address) = self.network.bind()?;
        socket.set_nonblocking(true)?;
        Ok(Box::new(Port { bound: socket.local_addr()?, socket: Private::new(socket), address }))
    }

    fn connect(&self, address: &str, same_host: bool, limit: Duration) -> io::Result<Arc<dyn Stream>> {
        let mut failure = io::Error::new(ErrorKind::InvalidInput, format!("{address} resolves to nothing"));
        for candidate in self.network.resolve(address, same_host)? {
            match TcpStream::connect_timeout(&candidate, limit) {
                Ok(socket) => return Connection::start(socket),
                Err(error) => failure = io::Error::new(error.kind(), format!("{candidate}: {error}")),
            }
        }
        Err(failure)
    }
}

struct Port {
    socket: Private<TcpListener>,
    bound: SocketAddr,
    address: String,
}

impl Listener for Port {
    fn address(&self) -> String {
        self.address.clone()
    }

    fn is_exposed(&self) -> bool {
        !self.bound.ip().is_loopback()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn accept(&self) -> io::Result<Arc<dyn Stream>> {
        Connection::start(self.socket.accept()?.0)
    }
}

struct Connection {
    socket: Private<TcpStream>,
    input: Mutex<Input>,
}

struct Input {
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
    /// The last read emptied the socket, so asking again at once would only cost a system call.
    drained: bool,
    /// The last read was direct, so a frame's header and more bulk are likely to follow.
    in_bulk: bool,
}

impl Connection {
    fn start(socket: TcpStream) -> io::Result<Arc<dyn Stream>> {
        let socket = Private::new(socket);
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let input = Input { buffer: vec![0; READ_AHEAD].into(), start: 0, end: 0, drained: false, in_bulk: false };
        Ok(Arc::new(Self { socket, input: Mutex::new(input) }))
    }
}

impl Stream for Connection {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        let input = &mut *self.input.lock();
        if input.start == input.end {
            if std::mem::take(&mut input.drained) {
                return Err(ErrorKind::WouldBlock.into());
            }
            if target.len() >= DIRECT {
                input.in_bulk = true;
                return (&*self.socket).read(target);
            }
            // What is read ahead is copied twice, which bulk should be spared.
            let room = &mut input.buffer[..if input.in_bulk { 1024 } else { READ_AHEAD }];
            (input.start, input.end) = (0, (&*self.socket).read(room)?);
            (input.drained, input.in_bulk) = (input.end > 0 && input.end < room.len(), false);
        }
        let count = (&input.buffer[input.start..input.end]).read(target)?;
        input.start += count;
        Ok(count)
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(match slices {
            [only] => rustix::net::send(&self.socket, only, SendFlags::NOSIGNAL),
            _ => rustix::net::sendmsg(&self.socket, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
        }?)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn has_input(&self) -> bool {
        let input = self.input.lock();
        input.start < input.end
    }
}
