//! Which device a tensor goes to, and by which channel.

use std::sync::Arc;

use farcall_link::channel::{Basic, Channel};
use farcall_proto::card::Card;
use farcall_proto::tensor::Device;

use super::Direction;
use crate::Error;
use crate::local::Local;
use crate::net::Peer;

fn device_map<'c>(caller: &'c Card, callee: &Card) -> &'c [(Device, Device)] {
    caller.device_maps.get(&callee.name).map_or(&[], Vec::as_slice)
}

/// Whether host memory goes to `peer` as it is, in requests and replies alike.
pub fn is_plain(local: &Local, peer: &Peer) -> bool {
    let is_basic =
        |direction| route(local, peer, direction, &Device::CPU).is_ok_and(|(_, channel)| channel.name() == Basic::NAME);
    peer.card().is_some() && *peer.plain.get_or_init(|| is_basic(Direction::Request) && is_basic(Direction::Reply))
}

/// The channels that this worker and `peer` both have, best first.
pub fn channels_with<'p>(local: &Local, peer: &'p Peer) -> &'p [Arc<dyn Channel>] {
    let Some(card) = peer.card() else { return &[] };
    peer.channels.get_or_init(|| local.config.channels.shared_with(&card.channels, peer.is_near()))
}

fn channel_for<'p>(local: &Local, peer: &'p Peer, source: &Device, target: &Device) -> Option<&'p Arc<dyn Channel>> {
    channels_with(local, peer).iter().find(|channel| channel.serves(&source.kind, &target.kind))
}

/// Each pair of devices by which this worker's requests or replies can reach `to`, and its channel's name.
pub fn all(local: &Local, peer: &Peer, to: &Card) -> Vec<(Device, Device, Option<String>)> {
    let (requests, replies) = (device_map(&local.card, to), device_map(to, &local.card));
    let mut pairs: Vec<_> =
        requests.iter().cloned().chain(replies.iter().map(|(a, b)| (b.clone(), a.clone()))).collect();
    pairs.push((Device::CPU, Device::CPU));
    pairs.sort_unstable();
    pairs.dedup();
    let choose = |(source, target): (Device, Device)| {
        let channel = channel_for(local, peer, &source, &target).map(|channel| channel.name().to_owned());
        (source, target, channel)
    };
    pairs.into_iter().map(choose).collect()
}

/// The device on `peer` for memory from `source`, and the channel that takes it there.
pub fn route<'p>(
    local: &Local,
    peer: &'p Peer,
    direction: Direction,
    source: &Device,
) -> Result<(Device, &'p Arc<dyn Channel>), Error> {
    let me = &local.card;
    let them = peer.card().ok_or_else(|| Error::UnknownWorker(peer.name()))?;
    let (caller, callee) = if direction == Direction::Request { (me, them) } else { (them, me) };
    let mut pairs = device_map(caller, callee).iter();
    let mapped = match direction {
        Direction::Request => pairs.find(|(from, _)| from == source).map(|(_, to)| to),
        Direction::Reply => pairs.find(|(_, to)| to == source).map(|(from, _)| from),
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
    channel_for(local, peer, source, target).map(|channel| (target.clone(), channel)).ok_or_else(|| {
            Error::Message(format!(
                "{} and {} have no channel in common from {source} to {target}. Leave _channels unset, or register such a channel on both",
                me.name, them.name
            ))
        })
}
