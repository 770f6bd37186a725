//! What the network keeps for each other worker, and for its own.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use farcall_link::channel::AnyChannel;
use farcall_link::{Outbox, Pool};
use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::envelope::Envelope;
use farcall_proto::frame::Assembler;
use farcall_proto::session::Terms;
use parking_lot::{Mutex, MutexGuard};

use super::links::Link;
use crate::local::Local;
use crate::{Departure, Error};

/// A peer's reader lock. There is no assembler once the session has ended.
pub(super) type Reader<'a> = MutexGuard<'a, Option<Box<Assembler<Pool>>>>;

pub(crate) struct Peer {
    pub id: WorkerId,
    /// Unset for a worker that is no member: one that another has mentioned, or that has not answered yet.
    introduction: OnceLock<Introduction>,
    pub(super) departure: OnceLock<Arc<Departure>>,
    pub(super) reader: Mutex<Option<Box<Assembler<Pool>>>>,
    pub outbox: Outbox,
    pub(super) contact: Mutex<Contact>,
    pub(super) linked: AtomicBool,
    pub(super) costly_writes: AtomicBool,
    /// Whether its input waits for memory.
    pub(super) stalled: AtomicBool,
    /// Whether a snapshot has passed between the two, or was about to.
    pub(super) has_relayed: AtomicBool,
    /// Whether anything else has, or this worker has asked to learn of its death.
    is_needed: AtomicBool,
    /// The channels that both have, best first.
    pub channels: OnceLock<Vec<Arc<AnyChannel>>>,
    /// Whether the basic channel serves host memory in both directions.
    pub plain: OnceLock<bool>,
    /// When the last asynchronous request to it was sent, in nanoseconds since the agent began.
    pub last_request: AtomicU64,
}

struct Introduction {
    card: Arc<Card>,
    near: bool,
}

#[derive(Default)]
pub(super) struct Contact {
    pub link: Option<Arc<Link>>,
    /// Whether a dial for a link is queued or under way.
    pub dialing: bool,
    /// When the last one began.
    pub dialed: Option<Instant>,
    /// Why its last link ended, or else why the last dial failed.
    pub trouble: Option<String>,
    /// Whether a dial that may fail is queued or under way.
    pub trying: bool,
    /// When the last such dial failed.
    pub tried_in_vain: Option<Instant>,
    /// When to give up a worker that has only been mentioned.
    pub expiry: Option<Instant>,
}

pub(super) fn nameless(id: WorkerId) -> String {
    if id.is_client() { "that was a client".into() } else { format!("of rank {}", id.rank) }
}

impl Peer {
    pub(super) fn new(local: &Local, id: WorkerId) -> Self {
        let settings = &local.config.settings;
        let terms = Terms { patience: settings.peer_timeout, reply_limit: settings.queue_limit };
        Self {
            id,
            introduction: OnceLock::new(),
            departure: OnceLock::new(),
            reader: Mutex::new(Some(Box::new(Assembler::new(local.pool.clone())))),
            outbox: Outbox::new(local.id() < id, terms),
            contact: Mutex::default(),
            linked: AtomicBool::new(false),
            costly_writes: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
            has_relayed: AtomicBool::new(false),
            is_needed: AtomicBool::new(false),
            channels: OnceLock::new(),
            plain: OnceLock::new(),
            last_request: AtomicU64::new(0),
        }
    }

    pub(super) fn introduce(&self, card: Arc<Card>, near: bool) {
        self.introduction.get_or_init(|| Introduction { card, near });
        self.contact.lock().expiry = None;
    }

    pub fn card(&self) -> Option<&Arc<Card>> {
        Some(&self.introduction.get()?.card)
    }

    /// Whether it is a member on this host.
    pub fn is_near(&self) -> bool {
        self.introduction.get().is_some_and(|introduction| introduction.near)
    }

    pub fn name(&self) -> String {
        self.card().map_or_else(|| nameless(self.id), |card| card.name.clone())
    }

    pub fn departure(&self) -> Option<&Arc<Departure>> {
        self.departure.get()
    }

    pub fn is_gone(&self) -> bool {
        self.departure().is_some()
    }

    pub fn check_live(&self) -> Result<(), Error> {
        self.departure().map_or(Ok(()), |departure| Err(Error::lost(departure.clone())))
    }

    /// Notes a message that is about to be sent to it, or has come from it.
    pub fn note_traffic(&self, envelope: &Envelope) {
        if envelope.is_relayed() { self.has_relayed.store(true, SeqCst) } else { self.note_need() }
    }

    /// Sees to it that its silence loses it.
    pub fn note_need(&self) {
        if !self.is_needed.load(SeqCst) {
            self.is_needed.store(true, SeqCst);
        }
    }

    /// Whether the two are in touch only to pass snapshots on. Its silence then does not lose it.
    pub(super) fn is_incidental(&self) -> bool {
        self.has_relayed.load(SeqCst) && !self.is_needed.load(SeqCst)
    }

    /// Whether a link serves it now.
    pub fn is_linked(&self) -> bool {
        self.linked.load(SeqCst)
    }

    /// Whether one ever has.
    pub fn has_linked(&self) -> bool {
        self.outbox.session().has_linked()
    }

    /// Whether a write to it is a system call, and so worth sharing among messages.
    pub fn has_costly_writes(&self) -> bool {
        self.costly_writes.load(Relaxed)
    }

    /// The transport of its link.
    pub fn transport(&self) -> Option<String> {
        self.contact.lock().link.as_ref().map(|link| link.transport.clone())
    }
}
