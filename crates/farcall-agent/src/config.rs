//! What an agent is started with. The Python package and the `farcall` crate both read their settings here.
//!
//! A value that makes no sense is an error that names its variable or option.

mod launcher;
mod secret;
mod variables;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use farcall_link::Registry;
use farcall_link::channel::{self, AnyChannel};
use farcall_link::transport::tcp::{Network, Tcp, Tls};
use farcall_link::transport::{self, Transport};
use farcall_proto::WorkerId;
use farcall_proto::handshake::Secret;
use farcall_proto::tensor::Device;

use crate::Error;
pub use launcher::{check_rank, parse_host};
pub use variables::Variables;

/// The settings that the environment can give. A runtime lays its own options over them, as [`Overrides`].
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
    /// Bytes on each GPU that may hold tensors on their way to other workers of this host.
    pub cuda_ipc_limit: u64,
}

/// What a program has set in place of the environment. Each field is the one of [`Settings`] or its [`Network`].
#[derive(Clone, Default)]
pub struct Overrides {
    /// The host of the store.
    pub store_host: Option<String>,
    /// Where to listen.
    pub listen: Option<String>,
    /// What to advertise.
    pub advertise: Option<String>,
    /// The secret, as a file would hold it.
    pub secret: Option<Vec<u8>>,
    /// The files of the certificate, its key and the authority.
    pub tls: Option<[PathBuf; 3]>,
    /// In seconds.
    pub peer_timeout: Option<f64>,
    /// In seconds.
    pub start_timeout: Option<f64>,
    /// In bytes.
    pub queue_limit: Option<u64>,
}

impl Overrides {
    /// The network that these and the variables give. It reads no file, since a secret's may be a pipe, which can
    /// be read only once.
    pub fn network(&self, variables: &Variables) -> Result<Network, Error> {
        let mut network = network(variables)?;
        self.apply_to_network(&mut network);
        Ok(network)
    }

    fn apply_to_network(&self, network: &mut Network) {
        network.store_host.clone_from(&self.store_host);
        if let Some(listen) = &self.listen {
            network.listen = variables::unless_blank(listen);
        }
        if let Some(advertise) = &self.advertise {
            network.advertise = variables::unless_blank(advertise);
        }
    }
}

fn network(variables: &Variables) -> Result<Network, Error> {
    Ok(Network {
        store_host: None,
        listen: variables.text("FARCALL_LISTEN")?,
        interface: variables.text("TP_SOCKET_IFNAME")?,
        advertise: variables.text("FARCALL_ADVERTISE")?,
    })
}

const TLS: [&str; 3] = ["FARCALL_TLS_CERT", "FARCALL_TLS_KEY", "FARCALL_TLS_CA"];

fn tls(variables: &Variables) -> Result<Option<Tls>, Error> {
    match TLS.map(|name| variables.path(name)) {
        [None, None, None] => Ok(None),
        [Some(certificate), Some(key), Some(authority)] => {
            load_tls(&[certificate, key, authority], &TLS.join(", ")).map(Some)
        }
        paths => {
            let unset: Vec<_> =
                TLS.into_iter().zip(paths).filter_map(|(name, path)| path.is_none().then_some(name)).collect();
            Err(Error::Start(format!("TLS needs all of {}: set {} too", TLS.join(", "), unset.join(" and "))))
        }
    }
}

fn load_tls([certificate, key, authority]: &[PathBuf; 3], source: &str) -> Result<Tls, Error> {
    Tls::load(certificate, key, authority).map_err(|error| Error::Start(format!("{error}. Check {source}")))
}

fn timeout(option: &str, seconds: f64) -> Result<Duration, Error> {
    let too_short = || Error::Start(format!("{option} must be positive and at least 1 ms, not {seconds} s"));
    variables::timeout_of(seconds).ok_or_else(too_short)
}

impl Settings {
    /// Reads the `FARCALL_*` variables, and `TP_SOCKET_IFNAME`.
    pub fn from_env() -> Result<Self, Error> {
        Self::read(&Variables::of_process())
    }

    fn read(variables: &Variables) -> Result<Self, Error> {
        Ok(Self {
            network: network(variables)?,
            secret: secret::from_variables(variables)?,
            tls: tls(variables)?,
            peer_timeout: variables.timeout("FARCALL_PEER_TIMEOUT")?.unwrap_or(Duration::from_secs(30)),
            start_timeout: variables.timeout("FARCALL_START_TIMEOUT")?.unwrap_or(Duration::from_secs(1800)),
            queue_limit: variables.bytes("FARCALL_QUEUE_LIMIT")?.unwrap_or(4 << 30),
            cuda_ipc_limit: variables.bytes_or_zero("FARCALL_CUDA_IPC_LIMIT")?.unwrap_or(1 << 30),
        })
    }

