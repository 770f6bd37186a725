//! Tests that change the whole process: they fork, or undo Rust's disregard of SIGPIPE.

use std::fs::{self, File};
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use farcall_link::fork::{self, Private};
use farcall_link::transport::shm::Shm;
use farcall_link::transport::tcp::{Network, Tcp};
use farcall_link::transport::{Blocking, Listener, Stream, Transport, relay, wait_readable};
use parking_lot::Mutex;
use rustix::fs::FileType;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{self, Pid, Resource, Rlimit, WaitOptions};

const PATIENCE: Duration = Duration::from_secs(60);
/// Each test would see the descriptors of the others.
static ALONE: Mutex<()> = Mutex::new(());

struct Child(Pid);

impl Child {
    fn start(check: impl FnOnce() -> bool) -> Self {
        // SAFETY: the child runs only `check`, and never returns to the test harness.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(check)).unwrap_or(false))),
                pid => Self(Pid::from_raw(pid).unwrap()),
            }
        }
    }

    fn passed(self) -> bool {
        process::waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap().1.exit_status() == Some(0)
    }
}

fn is_socket(fd: BorrowedFd<'_>) -> bool {
    FileType::from_raw_mode(rustix::fs::fstat(fd).unwrap().st_mode) == FileType::Socket
}

fn tcp() -> Tcp {
    Tcp::new(Network { store_host: Some("localhost".into()), ..Network::default() })
}

fn connect(transport: &dyn Transport, listener: &dyn Listener) -> (Arc<dyn Stream>, Arc<dyn Stream>) {
    thread::scope(|scope| {
        let dialed = scope.spawn(|| transport.connect(&listener.address(), true, PATIENCE).unwrap());
        wait_readable([listener.fd()], PATIENCE).unwrap();
        let accepted = listener.accept().unwrap();
        (dialed.join().unwrap(), accepted)
    })
}

fn blocking(stream: &dyn Stream) -> Blocking<'_> {
    Blocking { stream, deadline: Instant::now() + PATIENCE }
}

#[test]
fn the_generation_changes_only_in_the_child() {
    let (_alone, before) = (ALONE.lock(), fork::count_forks());
    assert!(Child::start(|| fork::generation() != before && Private::open(|| File::open("/")).is_ok()).passed());
    assert_eq!(fork::generation(), before);
}

#[test]
fn a_child_neither_ends_nor_holds_open_the_connections_of_its_parent() {
    let _alone = ALONE.lock();
    for transport in [&Shm as &dyn Transport, &tcp()] {
        let listener = transport.listen().unwrap();
        let (near, far) = connect(transport, &*listener);
        let (mut parent, mut child) = UnixStream::pair().unwrap();
        child.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let running = Child::start(|| {
            far.close();
            child.write_all(b"1").and_then(|()| child.read_exact(&mut [0])).is_ok()
        });
        parent.read_exact(&mut [0]).unwrap();
        blocking(&*near).write_all(b"still").unwrap();
        let address = listener.address();
        drop((near, listener));
        let mut heard = Vec::new();
        blocking(&*far).read_to_end(&mut heard).unwrap();
        assert_eq!(heard, b"still");
        assert_eq!(transport.connect(&address, true, PATIENCE).err().unwrap().kind(), ErrorKind::ConnectionRefused);
        parent.write_all(b"2").unwrap();
        assert!(running.passed());
    }
}

#[test]
fn a_child_keeps_a_descriptor_whose_number_was_once_private() {
    let _alone = ALONE.lock();
    let number = Private::new(File::open("/").unwrap()).as_raw_fd();
    let (socket, _other) = UnixStream::pair().unwrap();
    assert_eq!(socket.as_raw_fd(), number);
    assert!(Child::start(|| is_socket(socket.as_fd())).passed());
}

#[test]
fn a_child_with_no_free_descriptor_still_lets_go() {
    let _alone = ALONE.lock();
    let exhaust = || {
        let (stream, _far) = relay::pair().unwrap();
        process::setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
        let _files: Vec<File> = std::iter::from_fn(|| File::open("/").ok()).collect();
        Child::start(|| !is_socket(stream.fd())).passed()
    };
    assert!(Child::start(exhaust).passed());
}

#[test]
fn a_fork_catches_no_socket_that_is_being_opened_or_closed() {
    let (_alone, done) = (ALONE.lock(), AtomicBool::new(false));
    // SAFETY: `fstat` takes any number, and fills the zeroed struct.
    let names_a_socket = |fd: &i32| unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        libc::fstat(*fd, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK
    };
    let sockets = || (0..64).filter(names_a_socket).count();
    let inherited = sockets();
    let clean = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop((relay::pair(), Shm.listen(), tcp().listen()));
            }
        });
        let clean = (0..100).all(|_| Child::start(|| sockets() == inherited).passed());
        done.store(true, Relaxed);
        clean
    });
    assert!(clean);
}

#[test]
fn a_child_that_drops_a_ring_keeps_what_it_mapped_in_its_place() {
    let _alone = ALONE.lock();
    let mut streams = Some(connect(&Shm, &*Shm.listen().unwrap()));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let line = maps.lines().find(|line| line.contains("memfd:farcall")).unwrap();
    let place = ptr::without_provenance_mut(usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap());
    // SAFETY: the mapping replaces nothing, and a fault ends only the child.
    let child = Child::start(|| unsafe {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
        let page = mm::mmap_anonymous(place, 4096, ProtFlags::READ, flags).unwrap();
        drop(streams.take());
        page.cast::<u8>().read_volatile() == 0
    });
    assert!(child.passed());
}

#[test]
fn writing_to_a_peer_that_has_gone_raises_no_signal() {
    let _alone = ALONE.lock();
    let child = Child::start(|| {
        // SAFETY: the default disposition runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let listener = tcp().listen().unwrap();
        let dialed = tcp().connect(&listener.address(), true, PATIENCE).unwrap();
        dialed.close();
        let (relayed, _) = relay::pair().unwrap();
        [relayed, dialed].iter().all(|stream| {
            let slices = [IoSlice::new(b"a"), IoSlice::new(b"b")];
            stream.write(&slices[..1]).is_err() && stream.write(&slices).is_err()
        })
    });
    assert!(child.passed());
}
