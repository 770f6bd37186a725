//! The plain channel.

use std::io;

use super::{Arrival, Block, Channel, Route, Shipment};
use crate::{Buffer, Plugin, Pool};

/// Sends host memory within the message: read in place, and received into the tensor's own buffer.
#[derive(Clone, Copy, Debug)]
pub struct Basic;

impl Basic {
    /// Its registered name.
    pub const NAME: &str = "basic";
}

impl Plugin for Basic {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn priority(&self) -> i32 {
        0
    }
}

impl Channel for Basic {
    fn serves(&self, source: &str, target: &str) -> bool {
        (source, target) == ("cpu", "cpu")
    }

    fn send<'a>(&self, block: Block<'a>, _: &Route, _: &Pool) -> io::Result<Shipment<'a>> {
        match block {
            Block::Host(first) => Ok(Shipment { first, rest: None }),
            Block::Foreign(_) => Err(io::Error::other("the basic channel carries only host memory")),
        }
    }

    fn receive(
        &self,
        first: Buffer,
        _: &mut (dyn Iterator<Item = io::Result<Buffer>> + Send),
        _: &Route,
        _: &Pool,
    ) -> io::Result<Arrival> {
        Ok(Arrival::Host(first))
    }
}
