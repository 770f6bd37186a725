//! What a worker tells others about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::tensor::Device;
use crate::{WorkerId, limits};

/// A worker's identity, and all that a peer needs to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// The worker's rank and incarnation.
    pub id: WorkerId,
    /// Its name, unique among the live members.
    pub name: String,
    /// The size of its group, or `None` in a dynamic one.
    pub size: Option<u32>,
    /// The host's name, for people.
    pub hostname: String,
    /// Equal for workers that share a kernel and a network namespace.
    pub host: String,
    /// Knowing this shows that a dialer read the card in the store or got it from a member.
    pub token: [u8; 16],
    /// The transports that it listens on.
    pub transports: Vec<Offer>,
    /// The address of each of `transports`.
    pub addresses: Vec<String>,
    /// The channels that it has.
    pub channels: Vec<Offer>,
    /// The accelerators that it may use. With the CPU among them, these are all that it has; empty, it has not looked.
    pub devices: Vec<Device>,
    /// For each callee's name, where the tensors of this worker's requests go.
    pub device_maps: BTreeMap<String, Vec<(Device, Device)>>,
    /// Some of the names that its program had defined when it joined.
    pub definitions: Definitions,
    /// Whether it is a Python worker, and so can run what is sent as a pickle.
    pub is_python: bool,
    /// Whether it wants to hear of calls that time out, so as not to start them.
    pub drops_abandoned_calls: bool,
}

/// A set of names, as their hashes. About one absent name in ten million seems to be in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definitions(Vec<u32>);

impl Definitions {
    /// The most names that a card lists.
    pub const MOST: usize = 512;

    /// Lists the first [`MOST`](Self::MOST) of `names`.
    pub fn of(names: &[String]) -> Self {
        let mut hashes: Vec<_> = names.iter().take(Self::MOST).map(|name| fnv1a(name)).collect();
        hashes.sort_unstable();
        Self(hashes)
    }

    /// Whether `name` is listed.
    pub fn contains(&self, name: &str) -> bool {
        self.0.binary_search(&fnv1a(name)).is_ok()
    }
}

fn fnv1a(name: &str) -> u32 {
    name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// A transport or channel that a worker has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// Its registered name.
    pub name: String,
    /// Higher is better.
    pub priority: i32,
}

/// Says why `name` cannot be a worker's name, if it cannot.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_:".contains(&byte);
    if name.is_empty() || name.len() > limits::NAME || !name.bytes().all(allowed) {
        let most = limits::NAME + 1;
        return Err(format!(
            "Worker name must match ^[A-Za-z0-9_:-]+$, so it must be non-empty, and be shorter than {most} bytes: got {name:?}"
        ));
    }
    Ok(())
}
