//! Checks an outgoing message against the limits, and hands its tensors to their channels.

use farcall_link::Part;
use farcall_link::channel::{Basic, Block, Chunks, Route};
use farcall_proto::envelope::{Contents, Routed};
use farcall_proto::tensor::Device;
use farcall_proto::{Violation, limits};
use smallvec::SmallVec;

use super::transfer::bounded;
use super::{Direction, Messenger, Outgoing, channel_error, routes};
use crate::net::Peer;
use crate::{Error, Ref};

/// An envelope is encoded by allocations that cannot fail. So with more tensors, buffers and references than this,
/// the system is first asked whether it has the memory.
const MANY_ITEMS: usize = 1000;
/// More than it takes to describe, encode and queue one of them.
const BYTES_PER_ITEM: usize = 512;

/// A message that only lacks its envelope. Its references have not been exported.
pub(crate) struct Packed<'a> {
    pub contents: Contents,
    pub refs: Vec<Ref>,
    pub parts: SmallVec<[Part<'a>; 2]>,
    /// The chunks that follow it, by transfer.
    pub trailing: Vec<(u64, Chunks<'a>)>,
}

/// Bytes that follow a message in chunks.
pub(crate) fn trailing_size(contents: &Contents) -> u64 {
    let transferred = contents.routed.iter().filter(|routed| routed.transfer.is_some());
    transferred.fold(0, |sum, routed| sum.saturating_add(routed.size))
}

impl Outgoing<'_> {
    /// Bytes in the body, buffers and blocks.
    pub(super) fn size(&self) -> u64 {
        let blocks = self.blocks.iter().map(|(_, _, size)| *size);
        self.buffers.iter().map(Part::size).chain(blocks).fold(self.body.size(), u64::saturating_add)
    }

    fn check_limits(&self) -> Result<(), Violation> {
        let tensors = self.tensors.len().max(self.blocks.len() + self.buffers.len());
        let dimensions = self.tensors.iter().map(|tensor| tensor.shape.len()).max().unwrap_or(0);
        Violation::check("a tensor count", tensors as u64, limits::TENSORS)?;
        Violation::check("a reference count", self.refs.len() as u64, limits::TENSORS)?;
        Violation::check("a dimension count", dimensions as u64, limits::DIMENSIONS)?;
        Violation::check("a message size", self.size(), limits::MESSAGE - limits::ENVELOPE)
    }
}

impl Messenger {
    pub fn pack<'a>(&self, peer: &Peer, direction: Direction, message: Outgoing<'a>) -> Result<Packed<'a>, Error> {
        self.check(&message)?;
        let Outgoing { format, body, buffers, blocks, tensors, refs, context, .. } = message;
        let context = context.map(|(context, recording)| (context.id(), recording));
        let contents = Contents { format, buffers: buffers.len() as u32, tensors, context, ..Contents::default() };
        let mut parts = SmallVec::with_capacity(1 + buffers.len() + blocks.len());
        parts.push(body);
        parts.extend(buffers);
        let mut packed = Packed { contents, refs, parts, trailing: Vec::new() };
        let plain = !blocks.is_empty() && routes::is_plain(&self.local, peer);
        for (entry, index) in blocks.into_iter().zip(0..) {
            match entry {
                (Block::Host(part), ..) if plain => packed.parts.push(part),
                entry => self.ship(peer, direction, entry, index, &mut packed)?,
            }
        }
        Ok(packed)
    }

    fn check(&self, message: &Outgoing<'_>) -> Result<(), Error> {
        message.check_limits().map_err(|violation| Error::Message(format!("cannot send the message: {violation}")))?;
        if message.refs.iter().any(|reference| !reference.belongs_to(&self.references)) {
            return Err(Error::Message(
                "Cannot call fork an UserRRef after deletion. It belongs to a group that has shut down".into(),
            ));
        }
        let items = message.tensors.len() + message.buffers.len() + message.refs.len();
        if items > MANY_ITEMS && !self.local.pool.has_headroom(items * BYTES_PER_ITEM) {
            let name = self.local.name();
            return Err(Error::Memory(format!("{name} has no memory to describe {items} tensors and references")));
        }
        Ok(())
    }

    /// Adds the block with this `index` to `packed`, as its channel wants it.
    fn ship<'a>(
        &self,
        peer: &Peer,
        direction: Direction,
        (block, source, size): (Block<'a>, Device, u64),
        index: u32,
        packed: &mut Packed<'a>,
    ) -> Result<(), Error> {
        let (target, channel) = routes::route(&self.local, peer, direction, &source)?;
        let route = Route { source, target, size };
        let failed = |error| channel_error(&format!("channel {} cannot send a tensor", channel.name()), &error);
        let shipment = channel.send(block, &route, &self.local.pool).map_err(failed)?;
        packed.parts.push(shipment.first);
        if channel.name() != Basic::NAME {
            let transfer = shipment.rest.map(|chunks| {
                let number = self.transfers.fresh_number();
                packed.trailing.push((number, bounded(chunks, size)));
                number
            });
            let (Route { source, target, size }, channel) = (route, channel.name().into());
            packed.contents.routed.push(Routed { block: index, channel, source, target, size, transfer });
        }
        Ok(())
    }
}
