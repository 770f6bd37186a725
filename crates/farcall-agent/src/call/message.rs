//! A message as the runtime sees it, and its way through the channels.

use std::sync::Arc;
use std::time::Instant;

use farcall_link::channel::{Arrival, Basic, Block, Channel, Chunks, Route};
use farcall_link::{Buffer, Part};
use farcall_proto::card::Card;
use farcall_proto::envelope::{Contents, Format, Routed};
use farcall_proto::refs::Status;
use farcall_proto::tensor::{Descriptor, Device};
use farcall_proto::{Violation, WorkerId, limits};
use smallvec::SmallVec;

use super::transfer::{Transfer, bounded};
use crate::net::Peer;
use crate::{Agent, Context, Error, Ref};

/// Up to this size a message is copied at once, and sending it never waits for the link.
const QUICK: u64 = 12 << 10;

/// Which way a message goes through the device map between a caller and its callee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Through the sender's map for the receiver.
    Request,
    /// Through the inverse of the receiver's map for the sender.
    Reply,
}

/// A message to send. It is captured by the time the sending method returns.
#[derive(Default)]
pub struct Outgoing<'a> {
    /// The body's encoding.
    pub format: Format,
    /// The encoded value.
    pub body: Part<'a>,
    /// Plain bytes that the body keeps out of band.
    pub buffers: Vec<Part<'a>>,
    /// Tensor memory, with its device and size.
    pub blocks: Vec<(Block<'a>, Device, u64)>,
    /// Views of the blocks.
    pub tensors: Vec<Descriptor>,
    /// The references in the body.
    pub refs: Vec<Ref>,
    /// The autograd context, and whether gradients are being recorded in it.
    pub context: Option<(Arc<Context>, bool)>,
    /// Set by a sender that [`Agent::is_quick`] has told that there is room, and that therefore cannot wait for it.
    pub admitted: bool,
}

/// A message that has arrived.
pub struct Incoming {
    /// Its sender.
    pub from: WorkerId,
    /// The body's encoding.
    pub format: Format,
    /// The encoded value.
    pub body: Buffer,
    /// Plain bytes that the body keeps out of band.
    pub buffers: Vec<Buffer>,
    /// Views of the [blocks](Self::take_blocks), each checked to lie within its block.
    pub tensors: Vec<Descriptor>,
    /// The references in the body. Use none before [`confirm`](Self::confirm).
    pub refs: Vec<Ref>,
    /// The autograd context if it has not ended, and whether gradients are being recorded in it.
    pub context: Option<(Arc<Context>, bool)>,
    deadline: Option<Instant>,
    blocks: Vec<Buffer>,
    routed: Vec<(Routed, Option<Transfer>)>,
}

impl Incoming {
    /// Whether [`confirm`](Self::confirm) and [`take_blocks`](Self::take_blocks) will not wait.
    pub fn is_whole(&self) -> bool {
        self.routed.is_empty() && self.refs.iter().all(|reference| reference.status() != Status::Unconfirmed)
    }

    /// Waits until the owner of each reference knows of this holder, or is lost.
    pub fn confirm(&self) -> Result<(), Error> {
        self.refs.iter().try_for_each(|reference| reference.confirm(self.deadline))
    }

    /// Makes the chunks and confirmations that are still coming due by `deadline`.
    pub(super) fn expire_at(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
        self.routed.iter_mut().flat_map(|routed| &mut routed.1).for_each(|transfer| transfer.deadline = deadline);
    }

    /// The tensor memory, each block on its target device. Waits for those that are still coming.
    pub fn take_blocks(&mut self, agent: &Agent) -> Result<Vec<Arrival>, Error> {
        let mut routed = std::mem::take(&mut self.routed).into_iter().peekable();
        let arrive = |(first, index): (Buffer, u32)| {
            let Some((Routed { channel, source, target, size, .. }, transfer)) =
                routed.next_if(|next| next.0.block == index)
            else {
                return Ok(Arrival::Host(first));
            };
            let route = Route { source, target, size };
            let failed = |why: &dyn std::fmt::Display| {
                let name = &agent.card.name;
                Error::Message(format!(
                    "{name} cannot receive a tensor from {} to {} by channel {channel}: {why}",
                    route.source, route.target
                ))
            };
            let found = agent
                .config
                .channels
                .get(&channel)
                .filter(|found| found.serves(&route.source.kind, &route.target.kind));
            let mut rest = transfer.iter().flat_map(|transfer| std::iter::from_fn(|| transfer.next().transpose()));
            match found.ok_or_else(|| failed(&"it has no such channel"))?.receive(first, &mut rest, &route, &agent.pool)
            {
                Ok(Arrival::Host(buffer)) if buffer.size() as u64 != size => {
                    Err(failed(&"the block has the wrong size"))
                }
                Ok(arrival) => Ok(arrival),
                Err(error) => Err(error.downcast::<Error>().unwrap_or_else(|error| failed(&error))),
            }
        };
        std::mem::take(&mut self.blocks).into_iter().zip(0..).map(arrive).collect()
    }
}

