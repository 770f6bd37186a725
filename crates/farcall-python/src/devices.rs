//! What Python asks about the devices of a group, and the ways between them.

use std::collections::BTreeMap;

use farcall_agent::Target;
use farcall_proto::card::Card;
use farcall_proto::tensor::Device;
use pyo3::prelude::*;

use crate::agent::PyAgent;
use crate::errors::OrRaise;

/// A worker's name, devices and device maps.
type Declaration = (String, Vec<String>, BTreeMap<String, Vec<(String, String)>>);
/// A transport, the common channels, and each pair of devices with its channel.
type Link = (Option<String>, Vec<String>, Vec<(String, String, Option<String>)>);

fn declaration(card: &Card) -> Declaration {
    let names = |pairs: &[(Device, Device)]| pairs.iter().map(|(a, b)| (a.to_string(), b.to_string())).collect();
    let maps = card.device_maps.iter().map(|(callee, pairs)| (callee.clone(), names(pairs)));
    (card.name.clone(), card.devices.iter().map(ToString::to_string).collect(), maps.collect())
}

/// What each member says of its devices, by rank. In a group of fixed size those that are gone count too,
/// so that every worker sees the same.
#[pyfunction]
pub fn declared_devices(agent: &PyAgent) -> Vec<Declaration> {
    let agent = &agent.0;
    let cards = match agent.card().size {
        Some(size) => (0..size).filter_map(|rank| agent.lookup(Target::Rank(rank.into()))).collect(),
        None => agent.members(),
    };
    cards.iter().map(|card| declaration(card)).collect()
}

/// How this worker is joined to the one named.
#[pyfunction]
pub fn link_to(py: Python<'_>, agent: &PyAgent, name: &str) -> PyResult<Link> {
    let agent = &agent.0;
    let card = py.detach(|| agent.find(Target::Name(name))).or_raise(py)?;
    let status = agent.link_status(card.id);
    let routes = agent.routes(&card).into_iter();
    let routes = routes.map(|(source, target, channel)| (source.to_string(), target.to_string(), channel));
    Ok((status.transport, status.channels, routes.collect()))
}
