//! Whether another worker is on this host.
//!
//! Virtual machines that were restored from one snapshot have the same [`id`]. So each agent also lights a
//! [`Beacon`], which only processes of the same kernel and network namespace can see.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::fork::Private;

/// Equal for processes that share a kernel and a network namespace, and for those of its clones. Unique if
/// that cannot be told.
pub fn id() -> String {
    let id = || -> io::Result<String> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(format!("{}/{}", boot.trim(), std::fs::metadata("/proc/thread-self/ns/net")?.ino()))
    };
    id().unwrap_or_else(|_| format!("{:x}", u128::from_le_bytes(crate::random())))
}

/// This host's name.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// An abstract socket that takes no input, and whose name goes when it is dropped or its process dies.
pub struct Beacon(Private<UnixDatagram>);

fn address(number: u64) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("farcall-beacon-{number:x}")).expect("the name is short")
}

impl Beacon {
    /// Lights the beacon with this number.
    pub fn light(number: u64) -> io::Result<Self> {
        let socket = Private::open(|| UnixDatagram::bind_addr(&address(number)))?;
        socket.set_nonblocking(true)?;
        socket.shutdown(Shutdown::Read)?;
        Ok(Self(socket))
    }

    /// Whether the beacon with this number is lit on this host. Asking takes no descriptor.
    pub fn sees(&self, number: u64) -> bool {
        let sent = self.0.send_to_addr(&[], &address(number));
        !sent.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }
}
