//! A worker's place among others: meeting them, knowing who is there, gathering, and leaving.

mod carrier;
mod gather;
mod members;
mod rendezvous;
mod shutdown;
mod store;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::roster::Roster;
use farcall_proto::shutdown::Shutdown;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::net::Peer;
pub use carrier::{Carrier, Inlet};
pub use members::{Change, Event, Target};
pub(crate) use store::Directory;
pub use store::Store;

pub(crate) struct Group {
    pub roster: RwLock<Roster>,
    /// Every worker ever heard of, this one too. One that has gone keeps a few hundred bytes here.
    peers: RwLock<FxHashMap<WorkerId, Arc<Peer>>>,
    observers: Mutex<Vec<members::Observer>>,
    /// Whether this worker wants to know of every death, and so links to every member.
    watches_all: AtomicBool,
    /// Set once a fixed-size group's roster has come: whether it was late, or why there is none.
    formed: OnceLock<Result<bool, String>>,
    /// Kept after the start only to find a rank 0 that has restarted.
    directory: Mutex<Option<Directory>>,
    seeking_rank_zero: AtomicBool,
    arrivals: Mutex<rendezvous::Arrivals>,
    mail: Mutex<gather::Mail>,
    pub shutdown: Mutex<Shutdown>,
    draining: AtomicBool,
    leaving: AtomicBool,
}

impl Group {
    pub fn new(me: &Arc<Card>) -> Self {
        let own = Peer::new(me.id);
        own.card.get_or_init(|| me.clone());
        Self {
            roster: RwLock::new(Roster::new(me.clone(), rendezvous::group_just_left())),
            peers: RwLock::new([(me.id, Arc::new(own))].into_iter().collect()),
            observers: Mutex::default(),
            watches_all: AtomicBool::new(false),
            formed: OnceLock::new(),
            directory: Mutex::default(),
            seeking_rank_zero: AtomicBool::new(false),
            arrivals: Mutex::default(),
            mail: Mutex::default(),
            shutdown: Mutex::default(),
            draining: AtomicBool::new(false),
            leaving: AtomicBool::new(false),
        }
    }
}
