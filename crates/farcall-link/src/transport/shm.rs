//! The same-host transport: a ring for each direction in a memfd, passed over a Unix socket.
//!
//! The socket has an abstract name and the memory has none, so nothing outlives a crash. After the
//! handover the socket is the doorbell, and its end shows the peer's death. Only a process of the same
//! user is given memory, or trusted with ours.

mod ring;
mod segment;
#[cfg(all(test, not(loom)))]
mod tests;

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer};
use rustix::net::{AddressFamily, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::{LEAST_WAIT, Listener, Stream, Transport};
use crate::Plugin;
use crate::fork::Private;
use ring::{Consumer, Producer};
use segment::{Half, Segment};

/// The shared-memory transport.
#[derive(Clone, Copy, Debug)]
pub struct Shm;

impl Plugin for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn priority(&self) -> i32 {
        200
    }

    fn same_host_only(&self) -> bool {
        true
    }
}

fn check_user(socket: &UnixStream) -> io::Result<()> {
    if net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid() {
        Ok(())
    } else {
        Err(io::Error::new(ErrorKind::PermissionDenied, "the other process belongs to another user"))
    }
}

impl Transport for Shm {
    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        let name = format!("farcall-{:x}", u128::from_le_bytes(crate::random()));
        let socket = Private::open(|| UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?))?;
        socket.set_nonblocking(true)?;
        Ok(Box::new(ShmListener { socket, name }))
    }

    fn connect(&self, address: &str, _same_host: bool, limit: Duration) -> io::Result<Arc<dyn Stream>> {
        let (start, address) = (Instant::now(), SocketAddrUnix::new_abstract_name(address.as_bytes())?);
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let socket = Private::open(|| Ok(UnixStream::from(open()?)))?;
        // Connecting waits while the listener's queue is full, which that of a stopped process becomes.
        socket.set_write_timeout(Some(limit.max(LEAST_WAIT)))?;
        net::connect(&socket, &address).map_err(unanswered)?;
        check_user(&socket)?;
        socket.set_read_timeout(Some(limit.saturating_sub(start.elapsed()).max(LEAST_WAIT)))?;
        let segment = Segment::open(receive_memory(&socket)?)?;
        Ok(ShmStream::start(socket, segment, 0))
    }
}

fn unanswered(error: Errno) -> io::Error {
    if matches!(error, Errno::AGAIN | Errno::INTR) { ErrorKind::TimedOut.into() } else { error.into() }
}

fn receive_memory(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
        .map_err(unanswered)?;
    // This is how Linux says that it had no descriptor to give.
    if received.flags.contains(net::ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    memory.ok_or_else(|| io::Error::other("the peer gave no shared memory"))
}

struct ShmListener {
    socket: Private<UnixListener>,
    name: String,
}

impl Listener for ShmListener {
    fn address(&self) -> String {
        self.name.clone()
    }

    fn is_exposed(&self) -> bool {
        false
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn accept(&self) -> io::Result<Arc<dyn Stream>> {
        let socket = Private::open(|| Ok(self.socket.accept()?.0))?;
        check_user(&socket)?;
        let memory = Segment::create()?;
        let (fds, mut space) = ([memory.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let segment = Segment::open(&memory)?;
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        Ok(ShmStream::start(socket, segment, 1))
    }
}

struct ShmStream {
    socket: Private<UnixStream>,
    input: Consumer<Half>,
    output: Producer<Half>,
    ended: AtomicBool,
}

impl ShmStream {
    fn start(socket: Private<UnixStream>, segment: Arc<Segment>, side: usize) -> Arc<dyn Stream> {
        let (input, output) = (Consumer::new(segment.half(side)), Producer::new(segment.half(1 - side)));
        Arc::new(Self { socket, input, output, ended: AtomicBool::new(false) })
    }

    /// A full socket has rung already, and a closed one is noticed by reading.
    fn ring(&self) {
        let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }
}

impl Stream for ShmStream {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        // Loaded first, so that all that the peer wrote before it went is seen. Pairs with `signalled`.
        let ended = self.ended.load(Acquire);
        match self.input.read(target, || self.ring())? {
            0 if !ended => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match self.output.write(slices, || self.ring())? {
            0 if self.ended.load(Acquire) => Err(ErrorKind::BrokenPipe.into()),
            0 => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn has_input(&self) -> bool {
        self.input.has_input() || self.ended.load(Acquire)
    }

    fn in_memory(&self) -> bool {
        true
    }

    fn arm(&self, writing: bool) -> bool {
        self.input.arm() | (writing && self.output.arm()) | self.ended.load(Acquire)
    }

    fn disarm(&self) {
        self.input.disarm();
        self.output.disarm();
    }

    fn signalled(&self) {
        match net::recv(&self.socket, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.ended.store(true, Release),
        }
    }
}
