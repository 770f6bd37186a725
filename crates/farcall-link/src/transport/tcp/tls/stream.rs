//! A TLS session as a stream that never waits.
//!
//! 1. `write` takes nothing until the handshake is done and all earlier records are on the wire. So
//!    the stream holds back at most one write, and only for want of room.
//! 2. `read` takes from the wire only when nothing decrypted is left.
//! 3. The wire may end without TLS's farewell, as it does when a process dies. Messages carry their
//!    lengths, so one that is cut short is never delivered.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farcall_proto::limits;
use parking_lot::Mutex;
use rustls::AlertDescription as Alert;
use rustls::{Connection, Error};

use crate::transport::Stream;

/// The most that one write encrypts: a frame and what is staged before it.
const MOST_HELD: usize = limits::FRAME + (64 << 10);

pub struct TlsStream {
    wire: Arc<dyn Stream>,
    session: Mutex<Connection>,
}

struct Wire<'a>(&'a dyn Stream);

impl Read for Wire<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        self.0.read(target)
    }
}

impl Write for Wire<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn explain(error: Error) -> io::Error {
    let cause = match &error {
        Error::InvalidCertificate(_) | Error::NoCertificatesPresented => "this worker rejects the peer's",
        Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate,
        ) => "the peer rejects this worker's",
        _ => return io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {error}")),
    };
    let remedy = "each FARCALL_TLS_CERT must be in date, serve clients and servers, and be signed by FARCALL_TLS_CA";
    io::Error::new(ErrorKind::PermissionDenied, format!("{cause} TLS certificate: {error}; {remedy}"))
}

fn must_wait(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl TlsStream {
    pub fn new(wire: Arc<dyn Stream>, mut session: Connection) -> Self {
        session.set_buffer_limit(Some(MOST_HELD));
        Self { wire, session: Mutex::new(session) }
    }

    /// Puts every finished record on the wire.
    fn transmit(&self, session: &mut Connection) -> io::Result<()> {
        while session.wants_write() {
            session.write_tls(&mut Wire(&*self.wire))?;
        }
        Ok(())
    }

    /// Decrypts some of what is on the wire, and answers it if the handshake or a failure calls for
    /// that. Returns false at the wire's end. A failure of TLS is final, and repeats.
    fn receive(&self, session: &mut Connection) -> io::Result<bool> {
        session.process_new_packets().map_err(explain)?;
        let opening = session.is_handshaking();
        if opening {
            // A wire that takes nothing more may still say why.
            let _ = self.transmit(session);
        }
        let count = session.read_tls(&mut Wire(&*self.wire))?;
        let outcome = session.process_new_packets();
        if opening || outcome.is_err() {
            let _ = self.transmit(session);
        }
        outcome.map(|_| count > 0).map_err(explain)
    }

    /// As `transmit`. A peer that rejects a certificate says so and leaves, and then that is the error.
    fn send(&self, session: &mut Connection) -> io::Result<()> {
        self.transmit(session).map_err(|error| {
            // The wire may answer one read from its memory of having been empty.
            let tries = if must_wait(&error) { 0 } else { 2 };
            let mut failures = (0..tries).filter_map(|_| self.receive(session).err());
            failures.find(|failure| failure.kind() == ErrorKind::PermissionDenied).unwrap_or(error)
        })
    }
}

impl Stream for TlsStream {
    fn read(&self, target: &mut [u8]) -> io::Result<usize> {
        let session = &mut *self.session.lock();
        loop {
            match session.reader().read(target) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => drop(self.receive(session)?),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                done => return done,
            }
        }
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let session = &mut *self.session.lock();
        while session.is_handshaking() {
            if !self.receive(session)? {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer left during the TLS handshake"));
            }
        }
        self.send(session)?;
        let count = session.writer().write_vectored(slices)?;
        // Some of these bytes may reach the peer although the wire then fails, so they count as written.
        let _reported_by_the_next_write_or_flush = self.send(session);
        Ok(count)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.wire.fd()
    }

    fn close(&self) {
        self.wire.close();
    }

    fn flush(&self) -> io::Result<()> {
        self.send(&mut self.session.lock())
    }

    fn is_opening(&self) -> bool {
        self.session.lock().is_handshaking()
    }

    fn has_input(&self) -> bool {
        let state = self.session.lock().process_new_packets();
        self.wire.has_input()
            || state.map_or(true, |state| state.plaintext_bytes_to_read() > 0 || state.peer_has_closed())
    }
}
