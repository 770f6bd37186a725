//! The state of one worker.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farcall_link::transport::{Listener, shm};
use farcall_link::{Pool, fork};
use farcall_proto::card::{Card, check_name};
use farcall_proto::{WorkerId, limits};

use crate::autograd::Autograd;
use crate::call::{Calls, Transfers};
use crate::group::Group;
use crate::housekeeper::Housekeeper;
use crate::net::{Handshakes, Links};
use crate::refs::References;
use crate::scheduler::Scheduler;
use crate::{Config, Error, Notify, Runtime};

/// One worker of one group. It runs until [`shutdown`](Self::shutdown), whether or not it is dropped.
pub struct Agent {
    this: Weak<Agent>,
    generation: u32,
    /// In nanoseconds; zero is none.
    timeout: AtomicU64,
    pub(crate) config: Config,
    pub(crate) card: Arc<Card>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) began: Instant,
    pub(crate) stopped: AtomicBool,
    /// Notified of changes in membership, collectives and shutdown.
    pub(crate) changed: Notify,
    pub(crate) pool: Pool,
    pub(crate) scheduler: Scheduler,
    pub(crate) housekeeper: Housekeeper,
    pub(crate) links: Links,
    pub(crate) handshakes: Handshakes,
    pub(crate) group: Group,
    pub(crate) calls: Calls,
    pub(crate) transfers: Transfers,
    pub(crate) refs: References,
    pub(crate) autograd: Autograd,
}

/// The listeners of an agent, each with its transport's name.
pub(crate) type Listeners = Vec<(String, Box<dyn Listener>)>;

impl Agent {
    /// An agent that has its threads and no peers, and holds requests until [`serve`](Self::serve).
    pub(crate) fn launch(
        config: Config,
        runtime: Arc<dyn Runtime>,
        incarnation: u64,
        listeners: Listeners,
    ) -> Result<Arc<Self>, Error> {
        check_name(&config.name).map_err(Error::Start)?;
        let ranks = config.size.unwrap_or(limits::RANKS);
        if config.rank >= ranks || ranks > limits::RANKS {
            let (rank, most) = (config.rank, limits::RANKS);
            return Err(Error::Start(format!(
                "rank {rank} is not valid: it must be below the world size ({ranks}), which is at most {most}"
            )));
        }
        if config.threads == 0 {
            return Err(Error::Start("num_worker_threads must be at least 1".into()));
        }
        let id = WorkerId { rank: config.rank, incarnation };
        let mut transports = config.transports.offers();
        transports.retain(|offer| listeners.iter().any(|(name, _)| *name == offer.name));
        let card = Arc::new(Card {
            id,
            name: config.name.clone(),
            size: config.size,
            hostname: farcall_link::hostname(),
            host: shm::host_id(),
            token: farcall_link::random(),
            transports,
            addresses: listeners.iter().map(|(_, listener)| listener.address()).collect(),
            channels: config.channels.offers(),
            devices: config.devices.clone(),
            device_maps: config.device_maps.clone(),
        });
        let failed = |error| Error::Start(format!("{} cannot start: {error}", card.name));
        let (scheduler, housekeeper) =
            (Scheduler::new(config.threads).map_err(failed)?, Housekeeper::new().map_err(failed)?);
        let agent = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            generation: fork::watch(),
            timeout: AtomicU64::new(0),
            runtime,
            began: Instant::now(),
            stopped: AtomicBool::new(false),
            changed: Notify::default(),
            pool: Pool::default(),
            scheduler,
            housekeeper,
            links: Links::default(),
            handshakes: Handshakes::default(),
            group: Group::new(&card),
            calls: Calls::default(),
            transfers: Transfers::default(),
            refs: References::new(id),
            autograd: Autograd::new(id),
            card: card.clone(),
            config,
        });
        agent.set_timeout(agent.config.timeout);
        agent.start_housekeeper(listeners).map_err(failed)?;
        agent.ensure_attention();
        Ok(agent)
    }

    pub(crate) fn handle(&self) -> Arc<Self> {
        self.this.upgrade().expect("an agent is only borrowed from its Arc")
    }

    /// This worker's card.
    pub fn card(&self) -> &Arc<Card> {
        &self.card
    }

    /// This worker's id.
    pub fn id(&self) -> WorkerId {
        self.card.id
    }

    /// What the agent was started with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The pool that receive memory comes from.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The timeout of a call that names none.
    pub fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.timeout.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    /// Sets the timeout of calls that name none.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.timeout.store(timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(0), Relaxed);
    }

    /// Whether the agent has shut down, or belongs to the process that this one was forked from.
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed) || self.is_inherited()
    }

    /// Whether this is a forked child, where the agent's locks may be held for good and its rings are unmapped.
    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub(crate) fn check_running(&self) -> Result<(), Error> {
        if self.is_stopped() { Err(Error::Stopped) } else { Ok(()) }
    }
}

/// When a wait of `timeout` that begins now ends, if it ever does.
pub fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}