    /// Lays a program's options over these settings.
    pub fn apply(&mut self, overrides: &Overrides) -> Result<(), Error> {
        overrides.apply_to_network(&mut self.network);
        if let Some(bytes) = &overrides.secret {
            self.secret = secret::from_bytes(bytes, "the option `secret`")?;
        }
        if let Some(paths) = &overrides.tls {
            self.tls = Some(load_tls(paths, "the option `tls`")?);
        }
        if let Some(seconds) = overrides.peer_timeout {
            self.peer_timeout = timeout("peer_timeout", seconds)?;
        }
        if let Some(seconds) = overrides.start_timeout {
            self.start_timeout = timeout("start_timeout", seconds)?;
        }
        if let Some(bytes) = overrides.queue_limit {
            // With a limit of one byte a caller waits for an empty queue, and with none it would wait for ever.
            self.queue_limit = bytes.max(1);
        }
        Ok(())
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
    /// Its rank, or [`WorkerId::CLIENT_RANK`].
    pub rank: u32,
    /// The size of its group, or `None` for a dynamic one.
    pub size: Option<u32>,
    /// How many users' functions may run at once.
    pub threads: usize,
    /// The timeout of a call that names none. `None` waits for ever.
    pub timeout: Option<Duration>,
    /// Whether a queued call is dropped once it has timed out, or its caller is gone.
    pub drops_abandoned_calls: bool,
    /// The transports to offer.
    pub transports: Registry<dyn Transport>,
    /// The channels to offer.
    pub channels: Registry<AnyChannel>,
    /// The accelerators that this worker may use.
    pub devices: Vec<Device>,
    /// For each callee's name, where the tensors of requests go. Replies take the inverse.
    pub device_maps: BTreeMap<String, Vec<(Device, Device)>>,
    /// The names that the program has defined, which peers may then send in place of code.
    pub definitions: Vec<String>,
    /// Whether the runtime is Python's.
    pub is_python: bool,
    /// What the environment can set.
    pub settings: Settings,
}

impl Config {
    /// The same as [`new`](Self::new) for a client, which gets a name for people to tell it by.
    pub fn of_client(settings: Settings) -> Self {
        let name = format!("client-{}-{:04x}", std::process::id(), u16::from_le_bytes(farcall_link::random()));
        Self::new(name, WorkerId::CLIENT_RANK, None, settings)
    }

    /// Whether it is a client's.
    pub fn is_client(&self) -> bool {
        self.rank == WorkerId::CLIENT_RANK
    }

    /// torch's defaults, and the built-in transports and channels.
    pub fn new(name: String, rank: u32, size: Option<u32>, settings: Settings) -> Self {
        Self {
            name,
            rank,
            size,
            threads: 16,
            timeout: Some(Duration::from_secs(60)),
            drops_abandoned_calls: false,
            transports: settings.transports(),
            channels: channel::registry(),
            devices: Vec::new(),
            device_maps: BTreeMap::new(),
            definitions: Vec::new(),
            is_python: false,
            settings,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(paths: [&str; 3]) -> Result<Option<Tls>, String> {
        let pairs: Vec<_> = TLS.into_iter().zip(paths).collect();
        tls(&Variables::of(&pairs)).map_err(|error| error.to_string())
    }

    #[test]
    fn an_option_overrides_its_variable_and_leaves_the_others() {
        let variables = Variables::of(&[
            ("FARCALL_LISTEN", ":7000"),
            ("FARCALL_ADVERTISE", "gate"),
            ("TP_SOCKET_IFNAME", "eth0\r"),
            ("FARCALL_PEER_TIMEOUT", "5s"),
            ("FARCALL_START_TIMEOUT", "2min"),
            ("FARCALL_QUEUE_LIMIT", "8MiB"),
        ]);
        let mut settings = Settings::read(&variables).unwrap();
        let overrides = Overrides {
            listen: Some(" :8000 ".into()),
            advertise: Some(String::new()),
            peer_timeout: Some(0.5),
            ..Overrides::default()
        };
        settings.apply(&overrides).unwrap();
        for Network { listen, interface, advertise, .. } in [settings.network, overrides.network(&variables).unwrap()] {
            assert_eq!((listen, interface, advertise), (Some(":8000".into()), Some("eth0".into()), None));
        }
        assert_eq!(settings.peer_timeout, Duration::from_millis(500));
        assert_eq!((settings.start_timeout, settings.queue_limit), (Duration::from_secs(120), 8 << 20));
    }

    #[test]
    fn an_option_that_makes_no_sense_is_named() {
        for (name, overrides) in [
            ("peer_timeout", Overrides { peer_timeout: Some(f64::NAN), ..Overrides::default() }),
            ("start_timeout", Overrides { start_timeout: Some(0.0), ..Overrides::default() }),
            ("`secret`", Overrides { secret: Some(b"\n".to_vec()), ..Overrides::default() }),
            ("`tls`", Overrides { tls: Some(Default::default()), ..Overrides::default() }),
        ] {
            let error = Settings::read(&Variables::of(&[])).unwrap().apply(&overrides).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn tls_takes_all_three_variables_or_none() {
        assert!(tls(&Variables::of(&[])).unwrap().is_none() && given(["", "", ""]).unwrap().is_none());
        assert!(given(["a", "", ""]).unwrap_err().contains("set FARCALL_TLS_KEY and FARCALL_TLS_CA too"));
        assert!(given(["", "b", "c"]).unwrap_err().contains("set FARCALL_TLS_CERT too"));
    }

    #[test]
    fn a_missing_tls_file_is_named() {
        let error = given(["missing/worker.pem", "missing/worker.key", "missing/ca.pem"]).unwrap_err();
        assert!(error.contains("missing/worker.pem") && error.contains("FARCALL_TLS_CERT"), "{error}");
    }
}
