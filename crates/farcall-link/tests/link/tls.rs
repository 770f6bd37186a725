//! Who TLS lets in, and what it tells those that it does not.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;

use farcall_link::transport::Transport;
use farcall_link::transport::tcp::{Tcp, Tls};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rustix::net::sockopt;

use crate::certificates::{Authority, File};
use crate::transports::{accept, connect, greeted};
use crate::{PATIENCE, blocking, loopback};

fn secure(tls: Tls) -> Tcp {
    loopback().with_tls(Some(tls))
}

/// Has the listener echo `length` bytes. Returns what each end made of it, the dialer first.
fn echo(dialer: &Tcp, listener: &Tcp, length: usize) -> (io::Result<()>, io::Result<()>) {
    let (near, far) = connect(dialer, &*listener.listen().unwrap());
    let answer = thread::spawn(move || {
        let (mut stream, mut bytes) = (blocking(&*far), vec![0; length]);
        stream.read_exact(&mut bytes).and_then(|()| stream.write_all(&bytes)).and_then(|()| stream.flush())
    });
    let (mut stream, mut bytes) = (blocking(&*near), vec![7; length]);
    let dialed = stream.write_all(&bytes).and_then(|()| stream.flush()).and_then(|()| stream.read_exact(&mut bytes));
    drop(near);
    (dialed, answer.join().unwrap())
}

#[track_caller]
fn assert_denied<T>(result: io::Result<T>, phrase: &str) {
    let error = result.err().expect("it was let in");
    assert!(error.kind() == ErrorKind::PermissionDenied && error.to_string().contains(phrase), "{error:?}");
}

/// Workers that trust `ours`, but that it must not let in.
fn outsiders(ours: &Authority) -> [Tcp; 3] {
    let expired = ours.issue(|params| params.not_after = rcgen::date_time_ymd(2001, 1, 1));
    [Authority::new("theirs").issue(|_| ()), Authority::new("ours").issue(|_| ()), expired]
        .map(|papers| secure(ours.trusted_by(papers)))
}

#[test]
fn a_dialer_with_a_bad_certificate_is_told_so() {
    let ours = Authority::new("ours");
    let only_server = ours.issue(|params| params.extended_key_usages = vec![ServerAuth]);
    for outsider in outsiders(&ours).into_iter().chain([secure(ours.trusted_by(only_server))]) {
        // With much to write, the dialer meets the closed socket before it reads.
        for length in [5, 16 << 20] {
            let (dialed, answered) = echo(&outsider, &secure(ours.member()), length);
            assert_denied(dialed, "the peer rejects this worker's TLS certificate");
            assert_denied(answered, "this worker rejects the peer's TLS certificate");
        }
    }
}

#[test]
fn a_listener_with_a_bad_certificate_is_sent_nothing() {
    let ours = Authority::new("ours");
    for outsider in outsiders(&ours) {
        let (dialed, answered) = echo(&secure(ours.member()), &outsider, 5);
        assert_denied(dialed, "this worker rejects the peer's TLS certificate");
        assert!(answered.is_err());
    }
}

#[test]
fn a_certificate_may_come_through_an_intermediate_authority() {
    let root = Authority::new("root");
    let deputy = root.delegate("deputy");
    let (certificate, key) = deputy.issue(|params| params.extended_key_usages = vec![ServerAuth, ClientAuth]);
    let worker = secure(root.trusted_by((certificate + &deputy.pem(), key)));
    let (dialed, answered) = echo(&worker, &worker, 5);
    dialed.and(answered).unwrap();
}

#[test]
fn tls_on_one_side_only_is_explained_to_the_dialer() {
    let (with, without) = (secure(Authority::new("ours").member()), loopback());
    let dial = |from: &Tcp, to: &Tcp| from.connect(&to.listen().unwrap().address(), false, PATIENCE);
    assert_denied(dial(&with, &without), "this worker uses TLS and the peer does not");
    assert_denied(dial(&without, &with), "the peer uses TLS and this worker does not");
}

#[test]
fn a_listener_with_tls_reads_no_plain_bytes() {
    let listener = secure(Authority::new("ours").member()).listen().unwrap();
    let mut stranger = TcpStream::connect(listener.address().split(' ').next().unwrap()).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let stream = accept(&*listener);
    for _ in 0..2 {
        assert_eq!(blocking(&*stream).read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn the_wire_holds_no_plain_bytes_and_takes_no_forged_ones() {
    let worker = secure(Authority::new("ours").member());
    let (near, far) = greeted(connect(&worker, &*worker.listen().unwrap()));
    blocking(&*near).write_all(b"confidential").unwrap();
    farcall_link::transport::wait_readable([far.fd()], PATIENCE).unwrap();
    let mut record = [0; 256];
    let length = rustix::io::read(far.fd(), &mut record).unwrap();
    assert!(length > 12 && !record.windows(12).any(|window| window == b"confidential"));
    record[length - 1] ^= 1;
    rustix::io::write(near.fd(), &record[..length]).unwrap();
    assert_eq!(blocking(&*far).read(&mut [0; 12]).unwrap_err().kind(), ErrorKind::InvalidData);
}

#[test]
fn a_handshake_larger_than_the_socket_buffers_finishes() {
    let ours = Authority::new("ours");
    let names = (0..1200).map(|index| format!("worker-{index}.of-a-large-group.invalid"));
    let names = names.map(|name| rcgen::SanType::DnsName(name.try_into().unwrap()));
    let worker = secure(ours.trusted_by(ours.issue(|params| params.subject_alt_names.extend(names))));
    let listener = worker.listen().unwrap();
    sockopt::set_socket_recv_buffer_size(listener.fd(), 4096).unwrap();
    let (near, far) = connect(&worker, &*listener);
    for end in [&near, &far] {
        sockopt::set_socket_send_buffer_size(end.fd(), 4096).unwrap();
    }
    // The dialer reads first, so it is a read that must push out the last flight.
    let (_, near) = greeted((far, near));
    assert!(!near.is_opening());
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let ours = Authority::new("ours");
    let ((certificate, key), (_, other_key)) = (ours.issue(|_| ()), ours.issue(|_| ()));
    let good = [&certificate, &key, &ours.pem()].map(|text| File::new(text));
    let broken = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (index, text, phrase) in [
        (0, None, "No such file"),
        (1, None, "No such file"),
        (2, None, "No such file"),
        (0, Some(key.as_str()), "holds no certificate"),
        (1, Some(certificate.as_str()), "holds no unencrypted private key"),
        (2, Some(""), "holds no certificate"),
        (1, Some(other_key.as_str()), "does not belong to the certificate"),
        (0, Some(broken), "TLS certificate"),
        (2, Some(broken), "TLS authority"),
    ] {
        let file = File::new(text.unwrap_or(""));
        let bad = if text.is_some() { file.0.clone() } else { file.0.with_extension("missing") };
        let mut paths = good.each_ref().map(|file| &file.0);
        paths[index] = &bad;
        let error = Tls::load(paths[0], paths[1], paths[2]).unwrap_err().to_string();
        assert!(error.contains(phrase) && error.contains(bad.to_str().unwrap()), "{error}");
    }
}