/// A message that only lacks its envelope. Its references have not been exported.
pub(super) struct Packed<'a> {
    pub contents: Contents,
    pub refs: Vec<Ref>,
    pub parts: SmallVec<[Part<'a>; 2]>,
    pub trailing: Vec<(u64, Chunks<'a>)>,
}

fn device_map<'c>(caller: &'c Card, callee: &Card) -> &'c [(Device, Device)] {
    caller.device_maps.get(&callee.name).map_or(&[], Vec::as_slice)
}

/// Bytes that follow a message in chunks.
pub(super) fn trailing_size(contents: &Contents) -> u64 {
    contents
        .routed
        .iter()
        .filter(|routed| routed.transfer.is_some())
        .fold(0, |sum, routed| sum.saturating_add(routed.size))
}

impl Agent {
    /// Whether sending `message` to `to` neither waits nor calls a channel that may.
    pub fn is_quick(&self, to: WorkerId, message: &Outgoing<'_>) -> bool {
        let parts = message.buffers.iter().chain([&message.body]).map(Part::size);
        let size =
            parts.chain(message.blocks.iter().map(|block| block.2 + 64)).sum::<u64>() + 64 * message.refs.len() as u64;
        let peer = self.peer(to);
        let plain = |block: &(_, Device, _)| block.1 == Device::CPU;
        size <= QUICK
            && self.has_room(&peer)
            && (message.blocks.is_empty() || (message.blocks.iter().all(plain) && self.is_plain(&peer)))
    }

    /// Whether host memory goes to `peer` as it is, in requests and replies alike.
    fn is_plain(&self, peer: &Peer) -> bool {
        let is_basic = |direction| {
            self.route(peer, direction, &Device::CPU).is_ok_and(|(_, channel)| channel.name() == Basic::NAME)
        };
        peer.card.get().is_some()
            && *peer.plain.get_or_init(|| is_basic(Direction::Request) && is_basic(Direction::Reply))
    }

