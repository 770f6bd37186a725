//! Which device a tensor goes to, and by which channel.

use std::sync::Arc;

use farcall_link::Plugin;
use farcall_link::channel::{AnyChannel, Basic};
use farcall_proto::card::Card;
use farcall_proto::pairing::Course;
use farcall_proto::tensor::Device;

use super::{Direction, Messenger};
use crate::Error;
use crate::local::Local;
use crate::net::Peer;

fn device_map<'c>(caller: &'c Card, callee: &Card) -> &'c [(Device, Device)] {
    caller.device_maps.get(&callee.name).map_or(&[], Vec::as_slice)
}

/// Each source and target by which the requests or replies of `from` can reach `to`.
fn device_pairs(from: &Card, to: &Card) -> Vec<(Device, Device)> {
    let replies = device_map(to, from).iter().map(|(target, source)| (source.clone(), target.clone()));
    let mut pairs: Vec<_> = device_map(from, to).iter().cloned().chain(replies).collect();
    pairs.push((Device::CPU, Device::CPU));
    pairs.sort_unstable();
    pairs.dedup();
    pairs
}

/// Whether host memory goes to `peer` as it is, in requests and replies alike.
pub fn is_plain(local: &Local, peer: &Peer) -> bool {
    let is_basic = |direction| {
        let target = target_of(local, peer, direction, &Device::CPU);
        let best = target.ok().and_then(|target| serving(local, peer, &Device::CPU, &target).next().cloned());
        best.is_some_and(|channel| channel.name() == Basic::NAME)
    };
    peer.card().is_some() && *peer.plain.get_or_init(|| is_basic(Direction::Request) && is_basic(Direction::Reply))
}

/// The channels that this worker and `peer` both have, best first.
pub fn channels_with<'p>(local: &Local, peer: &'p Peer) -> &'p [Arc<AnyChannel>] {
    let Some(card) = peer.card() else { return &[] };
    peer.channels.get_or_init(|| local.config.channels.shared_with(&card.channels, peer.is_near()))
}

/// Those of them that serve these devices.
pub fn serving<'p>(
    local: &Local,
    peer: &'p Peer,
    source: &'p Device,
    target: &'p Device,
) -> impl Iterator<Item = &'p Arc<AnyChannel>> + use<'p> {
    channels_with(local, peer).iter().filter(move |channel| channel.serves(source, target))
}

/// The channel of a course from `peer`, if the device maps allow that course.
pub fn channel_of<'l>(local: &'l Local, peer: &Peer, course: &Course) -> Option<&'l Arc<AnyChannel>> {
    let Course { channel, source, target } = course;
    let is_mapped = device_pairs(peer.card()?, &local.card).contains(&(source.clone(), target.clone()));
    local.config.channels.get(channel).filter(|_| is_mapped)
}

/// The device on `peer` for memory from `source`.
pub fn target_of(local: &Local, peer: &Peer, direction: Direction, source: &Device) -> Result<Device, Error> {
    let me = &local.card;
    let them = peer.card().ok_or_else(|| Error::UnknownWorker(peer.name()))?;
    let (caller, callee) = if direction == Direction::Request { (me, them) } else { (them, me) };
    let mut pairs = device_map(caller, callee).iter();
    let mapped = match direction {
        Direction::Request => pairs.find(|(from, _)| from == source).map(|(_, to)| to),
        Direction::Reply => pairs.find(|(_, to)| to == source).map(|(from, _)| from),
    };
    mapped.or(Some(source).filter(|source| **source == Device::CPU)).cloned().ok_or_else(|| {
        let (side, entry) = match direction {
            Direction::Request => ("Request", format!("{{\"{source}\": ...}}")),
            Direction::Reply => ("Response", format!("{{...: \"{source}\"}}")),
        };
        Error::Message(format!(
            "{side} device mapping is not available for destination {}, but found tensor on device: {source}. The TensorPipe RPC backend only supports CPU tensors by default. Move it to the CPU, or have {} call `set_device_map` on `TensorPipeRpcBackendOptions` with ({:?}, {entry})",
            them.name, caller.name, callee.name
        ))
    })
}

/// The error for a block that no channel takes. `declined` names those that serve its devices, and did not.
pub fn no_channel(local: &Local, peer: &Peer, source: &Device, target: &Device, declined: &[&str]) -> Error {
    let others =
        if declined.is_empty() { String::new() } else { format!(" but {}, which declined", declined.join(", ")) };
    Error::Message(format!(
        "{} and {} have no channel in common from {source} to {target}{others}. Leave _channels unset, or register such a channel on both",
        local.name(),
        peer.name()
    ))
}

impl Messenger {
    /// Each pair of devices by which this worker's requests or replies can reach `to`, and its channel's name.
    pub fn routes(&self, peer: &Peer, to: &Card) -> Vec<(Device, Device, Option<String>)> {
        let choose = |(source, target): (Device, Device)| {
            let course = |name: &str| Course { channel: name.into(), source: source.clone(), target: target.clone() };
            let mut names = serving(&self.local, peer, &source, &target).map(|channel| channel.name());
            let best = names.find(|name| !self.pairs.is_refused(peer, &course(name))).map(str::to_owned);
            (source.clone(), target.clone(), best)
        };
        device_pairs(&self.local.card, to).into_iter().map(choose).collect()
    }
}
