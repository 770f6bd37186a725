//! Checks the devices and device maps of a group, from what each worker's card declares.
//!
//! A card's devices take one of three forms:
//!
//! - The accelerators that the worker's options list.
//! - The CPU and every accelerator that the worker has, if its options list none but its maps name some.
//! - Nothing, if its options name no accelerator. It looks at its hardware only when another worker's map names it.
//!
//! Each error begins with the words that programs written for torch look for.

use std::collections::{BTreeMap, BTreeSet};

use crate::card::Card;
use crate::tensor::Device;

/// How many workers an error lists.
const NAMES_SHOWN: usize = 32;

/// A map that names accelerators of a callee that has declared none. Once it is known what the callee has,
/// [`check_map`] finishes the check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UncheckedMap<'a> {
    /// The worker whose map it is.
    pub caller: &'a Card,
    /// The name of the worker that it is for.
    pub callee: &'a str,
}

fn accelerators<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<&'a Device> {
    devices.into_iter().filter(|device| **device != Device::CPU).collect()
}

fn list<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    let names: Vec<String> = devices.into_iter().map(Device::to_string).collect();
    if names.is_empty() { "no accelerator".to_owned() } else { names.join(", ") }
}

/// Whether a worker with these options must look at its hardware before it can [`declare`] its devices.
pub fn names_an_accelerator(listed: &[Device], maps: &BTreeMap<String, Vec<(Device, Device)>>) -> bool {
    let mapped = maps.values().flatten().flat_map(|(source, target)| [source, target]);
    listed.iter().chain(mapped).any(|device| *device != Device::CPU)
}

/// The devices for the card of the worker `name`, whose options list `listed`. `present` is the CPU and each
/// accelerator that it has, or empty if it has not looked.
pub fn declare(name: &str, listed: &[Device], present: &[Device]) -> Result<Vec<Device>, String> {
    if BTreeSet::from_iter(listed).len() < listed.len() {
        return Err(format!("Node {name} has duplicated devices: {}. Give each to set_devices once", list(listed)));
    }
    let listed = accelerators(listed);
    if listed.is_empty() {
        return Ok(present.to_vec());
    }
    let absent: Vec<&Device> = listed.iter().copied().filter(|device| !present.contains(device)).collect();
    if !absent.is_empty() {
        return Err(format!(
            "Node {name} has devices with invalid indices: {}. It has {}, so take them out of set_devices",
            list(absent),
            list(accelerators(present))
        ));
    }
    Ok(listed.into_iter().cloned().collect())
}

/// Finds the first fault in a map: any worker's in a group of fixed size, and else one from or to `me`. Without
/// one, it gives the maps that are left for `me` to check.
///
/// Only a worker that has declared devices is left to ask a peer, and only one that has not is asked. So no two
/// wait for each other.
pub fn check_group<'a>(me: &Card, members: &[&'a Card]) -> Result<Vec<UncheckedMap<'a>>, String> {
    let is_dynamic = me.size.is_none();
    let by_name: BTreeMap<&str, &Card> = members.iter().map(|card| (card.name.as_str(), *card)).collect();
    let mut unchecked = Vec::new();
    for &caller in members {
        for (callee, pairs) in &caller.device_maps {
            let (is_from_me, is_to_me) = (caller.name == me.name, *callee == me.name);
            if is_dynamic && !is_from_me && !is_to_me {
                continue;
            }
            let declared = match by_name.get(callee.as_str()) {
                Some(card) => Some(card.devices.as_slice()),
                None if is_dynamic => None,
                None => return Err(no_such_callee(caller, callee, members)),
            };
            check_map(caller, callee, declared.unwrap_or_default())?;
            let targets_an_accelerator = pairs.iter().any(|(_, target)| *target != Device::CPU);
            if targets_an_accelerator && declared.is_some_and(<[Device]>::is_empty) && (is_from_me || is_dynamic) {
                unchecked.push(UncheckedMap { caller, callee });
            }
        }
    }
    Ok(unchecked)
}

fn no_such_callee(caller: &Card, callee: &str, members: &[&Card]) -> String {
    let names: Vec<&str> = members.iter().take(NAMES_SHOWN).map(|card| card.name.as_str()).collect();
    format!(
        "Node {} has invalid target node names in its device maps: no worker is named '{callee}'. \
         Give set_device_map one of {}{}",
        caller.name,
        names.join(", "),
        if members.len() > NAMES_SHOWN { ", ..." } else { "" }
    )
}

/// Checks `caller`'s map for `callee`, whose devices are in one of a card's three forms.
pub fn check_map(caller: &Card, callee: &str, callee_devices: &[Device]) -> Result<(), String> {
    let Some(pairs) = caller.device_maps.get(callee) else { return Ok(()) };
    let name = &caller.name;
    let mut source_of = BTreeMap::new();
    for (source, target) in pairs {
        let first = *source_of.entry(target).or_insert(source);
        if first != source {
            return Err(format!(
                "Node {name} has duplicated target devices in its device map for {callee}: both {first} and {source} \
                 go to {target}. Results come back by the map's inverse, so give each source a target of its own"
            ));
        }
    }
    let check_end = |end: &str, worker: &str, declared: &[Device], mut named: Vec<&Device>| {
        named.retain(|device| !declared.contains(device));
        if named.is_empty() || declared.is_empty() {
            return Ok(());
        }
        let (named, usable) = (list(named), list(accelerators(declared)));
        if declared.contains(&Device::CPU) {
            return Err(format!(
                "Node {name} has {end} devices with invalid indices in its device map for {callee}: {named}. \
                 {worker} has {usable}, so change the map"
            ));
        }
        Err(format!(
            "Node {name} has unexpected {end} devices in its device map for {callee}: {named}. \
             {worker} may use only {usable}, so add them to its set_devices, or change the map"
        ))
    };
    check_end("source", name, &caller.devices, accelerators(pairs.iter().map(|(source, _)| source)))?;
    check_end("target", callee, callee_devices, accelerators(pairs.iter().map(|(_, target)| target)))
}
