//! The built-in backend.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farcall_agent::Agent;
use farcall_link::transport::Transport;
use farcall_link::transport::tcp::Tls;
use farcall_proto::handshake::Secret;

use super::{Backend, Started, Startup};
use crate::Error;
use crate::builder::variable;
use crate::error::convert;
use crate::store::{DirectoryStore, Store, TcpStore};

/// The built-in backend, which Python workers use too. Workers meet in a [`Store`], and then link to
/// each other by the best transport that both have: shared memory on one host, and TCP between hosts.
///
/// An option that is not set here comes from its environment variable, as in Python.
///
/// ```no_run
/// use std::time::Duration;
///
/// use farcall::Worker;
/// use farcall::backend::Native;
///
/// let backend = Native::tcp("trainer-0", 29500).listen(":7000-7100").peer_timeout(Duration::from_secs(10));
/// let worker = Worker::builder("simulator", 4).world_size(5).join(backend)?;
/// # Ok::<(), farcall::Error>(())
/// ```
#[must_use]
pub struct Native {
    store: Arc<dyn Store>,
    store_host: Option<String>,
    /// Set if nobody but rank 0 can be hosting the store.
    needs_rank_zero: bool,
    listen: Option<String>,
    advertise: Option<String>,
    secret: Option<Vec<u8>>,
    tls: Option<[PathBuf; 3]>,
    peer_timeout: Option<Duration>,
    start_timeout: Option<Duration>,
    queue_limit: Option<u64>,
    transports: Vec<Arc<dyn Transport>>,
    transport_order: Option<Vec<String>>,
}

impl Native {
    /// Meets in any store. Unless told where to [`listen`](Self::listen), the worker listens on every interface.
    pub fn new(store: impl Store) -> Self {
        Self {
            store: Arc::new(store),
            store_host: None,
            needs_rank_zero: false,
            listen: None,
            advertise: None,
            secret: None,
            tls: None,
            peer_timeout: None,
            start_timeout: None,
            queue_limit: None,
            transports: Vec::new(),
            transport_order: None,
        }
    }

    /// Meets in a [`DirectoryStore`], as a group that is all Rust can.
    pub fn directory(path: impl Into<PathBuf>) -> Self {
        Self::new(DirectoryStore::new(path))
    }

    /// Meets in torch's `TCPStore`, which a Python worker or a launcher hosts. The worker listens on
    /// its route to the store.
    pub fn tcp(host: impl Into<String>, port: u16) -> Self {
        let host = host.into();
        Self { store_host: Some(host.clone()), ..Self::new(TcpStore::new(host, port)) }
    }

    /// Meets as torch's `env://` does, at `MASTER_ADDR` and `MASTER_PORT`. Unless torchrun hosts the store,
    /// rank 0 does, and must be a Python worker.
    pub fn from_env() -> Result<Self, Error> {
        let needs_rank_zero = env::var_os("TORCHELASTIC_USE_AGENT_STORE").is_none_or(|value| value != "True");
        Ok(Self { needs_rank_zero, ..Self::tcp(variable::<String>("MASTER_ADDR")?, variable("MASTER_PORT")?) })
    }

    /// Where to listen: `HOST`, `HOST:PORT` or `HOST:FIRST-LAST`, where the host may be empty (`FARCALL_LISTEN`).
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// The `HOST` or `HOST:PORT` at which other hosts reach this worker (`FARCALL_ADVERTISE`).
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// What every member must prove that it knows (`FARCALL_SECRET`). Whitespace at its ends does not count.
    pub fn secret(self, secret: impl Into<Vec<u8>>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// The PEM files for mutual TLS on every TCP link (`FARCALL_TLS_CERT`, `FARCALL_TLS_KEY` and `FARCALL_TLS_CA`).
    pub fn tls(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>, authority: impl Into<PathBuf>) -> Self {
        Self { tls: Some([certificate.into(), key.into(), authority.into()]), ..self }
    }

    /// How long a worker on another host may be silent before it is lost (`FARCALL_PEER_TIMEOUT`, 30 s).
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long to wait for the group to form (`FARCALL_START_TIMEOUT`, 30 minutes).
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// Bytes of calls to one worker that may queue here before callers wait (`FARCALL_QUEUE_LIMIT`, 4 GiB).
    pub fn queue_limit(self, bytes: u64) -> Self {
        Self { queue_limit: Some(bytes), ..self }
    }

    /// Offers a transport beside `shm` and `tcp`.
    pub fn transport(mut self, transport: impl Transport) -> Self {
        self.transports.push(Arc::new(transport));
        self
    }

    /// Offers only the transports named, and prefers them in that order.
    pub fn transports(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { transport_order: Some(names.into_iter().map(Into::into).collect()), ..self }
    }
}

/// The range that the environment variables allow.
fn checked(option: &str, timeout: Duration) -> Result<Duration, Error> {
    match timeout >= Duration::from_millis(1) {
        true => Ok(timeout.min(Duration::from_secs(1_000_000_000))),
        false => Err(Error::Start(format!("{option} must be at least 1 ms"))),
    }
}

impl Backend for Native {
    fn start(self, Startup { mut config, runtime }: Startup) -> Result<Started, Error> {
        if self.needs_rank_zero && config.rank == 0 {
            return Err(Error::Start(format!(
                "{} cannot be rank 0, which must host the TCPStore. Give rank 0 to a Python worker, launch with torchrun, or meet in a directory",
                config.name
            )));
        }
        let settings = &mut config.settings;
        settings.network.store_host = self.store_host;
        settings.network.listen = self.listen.or(settings.network.listen.take());
        settings.network.advertise = self.advertise.or(settings.network.advertise.take());
        settings.peer_timeout = checked("peer_timeout", self.peer_timeout.unwrap_or(settings.peer_timeout))?;
        settings.start_timeout = checked("start_timeout", self.start_timeout.unwrap_or(settings.start_timeout))?;
        // With a limit of one byte a caller waits for an empty queue, and with none it would wait for ever.
        settings.queue_limit = self.queue_limit.unwrap_or(settings.queue_limit).max(1);
        match self.secret.as_deref().map(<[u8]>::trim_ascii) {
            Some([]) => return Err(Error::Start("the secret is blank".into())),
            Some(secret) => settings.secret = Secret::new(secret.to_vec()),
            None => {}
        }
        if let Some([certificate, key, authority]) = &self.tls {
            let loaded = Tls::load(certificate, key, authority);
            settings.tls = Some(loaded.map_err(|error| Error::Start(error.to_string()))?);
        }
        config.transports = settings.transports();
        for transport in self.transports {
            config.transports.register(transport).map_err(|error| Error::Start(format!("transport {error}")))?;
        }
        if let Some(names) = &self.transport_order {
            let unknown = |error| Error::Start(format!("cannot choose transports: {error}"));
            config.transports.select(names).map_err(unknown)?;
        }
        Agent::join(config, runtime, self.store).map(Started).map_err(convert)
    }
}
