use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farcall::Worker;
use farcall::transport::{Listener, Plugin, Stream, Transport};
use tempfile::TempDir;

use crate::{ELEMENTS, both, builder, exercise, native};

/// Unix sockets, which count the bytes that they read.
struct Unix {
    path: PathBuf,
    count: Arc<AtomicUsize>,
}

struct Door(UnixListener, Arc<AtomicUsize>);

struct Socket(UnixStream, Arc<AtomicUsize>);

fn stream(socket: UnixStream, count: &Arc<AtomicUsize>) -> io::Result<Arc<dyn Stream>> {
    socket.set_nonblocking(true)?;
    Ok(Arc::new(Socket(socket, count.clone())))
}

impl Plugin for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    fn priority(&self) -> i32 {
        1000
    }

    fn same_host_only(&self) -> bool {
        true
    }
}

impl Transport for Unix {
    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        let listener = UnixListener::bind(&self.path)?;
        listener.set_nonblocking(true)?;
        Ok(Box::new(Door(listener, self.count.clone())))
    }

    fn connect(&self, address: &str, _: bool, _: Duration) -> io::Result<Arc<dyn Stream>> {
        stream(UnixStream::connect(address)?, &self.count)
    }
}

impl Listener for Door {
    fn address(&self) -> String {
        self.0.local_addr().unwrap().as_pathname().unwrap().display().to_string()
    }

    fn is_exposed(&self) -> bool {
        false
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn accept(&self) -> io::Result<Arc<dyn Stream>> {
        stream(self.0.accept()?.0, &self.1)
    }
}

impl Stream for Socket {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(target).inspect(|count| _ = self.1.fetch_add(*count, Relaxed))
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        (&self.0).write_vectored(slices)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Exercises a group in which some ranks have the transport. Gives the one chosen, and the bytes that it read.
fn run(has_it: [bool; 2]) -> (String, usize) {
    let (folder, count) = (TempDir::new().unwrap(), Arc::<AtomicUsize>::default());
    let workers: [Worker; 2] = both(|rank| {
        let unix = Unix { path: folder.path().join(format!("{rank}.socket")), count: count.clone() };
        builder(rank).join(if has_it[rank as usize] { native(&folder).transport(unix) } else { native(&folder) })
    });
    let chosen = workers[0].transport("w1").unwrap().unwrap();
    exercise(&workers);
    (chosen, count.load(Relaxed))
}

#[test]
fn another_transport_wins_by_priority_and_carries_the_bytes() {
    let (chosen, count) = run([true, true]);
    assert_eq!(chosen, "unix");
    assert!(count > 4 * 4 * ELEMENTS);
}

#[test]
fn a_transport_that_only_one_side_has_is_passed_over() {
    assert_eq!(run([true, false]), ("shm".into(), 0));
}
