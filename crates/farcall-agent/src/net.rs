//! Links to peers: opening them, reading them, writing to them.

mod accept;
mod dial;
mod links;
mod peer;

use std::io::{self, Read, Write};

use farcall_link::transport::Blocking;
use farcall_proto::{Violation, handshake};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use accept::Handshakes;
pub(crate) use dial::{DialError, Dialer};
pub(crate) use links::{Links, Urgency};
pub(crate) use peer::Peer;

fn write_step(stream: &mut Blocking<'_>, value: &impl Serialize) -> io::Result<()> {
    stream.write_all(&handshake::step(value))?;
    stream.flush()
}

/// A step that breaks the protocol gives an error of kind `InvalidData` that holds the [`Violation`].
pub(crate) fn read_step<T: DeserializeOwned>(stream: &mut Blocking<'_>, limit: u64) -> io::Result<T> {
    let invalid = |violation: Violation| io::Error::new(io::ErrorKind::InvalidData, violation);
    let mut preamble = [0; handshake::PREAMBLE];
    stream.read_exact(&mut preamble)?;
    let mut bytes = vec![0; handshake::step_length(&preamble, limit).map_err(invalid)?];
    stream.read_exact(&mut bytes)?;
    farcall_proto::decode(&bytes, "handshake").map_err(invalid)
}
