//! What an agent keeps for each other worker, and for itself.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use farcall_link::Outbox;
use farcall_link::channel::Channel;
use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::credit::Ledger;
use parking_lot::Mutex;

use super::links::Link;
use crate::{Departure, Error};

pub(crate) struct Peer {
    pub id: WorkerId,
    /// Unset for a worker that another has mentioned and that has not introduced itself yet.
    pub card: OnceLock<Arc<Card>>,
    pub departure: OnceLock<Arc<Departure>>,
    /// Held while a message from this peer is dispatched, so that none follows its loss.
    pub delivery: Mutex<()>,
    pub outbox: Outbox,
    pub ledger: Mutex<Ledger>,
    /// The calls that it has cancelled.
    pub cancelled: Mutex<BTreeSet<u64>>,
    pub connection: Mutex<Connection>,
    /// The channels that both have, best first.
    pub channels: OnceLock<Vec<Arc<dyn Channel>>>,
    /// Whether the basic channel serves host memory in both directions.
    pub plain: OnceLock<bool>,
    pub linked: AtomicBool,
    /// Whether a write to it is a system call, and so worth sharing among messages.
    pub costly_writes: AtomicBool,
    /// Whether bytes have come since the housekeeper last looked.
    pub heard: AtomicBool,
    /// When the last asynchronous request to it was sent, in nanoseconds since the agent began.
    pub last_request: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Connection {
    /// Two if both ends dialed at once. This worker writes only to the first, and reads both.
    pub links: Vec<Arc<Link>>,
    /// Whether a link has been asked for.
    pub wanted: bool,
    /// When to give the peer up, and why, unless that happens sooner for a better reason.
    pub doom: Option<(Instant, String)>,
    /// The housekeeper's ticks since the peer was last heard.
    pub silence: u32,
}

impl Peer {
    pub fn new(id: WorkerId) -> Self {
        Self {
            id,
            card: OnceLock::new(),
            departure: OnceLock::new(),
            delivery: Mutex::new(()),
            outbox: Outbox::default(),
            ledger: Mutex::default(),
            cancelled: Mutex::default(),
            connection: Mutex::default(),
            channels: OnceLock::new(),
            plain: OnceLock::new(),
            linked: AtomicBool::new(false),
            costly_writes: AtomicBool::new(false),
            heard: AtomicBool::new(false),
            last_request: AtomicU64::new(0),
        }
    }

    pub fn name(&self) -> String {
        self.card.get().map_or_else(|| format!("of rank {}", self.id.rank), |card| card.name.clone())
    }

    pub fn is_gone(&self) -> bool {
        self.departure.get().is_some()
    }

    pub fn check_live(&self) -> Result<(), Error> {
        self.departure.get().map_or(Ok(()), |departure| Err(Error::Lost(departure.clone())))
    }
}
