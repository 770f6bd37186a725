//! What an agent is started with.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use farcall_link::Registry;
use farcall_link::channel::{self, Channel};
use farcall_link::transport::tcp::{Network, Tcp, Tls};
use farcall_link::transport::{self, Transport};
use farcall_proto::handshake::Secret;
use farcall_proto::tensor::Device;

use crate::Error;

/// The settings that the environment can give. A runtime lays its own options over them.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where to listen, and what to advertise.
    pub network: Network,
    /// What peers must prove that they know.
    pub secret: Secret,
    /// The certificates that every TCP link uses, if any.
    pub tls: Option<Tls>,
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

const TLS: [&str; 3] = ["FARCALL_TLS_CERT", "FARCALL_TLS_KEY", "FARCALL_TLS_CA"];

/// `paths` are the values of [`TLS`].
fn tls(paths: [Option<OsString>; 3]) -> Result<Option<Tls>, Error> {
    match paths.map(|path| path.filter(|path| !path.is_empty())) {
        [None, None, None] => Ok(None),
        [Some(certificate), Some(key), Some(authority)] => {
            let loaded = Tls::load(Path::new(&certificate), Path::new(&key), Path::new(&authority));
            loaded.map(Some).map_err(|error| Error::Start(format!("{error}. Check {}", TLS.join(", "))))
        }
        paths => {
            let unset: Vec<_> =
                TLS.into_iter().zip(paths).filter_map(|(name, path)| path.is_none().then_some(name)).collect();
            Err(Error::Start(format!("TLS needs all of {}: set {} too", TLS.join(", "), unset.join(" and "))))
        }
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
            tls: tls(TLS.map(env::var_os))?,
            peer_timeout: seconds("FARCALL_PEER_TIMEOUT", 30.0)?,
            start_timeout: seconds("FARCALL_START_TIMEOUT", 1800.0)?,
            queue_limit: number("FARCALL_QUEUE_LIMIT", (4u64 << 30) as f64)? as u64,
        })
    }

    /// The built-in transports, set up by these settings.
    pub fn transports(&self) -> Registry<dyn Transport> {
        transport::registry(Tcp::new(self.network.clone()).with_tls(self.tls.clone()))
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
    pub fn new(name: String, rank: u32, size: Option<u32>, settings: Settings) -> Self {
        Self {
            name,
            rank,
            size,
            threads: 16,
            timeout: Some(Duration::from_secs(60)),
            transports: settings.transports(),
            channels: channel::registry(),
            devices: Vec::new(),
            device_maps: BTreeMap::new(),
            settings,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(paths: [&str; 3]) -> Result<Option<Tls>, String> {
        tls(paths.map(|path| Some(path.into()))).map_err(|error| error.to_string())
    }

    #[test]
    fn tls_takes_all_three_variables_or_none() {
        assert!(tls([None, None, None]).unwrap().is_none() && given(["", "", ""]).unwrap().is_none());
        assert!(given(["a", "", ""]).unwrap_err().contains("set FARCALL_TLS_KEY and FARCALL_TLS_CA too"));
        assert!(given(["", "b", "c"]).unwrap_err().contains("set FARCALL_TLS_CERT too"));
    }

    #[test]
    fn a_missing_tls_file_is_named() {
        let error = given(["missing/worker.pem", "missing/worker.key", "missing/ca.pem"]).unwrap_err();
        assert!(error.contains("missing/worker.pem") && error.contains("FARCALL_TLS_CERT"), "{error}");
    }
}
