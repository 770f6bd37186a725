//! What an agent is started with.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, fs};

use farcall_link::Registry;
use farcall_link::channel::{self, Channel};
use farcall_link::transport::tcp::{Network, Tcp};
use farcall_link::transport::{self, Transport};
use farcall_proto::handshake::Secret;
use farcall_proto::tensor::Device;

use crate::Error;

/// The settings that the environment can give. A host lays its own options over them.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where to listen, and what to advertise.
    pub network: Network,
    /// What peers must prove that they know.
    pub secret: Secret,
    /// How long a peer on another host may be silent or unreachable before it is lost.
    pub peer_timeout: Duration,
    /// How long to wait for the group to form.
    pub start_timeout: Duration,
    /// Bytes of requests to one peer that may queue here before callers wait.
    pub queue_limit: u64,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn number(name: &str, default: f64) -> Result<f64, Error> {
    let Some(text) = variable(name) else { return Ok(default) };
    let parsed = text.trim().parse().ok().filter(|number| (1e-3..1e18).contains(number));
    parsed.ok_or_else(|| Error::Start(format!("{name} must be a positive number, not {text:?}")))
}

fn secret() -> Result<Secret, Error> {
    let bytes =
        match (env::var_os("FARCALL_SECRET").filter(|value| !value.is_empty()), variable("FARCALL_SECRET_FILE")) {
            (None, None) => return Ok(Secret::default()),
            (Some(secret), None) => secret.into_encoded_bytes(),
            (None, Some(path)) => fs::read(&path)
                .map_err(|error| Error::Start(format!("cannot read FARCALL_SECRET_FILE {path}: {error}")))?,
            (Some(_), Some(_)) => {
                return Err(Error::Start("set only one of FARCALL_SECRET and FARCALL_SECRET_FILE".into()));
            }
        };
    match bytes.trim_ascii() {
        [] => Err(Error::Start("the secret in FARCALL_SECRET or FARCALL_SECRET_FILE is blank".into())),
        secret => Ok(Secret::new(secret.to_vec())),
    }
}

impl Settings {
    /// Reads the `FARCALL_*` variables, and `TP_SOCKET_IFNAME`.
    pub fn from_env() -> Result<Self, Error> {
        let seconds = |name, default| number(name, default).map(|seconds| Duration::from_secs_f64(seconds.min(1e9)));
        Ok(Self {
            network: Network {
                store_host: None,
                listen: variable("FARCALL_LISTEN"),
                interface: variable("TP_SOCKET_IFNAME"),
                advertise: variable("FARCALL_ADVERTISE"),
            },
            secret: secret()?,
            peer_timeout: seconds("FARCALL_PEER_TIMEOUT", 30.0)?,
            start_timeout: seconds("FARCALL_START_TIMEOUT", 1800.0)?,
            queue_limit: number("FARCALL_QUEUE_LIMIT", (4u64 << 30) as f64)? as u64,
        })
    }

    /// The built-in transports, set up by these settings.
    pub fn transports(&self) -> Result<Registry<dyn Transport>, Error> {
        Ok(transport::registry(Tcp::new(self.network.clone())))
    }
}

/// Everything that an agent is started with.
#[derive(Clone)]
pub struct Config {
    /// The worker's name.
    pub name: String,
    /// Its rank.
    pub rank: u32,
    /// The size of its group, or `None` for a dynamic one.
    pub size: Option<u32>,
    /// How many users' functions may run at once.
    pub threads: usize,
    /// The timeout of a call that names none. `None` waits for ever.
    pub timeout: Option<Duration>,
    /// The transports to offer.
    pub transports: Registry<dyn Transport>,
    /// The channels to offer.
    pub channels: Registry<dyn Channel>,
    /// The accelerators that this worker may use.
    pub devices: Vec<Device>,
    /// For each callee's name, where the tensors of requests go. Replies take the inverse.
    pub device_maps: BTreeMap<String, Vec<(Device, Device)>>,
    /// What the environment can set.
    pub settings: Settings,
}

impl Config {
    /// torch's defaults, and the built-in transports and channels.
    pub fn new(name: String, rank: u32, size: Option<u32>, settings: Settings) -> Result<Self, Error> {
        Ok(Self {
            name,
            rank,
            size,
            threads: 16,
            timeout: Some(Duration::from_secs(60)),
            transports: settings.transports()?,
            channels: channel::registry(),
            devices: Vec::new(),
            device_maps: BTreeMap::new(),
            settings,
        })
    }
}
