//! A client for torch's `TCPStore`.
//!
//! A query is a byte followed by its fields. Integers are in the server's byte order, and a key or a
//! value is a `u64` length and its bytes. Keys begin with a slash.
//!
//! ```text
//! VALIDATE     magic:u32             no reply; must come first
//! PING         nonce:u32             the nonce
//! SET          key value             no reply
//! CHECK        count:u64 key...      a byte, zero if every key exists
//! GET          key                   the value, which must exist
//! COMPARE_SET  key expected value    the value that the key now has, or `expected` if it has none
//! ```

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use farcall_agent::Store;
use parking_lot::Mutex;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const COMPARE_SET: u8 = 2;
const GET: u8 = 3;
const CHECK: u8 = 5;
const PING: u8 = 13;
const MAGIC: u32 = 0x3C85_F7CE;

/// The server's limits, past which it closes the connection.
const KEY: usize = 8 << 10;
const VALUE: usize = 8 << 20;
/// The longest wait for a connection. Ctrl-C is not heard meanwhile.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest wait for a read or a write.
const IO_TIMEOUT: Duration = Duration::from_secs(10);

/// A client for the `TCPStore` that torchrun or a Python worker hosts. It does not speak TLS.
///
/// It connects on first use, and again after an error. Keys are limited to 8 KiB and values to 8 MiB.
/// The server does not say whether an exchange took place, so `compare_set` says whether the key now has
/// the value. It is also true of a missing key if `value` is the one expected, since the server echoes that.
#[derive(Debug)]
pub struct TcpStore {
    host: String,
    port: u16,
    connection: Mutex<Option<Connection>>,
}

impl TcpStore {
    /// A client for the server at `host` and `port`.
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port, connection: Mutex::new(None) }
    }

    fn connect(&self) -> io::Result<Connection> {
        let mut failure = io::Error::new(ErrorKind::NotFound, "the host has no address");
        for address in (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs()? {
            let socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)
                .map_err(|error| io::Error::new(error.kind(), format!("nothing answers at {address}: {error}")));
            match socket.and_then(Connection::open) {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// A connection that has failed is dropped, since a late reply would answer the wrong query.
    fn exchange<T>(&self, key: &str, work: impl FnOnce(&mut Connection, &[u8]) -> io::Result<T>) -> io::Result<T> {
        let mut kept = self.connection.lock();
        let exchange = || {
            let key = field(format!("/{key}").as_bytes(), KEY)?;
            let mut connection = kept.take().map_or_else(|| self.connect(), Ok)?;
            let outcome = work(&mut connection, &key)?;
            *kept = Some(connection);
            Ok(outcome)
        };
        let (host, port) = (&self.host, self.port);
        exchange().map_err(|error: io::Error| io::Error::new(error.kind(), format!("TCPStore {host}:{port}: {error}")))
    }
}

impl Store for TcpStore {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.exchange(key, |connection, key| {
            connection.send(CHECK, &[&1u64.to_ne_bytes(), key])?;
            if connection.receive()? != [0] {
                return Ok(None);
            }
            connection.send(GET, &[key])?;
            connection.receive_value().map(Some)
        })
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.exchange(key, |connection, key| {
            connection.send(SET, &[key, &field(value, VALUE)?])?;
            connection.ping()
        })
    }

    fn compare_set(&self, key: &str, expected: Option<&[u8]>, value: &[u8]) -> io::Result<bool> {
        self.exchange(key, |connection, key| {
            connection
                .send(COMPARE_SET, &[key, &field(expected.unwrap_or_default(), VALUE)?, &field(value, VALUE)?])?;
            Ok(connection.receive_value()? == value)
        })
    }
}

fn check_size(size: u64, limit: usize) -> io::Result<usize> {
    let too_large = || io::Error::new(ErrorKind::InvalidData, format!("{size} bytes exceed the limit of {limit}"));
    usize::try_from(size).ok().filter(|size| *size <= limit).ok_or_else(too_large)
}

fn field(bytes: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    check_size(bytes.len() as u64, limit)?;
    Ok([&(bytes.len() as u64).to_ne_bytes(), bytes].concat())
}

#[derive(Debug)]
struct Connection(TcpStream);

impl Connection {
    fn open(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(IO_TIMEOUT))?;
        socket.set_write_timeout(Some(IO_TIMEOUT))?;
        let mut connection = Self(socket);
        connection.send(VALIDATE, &[&MAGIC.to_ne_bytes()])?;
        connection.ping()?;
        Ok(connection)
    }

    /// Returns once the server has carried out every earlier query.
    fn ping(&mut self) -> io::Result<()> {
        let nonce = std::process::id().to_ne_bytes();
        self.send(PING, &[&nonce])?;
        match self.receive()? == nonce {
            true => Ok(()),
            false => Err(io::Error::other("the server is no TCPStore, or requires TLS, or refuses this host")),
        }
    }

    fn send(&mut self, query: u8, fields: &[&[u8]]) -> io::Result<()> {
        self.0.write_all(&[&[&[query][..]], fields].concat().concat())
    }

    fn receive<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn receive_value(&mut self) -> io::Result<Vec<u8>> {
        let mut value = vec![0; check_size(u64::from_ne_bytes(self.receive()?), VALUE)?];
        self.0.read_exact(&mut value).map(|()| value)
    }
}
