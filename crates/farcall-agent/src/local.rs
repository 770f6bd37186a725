//! What every part of an agent knows about its own worker.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use farcall_link::{Pool, fork};
use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use crate::{Agent, Config, Error, Notify, Runtime};

pub(crate) struct Local {
    pub config: Config,
    pub card: Arc<Card>,
    pub runtime: Arc<dyn Runtime>,
    pub began: Instant,
    pub pool: Pool,
    /// Notified of changes in links, membership, gathers and shutdown.
    pub news: Notify,
    pub alarm: Alarm,
    agent: Weak<Agent>,
    generation: u32,
    /// In nanoseconds; zero is none.
    timeout: AtomicU64,
    leaving: AtomicBool,
    stopped: AtomicBool,
}

impl Local {
    pub fn new(config: Config, card: Arc<Card>, runtime: Arc<dyn Runtime>, agent: Weak<Agent>) -> Arc<Self> {
        let local = Self {
            config,
            card,
            runtime,
            began: Instant::now(),
            pool: Pool::default(),
            news: Notify::default(),
            alarm: Alarm::default(),
            agent,
            generation: fork::count_forks(),
            timeout: AtomicU64::new(0),
            leaving: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        };
        local.set_timeout(local.config.timeout);
        Arc::new(local)
    }

    pub fn id(&self) -> WorkerId {
        self.card.id
    }

    pub fn name(&self) -> &str {
        &self.card.name
    }

    pub fn timeout(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.timeout.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.timeout.store(timeout.and_then(|timeout| timeout.as_nanos().try_into().ok()).unwrap_or(0), Relaxed);
    }

    /// Nanoseconds since the agent began.
    pub fn age(&self) -> u64 {
        self.began.elapsed().as_nanos() as u64
    }

    /// Notes that the worker has begun to say goodbye. Returns whether that is news.
    pub fn begin_leaving(&self) -> bool {
        !self.leaving.swap(true, SeqCst)
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.load(SeqCst)
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed) || self.is_inherited()
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    pub fn check_running(&self) -> Result<(), Error> {
        if self.is_stopped() { Err(Error::Stopped) } else { Ok(()) }
    }

    /// Fails on a client, which `lacks` something that a member has.
    pub fn check_member(&self, lacks: &str) -> Result<(), Error> {
        if self.id().is_client() { Err(Error::of_client(self.name(), lacks)) } else { Ok(()) }
    }

    pub fn keep_agent(&self) -> KeptAgent {
        KeptAgent(self.agent.upgrade())
    }
}

/// Lets a handle that the runtime holds give its agent back. No part looks inside, so each can be made without one.
pub(crate) struct KeptAgent(Option<Arc<Agent>>);

impl KeptAgent {
    pub fn get(&self) -> &Arc<Agent> {
        self.0.as_ref().expect("an agent lives while it hands anything to its runtime")
    }
}

/// Wakes the housekeeper.
#[derive(Default)]
pub(crate) struct Alarm(OnceLock<Thread>);

impl Alarm {
    pub fn ring(&self) {
        if let Some(thread) = self.0.get() {
            thread.unpark();
        }
    }

    /// Makes the calling thread the one that is woken, from `thread::park`.
    pub fn listen(&self) {
        self.0.get_or_init(thread::current);
    }
}

/// When a wait of `timeout` that begins now ends, if it ever does.
pub fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}
