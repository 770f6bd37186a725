//! TLS over a wire that fails at a chosen byte.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs};

use super::Tls;
use crate::transport::Stream;

struct Wire {
    socket: UnixStream,
    /// Bytes that it takes before it is reset.
    fuse: AtomicUsize,
}

impl Stream for Wire {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut &self.socket, target)
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let most = slices[0].len().min(self.fuse.load(Relaxed));
        if most == 0 {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let count = io::Write::write(&mut &self.socket, &slices[0][..most])?;
        self.fuse.fetch_sub(count, Relaxed);
        Ok(count)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn close(&self) {}
}

fn self_signed() -> Tls {
    let papers = rcgen::generate_simple_self_signed(["worker.invalid".to_owned()]).unwrap();
    let file = env::temp_dir().join(format!("farcall-{:x}.pem", u128::from_le_bytes(crate::random())));
    fs::write(&file, papers.cert.pem() + &papers.signing_key.serialize_pem()).unwrap();
    let tls = Tls::load(&file, &file, &file);
    fs::remove_file(file).unwrap();
    tls.unwrap()
}

#[test]
fn the_peer_reads_no_byte_that_a_write_did_not_count() {
    let (near, far) = UnixStream::pair().unwrap();
    let [near, far] = [near, far].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        Arc::new(Wire { socket, fuse: AtomicUsize::new(usize::MAX) })
    });
    let tls = self_signed();
    let (writer, reader) = (tls.dial(near.clone()).unwrap(), tls.answer(far).unwrap());
    let mut bytes = vec![0; 50_000];
    while writer.is_opening() || reader.is_opening() {
        for end in [&writer, &reader] {
            assert_eq!(end.read(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        }
    }

    near.fuse.store(20_000, Relaxed);
    let counted = writer.write(&[IoSlice::new(&bytes)]).unwrap();
    assert_eq!(writer.flush().unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!((1..=counted).contains(&reader.read(&mut bytes).unwrap()));
}
