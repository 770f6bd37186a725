//! Where the TCP transport listens, and what it publishes. Nothing here dials beyond loopback.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};

use farcall_link::transport::tcp::{Network, Tcp, is_loopback_name};
use farcall_link::transport::{Listener, Transport};

use crate::transports::accept;
use crate::{PATIENCE, loopback};

fn tcp(store: &str, listen: &str, advertise: &str) -> Tcp {
    let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    Tcp::new(Network { store_host: given(store), listen: given(listen), interface: None, advertise: given(advertise) })
}

fn bound(listener: &dyn Listener) -> SocketAddr {
    rustix::net::getsockname(listener.fd()).unwrap().try_into().unwrap()
}

/// The published address with `P` for the port, and whether the listener is exposed.
fn published(tcp: &Tcp) -> io::Result<(String, bool)> {
    let listener = tcp.listen()?;
    assert_eq!(listener.is_exposed(), !bound(&*listener).ip().is_loopback());
    Ok((listener.address().replace(&format!(":{}", bound(&*listener).port()), ":P"), listener.is_exposed()))
}

#[test]
fn only_literal_names_count_as_loopback() {
    for host in ["localhost", "LocalHost", "127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"] {
        assert!(is_loopback_name(host), "{host}");
    }
    for host in ["", "0.0.0.0", "::", "10.0.0.1", "localhost.example", "127.0.0.1.example"] {
        assert!(!is_loopback_name(host), "{host}");
    }
}

#[test]
fn the_settings_decide_what_is_bound_and_published() {
    for (store, listen, advertise, address, exposed) in [
        ("localhost", "", "", "127.0.0.1:P 127.0.0.1:P", false),
        ("127.0.0.2", "", "", "127.0.0.2:P 127.0.0.2:P", false),
        ("localhost", ":0", "", "127.0.0.1:P 127.0.0.1:P", false),
        ("localhost", " 127.0.0.3:0 ", "", "127.0.0.3:P 127.0.0.3:P", false),
        ("localhost", "0.0.0.0", "", "127.0.0.1:P 127.0.0.1:P", true),
        ("localhost", "", "localhost:9", "localhost:9 127.0.0.1:P", false),
        ("localhost", "", "gate.example", "gate.example:P 127.0.0.1:P", true),
        ("localhost", "127.0.0.1", "192.0.2.1:9", "192.0.2.1:9 127.0.0.1:P", false),
        ("localhost", "127.0.0.1", "2001:db8::1", "[2001:db8::1]:P 127.0.0.1:P", false),
        ("localhost", "127.0.0.1", "[2001:db8::1]", "[2001:db8::1]:P 127.0.0.1:P", false),
        ("localhost", "127.0.0.1", "[2001:db8::1]:9", "[2001:db8::1]:9 127.0.0.1:P", false),
        // Like many a hostname, this is no loopback name but resolves to a loopback address.
        ("127.1", "", "", "*:P 127.0.0.1:P", true),
    ] {
        let found = published(&tcp(store, listen, advertise)).unwrap();
        assert_eq!(found, (address.to_owned(), exposed), "{store:?} {listen:?} {advertise:?}");
    }
}

#[test]
fn ipv6_serves_like_ipv4() {
    if TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("skipped: this host has no IPv6 loopback");
    }
    for tcp in [tcp("::1", "", ""), tcp("localhost", "::1", ""), tcp("localhost", "[::1]:0", "")] {
        assert_eq!(published(&tcp).unwrap(), ("[::1]:P [::1]:P".to_owned(), false));
        let listener = tcp.listen().unwrap();
        let _stream = tcp.connect(&listener.address(), false, PATIENCE).unwrap();
        accept(&*listener);
    }
}

#[test]
fn an_interface_is_found_by_name() {
    let on = |name: &str| published(&Tcp::new(Network { interface: Some(name.into()), ..Network::default() }));
    assert_eq!(on("lo").unwrap(), ("127.0.0.1:P 127.0.0.1:P".to_owned(), false));
    assert!(on("nowhere0").unwrap_err().to_string().contains("\"nowhere0\""));
}

#[test]
fn a_worker_on_the_host_of_the_store_is_dialed_where_the_store_is() {
    let listener = tcp("127.1", "", "").listen().unwrap();
    let stream = tcp("127.0.0.5", "", "").connect(&listener.address(), false, PATIENCE).unwrap();
    let reached = SocketAddr::try_from(rustix::net::getpeername(stream.fd()).unwrap().unwrap()).unwrap();
    assert_eq!(reached, SocketAddr::from(([127, 0, 0, 5], bound(&*listener).port())));
}

#[test]
fn the_same_host_ignores_what_is_advertised() {
    let listener = tcp("localhost", "127.0.0.1", "127.0.0.6").listen().unwrap();
    let dial = |same_host| loopback().connect(&listener.address(), same_host, PATIENCE).map(drop);
    dial(true).unwrap();
    assert_eq!(dial(false).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_range_passes_over_taken_ports() {
    let taken = TcpListener::bind("127.0.0.7:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let range = port..=port.saturating_add(50);
    let listener = tcp("", &format!("127.0.0.7:{port}-{}", range.end()), "").listen().unwrap();
    assert!(range.contains(&bound(&*listener).port()) && bound(&*listener).port() != port);
    let error = tcp("", &format!("127.0.0.7:{port}"), "").listen().err().unwrap();
    assert!(error.kind() == ErrorKind::AddrInUse && error.to_string().contains(&port.to_string()), "{error}");
}

#[test]
fn a_malformed_setting_is_quoted_in_the_error() {
    let either = [":x", ":70000", ":9-3", ":1-", "127.0.0.1:", "29500", "29500-29510", "[::1", "a b", "tcp://a:1"];
    let listens = either.map(|text| (text, tcp("localhost", text, "")));
    let advertised = either.into_iter().chain([":9", "a:1-2", "a:0", "0.0.0.0", "[::]:9"]);
    for (text, tcp) in advertised.map(|text| (text, tcp("localhost", "", text))).chain(listens) {
        let error = published(&tcp).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(text), "{text}: {error}");
    }
}

#[test]
fn a_malformed_published_address_is_final() {
    for address in ["", "127.0.0.1:9", "127.0.0.1 127.0.0.1", "127.0.0.1:x 127.0.0.1:9", "*:9 127.0.0.1:9"] {
        let error = tcp("", "", "").connect(address, false, PATIENCE).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidData, "{address:?}");
    }
}