    /// The channels that this worker and `peer` both have, best first.
    pub(crate) fn channels_with<'p>(&self, peer: &'p Peer) -> &'p [Arc<dyn Channel>] {
        let Some(card) = peer.card.get() else { return &[] };
        peer.channels.get_or_init(|| self.config.channels.shared_with(&card.channels, card.host == self.card.host))
    }

    fn channel_for<'p>(&self, peer: &'p Peer, source: &Device, target: &Device) -> Option<&'p Arc<dyn Channel>> {
        self.channels_with(peer).iter().find(|channel| channel.serves(&source.kind, &target.kind))
    }

    /// Each pair of devices by which this worker's requests or replies can reach `to`, and its channel's name.
    pub fn routes(&self, to: &Card) -> Vec<(Device, Device, Option<String>)> {
        let (peer, requests, replies) = (self.peer(to.id), device_map(&self.card, to), device_map(to, &self.card));
        let mut pairs: Vec<_> =
            requests.iter().cloned().chain(replies.iter().map(|(a, b)| (b.clone(), a.clone()))).collect();
        pairs.push((Device::CPU, Device::CPU));
        pairs.sort_unstable();
        pairs.dedup();
        let choose = |(source, target): (Device, Device)| {
            let channel = self.channel_for(&peer, &source, &target).map(|channel| channel.name().to_owned());
            (source, target, channel)
        };
        pairs.into_iter().map(choose).collect()
    }

    /// The device on `peer` for memory from `source`, and the channel that takes it there.
    pub(crate) fn route<'p>(
        &self,
        peer: &'p Peer,
        direction: Direction,
        source: &Device,
    ) -> Result<(Device, &'p Arc<dyn Channel>), Error> {
        let me = &self.card;
        let them = peer.card.get().ok_or_else(|| Error::UnknownWorker(peer.name()))?;
        let (caller, callee) = if direction == Direction::Request { (me, them) } else { (them, me) };
        let mut pairs = device_map(caller, callee).iter();
        let mapped = match direction {
            Direction::Request => pairs.find(|pair| pair.0 == *source).map(|pair| &pair.1),
            Direction::Reply => pairs.find(|pair| pair.1 == *source).map(|pair| &pair.0),
        };
        let Some(target) = mapped.or(Some(source).filter(|source| **source == Device::CPU)) else {
            let (side, entry) = match direction {
                Direction::Request => ("Request", format!("{{\"{source}\": ...}}")),
                Direction::Reply => ("Response", format!("{{...: \"{source}\"}}")),
            };
            return Err(Error::Message(format!(
                "{side} device mapping is not available for destination {}, but found tensor on device: {source}. The TensorPipe RPC backend only supports CPU tensors by default. Move it to the CPU, or have {} call `set_device_map` on `TensorPipeRpcBackendOptions` with ({:?}, {entry})",
                them.name, caller.name, callee.name
            )));
        };
        self.channel_for(peer, source, target).map(|channel| (target.clone(), channel)).ok_or_else(|| {
            Error::Message(format!(
                "{} and {} have no channel in common from {source} to {target}. Leave _channels unset, or register such a channel on both",
                me.name, them.name
            ))
        })
    }

    pub(super) fn pack<'a>(
        &self,
        peer: &Peer,
        direction: Direction,
        message: Outgoing<'a>,
    ) -> Result<Packed<'a>, Error> {
        let Outgoing { format, body, buffers, blocks, tensors, refs, context, .. } = message;
        let too_large = |violation: Violation| Error::Message(format!("cannot send the message: {violation}"));
        for (what, count) in
            [("a tensor count", tensors.len().max(blocks.len() + buffers.len())), ("a reference count", refs.len())]
        {
            Violation::check(what, count as u64, limits::TENSORS).map_err(too_large)?;
        }
        let dimensions = tensors.iter().map(|tensor| tensor.shape.len()).max().unwrap_or(0);
        Violation::check("a dimension count", dimensions as u64, limits::DIMENSIONS).map_err(too_large)?;
        let size = buffers
            .iter()
            .map(Part::size)
            .chain(blocks.iter().map(|block| block.2))
            .fold(body.size(), u64::saturating_add);
        Violation::check("a message size", size, limits::MESSAGE - limits::ENVELOPE).map_err(too_large)?;
        if refs.iter().any(|reference| !reference.belongs_to(self)) {
            return Err(Error::Message(
                "Cannot call fork an UserRRef after deletion. It belongs to a group that has shut down".into(),
            ));
        }
        let context = context.map(|(context, recording)| (context.id(), recording));
        let contents = Contents { format, buffers: buffers.len() as u32, tensors, context, ..Contents::default() };
        let mut packed = Packed {
            contents,
            refs,
            parts: SmallVec::with_capacity(1 + buffers.len() + blocks.len()),
            trailing: Vec::new(),
        };
        packed.parts.extend([body].into_iter().chain(buffers));
        let plain = !blocks.is_empty() && self.is_plain(peer);
        for ((block, source, size), index) in blocks.into_iter().zip(0..) {
            let block = match block {
                Block::Host(part) if plain => {
                    packed.parts.push(part);
                    continue;
                }
                block => block,
            };
            let (target, channel) = self.route(peer, direction, &source)?;
            let route = Route { source, target, size };
            let shipment = channel
                .send(block, &route, &self.pool)
                .map_err(|error| Error::Message(format!("channel {} cannot send a tensor: {error}", channel.name())))?;
            packed.parts.push(shipment.first);
            if channel.name() != Basic::NAME {
                let transfer = shipment.rest.map(|chunks| {
                    let number = self.transfers.fresh_number();
                    packed.trailing.push((number, bounded(chunks, size)));
                    number
                });
                let Route { source, target, size } = route;
                packed.contents.routed.push(Routed {
                    block: index,
                    channel: channel.name().into(),
                    source,
                    target,
                    size,
                    transfer,
                });
            }
        }
        Ok(packed)
    }

    /// Checks what a peer says of a message's parts, and takes its references in. A request `enters`
    /// its autograd context; anything else only finds one that is here.
    pub(super) fn unpack(
        &self,
        peer: &Peer,
        contents: Contents,
        parts: SmallVec<[Buffer; 2]>,
        enters: bool,
    ) -> Result<Incoming, Violation> {
        let Contents { format, buffers, routed, tensors, refs, context } = contents;
        Violation::check("a tensor count", tensors.len() as u64, limits::TENSORS)?;
        let mut parts = parts.into_iter();
        let body = parts
            .next()
            .filter(|_| buffers as usize <= parts.len())
            .ok_or(Violation::Malformed("message: parts are missing"))?;
        let (buffers, blocks): (Vec<_>, Vec<_>) = (parts.by_ref().take(buffers as usize).collect(), parts.collect());
        if !routed.is_sorted_by(|a, b| a.block < b.block)
            || routed.last().is_some_and(|last| last.block as usize >= blocks.len())
        {
            return Err(Violation::Malformed("list of blocks"));
        }
        let routed_size = routed.iter().fold(0, |sum: u64, routed| sum.saturating_add(routed.size));
        Violation::check("a message size", routed_size, limits::MESSAGE)?;
        for tensor in &tensors {
            let plain = blocks.get(tensor.block as usize).ok_or(Violation::Malformed("tensor descriptor"))?;
            let found = routed.binary_search_by_key(&tensor.block, |routed| routed.block);
            tensor.validate(found.map_or(plain.size() as u64, |at| routed[at].size))?;
        }
        let with_transfer = |routed: Routed| {
            let transfer = routed.transfer.map(|number| self.open_transfer(peer.id, number, routed.size));
            (routed, transfer)
        };
        Ok(Incoming {
            from: peer.id,
            format,
            body,
            buffers,
            tensors,
            refs: self.import_refs(refs, peer.id),
            context: context.and_then(|(id, recording)| Some((self.meet_context(id, enters)?, recording))),
            deadline: None,
            blocks,
            routed: routed.into_iter().map(with_transfer).collect(),
        })
    }
}
