//! What Python asks about the devices of a group, and the ways between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use farcall_agent::Target;
use farcall_proto::card::Card;
use farcall_proto::devices;
use farcall_proto::tensor::Device;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::agent::PyAgent;
use crate::errors::OrRaise;
use crate::values::parse_device;

/// For each callee's name, pairs of a source and a target. Python gives each device by its name.
pub type DeviceMaps<D = String> = BTreeMap<String, Vec<(D, D)>>;
/// A transport, the common channels, and each pair of devices with its channel.
type Link = (Option<String>, Vec<String>, Vec<(String, String, Option<String>)>);

pub fn parse_devices(names: &[String]) -> PyResult<Vec<Device>> {
    names.iter().map(|name| parse_device(name)).collect()
}

pub fn parse_device_maps(maps: DeviceMaps) -> PyResult<DeviceMaps<Device>> {
    let mut parsed = DeviceMaps::new();
    for (callee, pairs) in maps {
        let pairs = pairs.iter().map(|(source, target)| Ok((parse_device(source)?, parse_device(target)?)));
        parsed.insert(callee, pairs.collect::<PyResult<_>>()?);
    }
    Ok(parsed)
}

/// The devices for the card of the worker `name`. `find_present()` is called only if an accelerator is named.
#[pyfunction]
pub fn declare_devices(
    name: &str,
    listed: Vec<String>,
    maps: DeviceMaps,
    find_present: &Bound<'_, PyAny>,
) -> PyResult<Vec<String>> {
    let listed = parse_devices(&listed)?;
    let mut present = Vec::new();
    if devices::names_an_accelerator(&listed, &parse_device_maps(maps)?) {
        present = find_present.call0()?.extract()?;
    }
    let declared = devices::declare(name, &listed, &parse_devices(&present)?).map_err(PyValueError::new_err)?;
    Ok(declared.iter().map(Device::to_string).collect())
}

/// Raises for the first fault in the group's device maps. `find_present_on(name)` gives the devices of a worker
/// that has declared none, or an empty list if it does not say.
#[pyfunction]
pub fn check_device_maps(agent: &PyAgent, find_present_on: &Bound<'_, PyAny>) -> PyResult<()> {
    let agent = &agent.0;
    let cards = match agent.card().size {
        // Those that are gone count too, so that every worker sees the same.
        Some(size) => (0..size).filter_map(|rank| agent.lookup(Target::Rank(rank.into()))).collect(),
        None if agent.id().is_client() => agent.members().into_iter().chain([agent.card().clone()]).collect(),
        None => agent.members(),
    };
    let members: Vec<&Card> = cards.iter().map(Arc::as_ref).collect();
    for map in devices::check_group(agent.card(), &members).map_err(PyValueError::new_err)? {
        let present: Vec<String> = find_present_on.call1((map.callee,))?.extract()?;
        devices::check_map(map.caller, map.callee, &parse_devices(&present)?).map_err(PyValueError::new_err)?;
    }
    Ok(())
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
