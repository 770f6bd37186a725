//! The built-in backend.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farcall_agent::{Agent, Overrides, Variables, parse_host};
use farcall_link::transport::Transport;

use super::{Backend, Started, Startup};
use crate::Error;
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
    /// Set if nobody but rank 0 can be hosting the store.
    needs_rank_zero: bool,
    overrides: Overrides,
    transports: Vec<Arc<dyn Transport>>,
    transport_order: Option<Vec<String>>,
}

impl Native {
    /// Meets in any store. Unless told where to [`listen`](Self::listen), the worker listens on every interface.
    pub fn new(store: impl Store) -> Self {
        Self {
            store: Arc::new(store),
            needs_rank_zero: false,
            overrides: Overrides::default(),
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
        // What can be no host is reported by the worker, which fails to find a route to it.
        let host = parse_host(&host).unwrap_or(host);
        let mut backend = Self::new(TcpStore::new(&host, port));
        backend.overrides.store_host = Some(host);
        backend
    }

    /// Meets as torch's `env://` does, at `MASTER_ADDR` and `MASTER_PORT`. Unless torchrun hosts the store,
    /// rank 0 does, and must be a Python worker.
    pub fn from_env() -> Result<Self, Error> {
        let variables = Variables::of_process();
        let (host, port) = variables.store_address().map_err(convert)?;
        Ok(Self { needs_rank_zero: !variables.launcher_hosts_store(port), ..Self::tcp(host, port) })
    }

    /// Where to listen: `HOST`, `HOST:PORT` or `HOST:FIRST-LAST`, where the host may be empty (`FARCALL_LISTEN`).
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.overrides.listen = Some(address.into());
        self
    }

    /// The `HOST` or `HOST:PORT` at which other hosts reach this worker (`FARCALL_ADVERTISE`).
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.overrides.advertise = Some(address.into());
        self
    }

    /// What every member must prove that it knows (`FARCALL_SECRET`). Whitespace at its ends does not count.
    pub fn secret(mut self, secret: impl Into<Vec<u8>>) -> Self {
        self.overrides.secret = Some(secret.into());
        self
    }

    /// The PEM files for mutual TLS on every TCP link (`FARCALL_TLS_CERT`, `FARCALL_TLS_KEY` and `FARCALL_TLS_CA`).
    pub fn tls(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        authority: impl Into<PathBuf>,
    ) -> Self {
        self.overrides.tls = Some([certificate.into(), key.into(), authority.into()]);
        self
    }

    /// How long a worker on another host may be silent before it is lost (`FARCALL_PEER_TIMEOUT`, 30 s).
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.overrides.peer_timeout = Some(timeout.as_secs_f64());
        self
    }

    /// How long to wait for the group to form (`FARCALL_START_TIMEOUT`, 30 minutes).
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.overrides.start_timeout = Some(timeout.as_secs_f64());
        self
    }

    /// Bytes of calls to one worker that may queue here before callers wait (`FARCALL_QUEUE_LIMIT`, 4 GiB).
    pub fn queue_limit(mut self, bytes: u64) -> Self {
        self.overrides.queue_limit = Some(bytes);
        self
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

impl Backend for Native {
    fn start(self, Startup { mut config, runtime }: Startup) -> Result<Started, Error> {
        if self.needs_rank_zero && config.rank == 0 {
            return Err(Error::Start(format!(
                "{} cannot be rank 0, which must host the TCPStore. Give rank 0 to a Python worker, launch with torchrun, or meet in a directory",
                config.name
            )));
        }
        config.settings.apply(&self.overrides).map_err(convert)?;
        config.transports = config.settings.transports();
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

/// It never shows the secret.
impl fmt::Debug for Native {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Overrides { store_host, listen, .. } = &self.overrides;
        f.debug_struct("Native").field("store_host", store_host).field("listen", listen).finish_non_exhaustive()
    }
}
