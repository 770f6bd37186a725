//! Checks an outgoing message against the limits, and hands its tensors to their channels.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use farcall_link::channel::{AnyChannel, Basic, Block, Channel, Chunks, Route, SLACK, Shipment};
use farcall_link::{Part, Plugin};
use farcall_proto::envelope::{Contents, Routed};
use farcall_proto::pairing::Course;
use farcall_proto::tensor::Device;
use farcall_proto::{Violation, limits};
use smallvec::SmallVec;

use super::limit::Limit;
use super::pairs::{Loan, SendingEnd};
use super::transfer::bounded;
use super::{Direction, Messenger, Outgoing, routes};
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
    /// The parcels that have yet to be lent, by their place among the routed blocks.
    pub(super) loans: Vec<(usize, Loan)>,
    /// When its channels must stop waiting for their devices.
    pub(super) deadline: Option<Instant>,
}

/// Bytes that follow a message in chunks.
pub(crate) fn trailing_size(contents: &Contents) -> u64 {
    let transferred = contents.routed.iter().filter(|routed| routed.transfer.is_some());
    transferred.fold(0, |sum, routed| sum.saturating_add(routed.size))
}

impl Packed<'_> {
    /// Bytes in its parts, and in the chunks that follow it.
    pub fn size(&self) -> u64 {
        self.parts.iter().map(Part::size).fold(trailing_size(&self.contents), u64::saturating_add)
    }
}

impl Outgoing<'_> {
    /// Bytes in the body, buffers and blocks.
    pub fn size(&self) -> u64 {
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
    /// A channel may wait for its device, until `deadline`.
    pub fn pack<'a>(
        &self,
        peer: &Arc<Peer>,
        direction: Direction,
        message: Outgoing<'a>,
        deadline: Option<Instant>,
    ) -> Result<Packed<'a>, Error> {
        self.check(&message)?;
        let Outgoing { format, body, buffers, blocks, tensors, refs, context, .. } = message;
        let context = context.map(|(context, recording)| (context.id(), recording));
        let contents = Contents { format, buffers: buffers.len() as u32, tensors, context, ..Contents::default() };
        let mut parts = SmallVec::with_capacity(1 + buffers.len() + blocks.len());
        parts.push(body);
        parts.extend(buffers);
        let mut packed = Packed { contents, refs, parts, trailing: Vec::new(), loans: Vec::new(), deadline };
        let plain = !blocks.is_empty() && routes::is_plain(&self.local, peer);
        for (entry, index) in blocks.into_iter().zip(0..) {
            match entry {
                (Block::Host(part), ..) if plain => packed.parts.push(part),
                entry => self.ship(peer, direction, entry, index, &mut packed)?,
            }
        }
        Ok(packed)
    }

    /// Fails if `message` is beyond a limit, or holds a reference that cannot travel.
    pub fn check(&self, message: &Outgoing<'_>) -> Result<(), Error> {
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

    /// Adds the block with this `index` to `packed`, as the best channel that takes it wants it.
    fn ship<'a>(
        &self,
        peer: &Arc<Peer>,
        direction: Direction,
        (block, source, size): (Block<'a>, Device, u64),
        index: u32,
        packed: &mut Packed<'a>,
    ) -> Result<(), Error> {
        let target = routes::target_of(&self.local, peer, direction, &source)?;
        let limit = Limit::of_sending(&self.local, peer, packed.deadline);
        let mut declined = Vec::new();
        for channel in routes::serving(&self.local, peer, &source, &target) {
            let (name, source, target) = (channel.name(), source.clone(), target.clone());
            let failed = |error| limit.explain(&format!("channel {name} cannot send a tensor"), error);
            let mut routed =
                Routed { block: index, channel: name.into(), source, target, size, transfer: None, loan: None };
            match &**channel {
                AnyChannel::Plain(channel) => {
                    routed.transfer = self.ship_plain(&**channel, block, &routed, packed).map_err(failed)?;
                }
                AnyChannel::Peer(channel) => {
                    let Routed { channel: name, source, target, .. } = routed.clone();
                    let course = Course { channel: name, source, target };
                    let sender = self.pairs.sender(&**channel, peer, &course, packed.deadline)?;
                    let shipped = sender.map_or(Ok(false), |sender| self.ship_parcel(sender, &block, size, packed));
                    if !shipped.map_err(failed)? {
                        declined.push(channel.name());
                        continue;
                    }
                }
            }
            if name != Basic::NAME {
                packed.contents.routed.push(routed);
            }
            return Ok(());
        }
        peer.check_live()?;
        Err(routes::no_channel(&self.local, peer, &source, &target, &declined))
    }

    /// Gives the number of the chunks that will follow, if any will.
    fn ship_plain<'a>(
        &self,
        channel: &dyn Channel,
        block: Block<'a>,
        Routed { source, target, size, .. }: &Routed,
        packed: &mut Packed<'a>,
    ) -> io::Result<Option<u64>> {
        let route = Route { source: source.clone(), target: target.clone(), size: *size };
        let Shipment { first, rest } = channel.send(block, &route, &self.local.pool)?;
        packed.parts.push(first);
        let Some(chunks) = rest.filter(|_| channel.name() != Basic::NAME) else { return Ok(None) };
        let number = self.transfers.fresh_number();
        packed.trailing.push((number, bounded(chunks, *size)));
        Ok(Some(number))
    }

    /// Returns whether `sender` took the block.
    fn ship_parcel(
        &self,
        sender: SendingEnd,
        block: &Block<'_>,
        size: u64,
        packed: &mut Packed<'_>,
    ) -> io::Result<bool> {
        let Some(parcel) = sender.get().send(block, size, &self.local.pool)? else { return Ok(false) };
        let (bytes, settlement) = parcel.into_parts();
        if bytes.len() as u64 > size.saturating_add(SLACK) {
            return Err(io::Error::other(format!("its parcel exceeds the block's {size} bytes by more than {SLACK}")));
        }
        packed.parts.push(Part::owned(bytes));
        if let Some(settlement) = settlement {
            packed.loans.push((packed.contents.routed.len(), Loan { settlement, _sender: Some(sender) }));
        }
        Ok(true)
    }
}
