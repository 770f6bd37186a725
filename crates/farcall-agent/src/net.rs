//! A session with each peer, and the links that serve them: opening, reading, writing and replacing them.
//!
//! 1. A peer's reader lock is held while its link is read, while what was read is delivered, and while its link
//!    changes or its session ends. So nothing is read past a bookmark, and no message follows a loss.
//! 2. A peer that needs a link and has a card has one dial queued or under way.
//! 3. Only [`Network::lose`] and its kin end a session, and each tells [`Upcalls::lost`] once.

mod accept;
mod dial;
mod dial_queue;
mod handshake;
mod links;
mod peer;
mod sessions;
#[cfg(test)]
mod tests;
mod widening;

use std::io;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farcall_link::Buffer;
use farcall_link::host::Beacon;
use farcall_link::transport::Listener;
use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind};
use farcall_proto::frame::{self, Fate};
use farcall_proto::handshake::{Refusal, Standing};
use farcall_proto::roster::Listing;
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::local::{Local, deadline};
use crate::scheduler::{Polled, Scheduler};
use crate::status::{Stacks, Status};
use crate::throttle::Throttle;
use crate::{Departure, Error};
pub(crate) use handshake::{DialError, Dialer, Distance, Handshakes};
pub(crate) use links::Urgency;
pub(crate) use peer::Peer;
pub(crate) use sessions::Ending;

/// How long a worker that another has mentioned may take to introduce itself.
const INTRODUCTION: Duration = Duration::from_secs(5);

/// The listeners of an agent, each with its transport's name.
pub(crate) type Listeners = Vec<(String, Box<dyn Listener>)>;

/// A message that has ended.
pub(crate) struct Delivery {
    pub envelope: Envelope,
    /// Empty unless its fate is to be whole.
    pub parts: SmallVec<[Buffer; 2]>,
    /// As its head declares.
    pub size: u64,
    pub fate: Fate,
}

/// What the network needs from the rest of the agent. No method may wait, or enter the runtime.
pub(crate) trait Upcalls: Send + Sync {
    /// Takes a message, under its sender's reader lock. An error ends the session.
    fn deliver(&self, from: &Arc<Peer>, delivery: Delivery) -> Result<(), Ending>;

    /// Says that the replies to `peer` have drained, so that its calls may start again.
    fn drained(&self, peer: &Peer);

    /// Gives the outcome of [`Network::try_link`].
    fn tried(&self, peer: &Peer, is_linked: bool);

    /// Says that a session has ended. `settled` means that the peer left no reference in flight.
    fn lost(&self, peer: &Peer, departure: Arc<Departure>, settled: bool);

    /// Says that a worker has become a member or a client, under the roster's lock.
    fn met(&self, card: &Card);

    /// What to say of this worker in a hello.
    fn standing(&self) -> Standing;

    /// Makes a member of a worker that has dialed with this `standing`, or that has answered a dial. Gives the
    /// roster if it needs one.
    fn admit(&self, card: &Card, standing: Option<Standing>) -> Result<(Arc<Peer>, Option<Listing>), Refusal>;

    /// Whether this worker has joined, and so can say who has gone.
    fn has_joined(&self) -> bool;

    fn status(&self) -> Status;

    /// Unlike the others, this waits for a moment.
    fn stacks(&self) -> Stacks;
}

#[derive(Default)]
struct Peers {
    /// Every worker ever heard of, this one too, but for clients that are forgotten. One that has gone keeps about a kilobyte here.
    all: FxHashMap<WorkerId, Arc<Peer>>,
    /// The others whose sessions have not ended.
    live: FxHashMap<WorkerId, Arc<Peer>>,
}

pub(crate) struct Network {
    this: Weak<Network>,
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    upcalls: Weak<dyn Upcalls>,
    /// Without one, equal host ids are believed.
    beacon: Mutex<Option<Beacon>>,
    peers: RwLock<Peers>,
    links: links::Links,
    handshakes: Arc<Handshakes>,
    acceptor: accept::Acceptor,
    dials: dial_queue::Dials,
    /// In nanoseconds, the longest that [`tick`](Self::tick) may be apart.
    tick: AtomicU64,
    shortage: Throttle,
}

impl Network {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        upcalls: Weak<dyn Upcalls>,
        beacon: Option<Beacon>,
    ) -> Arc<Self> {
        let own = Peer::new(local, local.id());
        own.introduce(local.card.clone(), true);
        let all = [(own.id, Arc::new(own))].into_iter().collect();
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            local: local.clone(),
            scheduler: scheduler.clone(),
            upcalls,
            beacon: Mutex::new(beacon),
            peers: RwLock::new(Peers { all, live: FxHashMap::default() }),
            links: links::Links::default(),
            handshakes: Arc::default(),
            acceptor: accept::Acceptor::default(),
            dials: dial_queue::Dials::default(),
            tick: AtomicU64::new(sessions::LONGEST_TICK.as_nanos() as u64),
            shortage: Throttle::default(),
        })
    }

    /// Starts the threads that read, accept and dial. They are there from the start, so that a worker which can
    /// start no more can still link.
    pub fn start(&self, listeners: Listeners) -> io::Result<()> {
        self.scheduler.start(self.this.clone())?;
        self.tick_within(self.peer(self.local.id()).outbox.session().heartbeat_interval());
        if self.local.id().is_client() {
            return self.start_dialer();
        }
        if listeners.is_empty() {
            return Ok(());
        }
        self.start_dialer()?;
        self.start_acceptor(listeners)
    }

    /// Closes the listeners and every unfinished handshake, once the worker has stopped.
    pub fn stop(&self) {
        self.dials.stop();
        self.handshakes.close_all();
        self.acceptor.stop();
        self.beacon.lock().take();
    }

    fn handle(&self) -> Arc<Self> {
        self.this.upgrade().expect("a network is only borrowed from its Arc")
    }

    /// The peer with this id. One that is new is given up unless it soon introduces itself, which no client does to
    /// another.
    pub fn peer(&self, id: WorkerId) -> Arc<Peer> {
        self.find(id).unwrap_or_else(|| {
            let patience = if id.is_client() && self.local.id().is_client() { Duration::ZERO } else { INTRODUCTION };
            self.add_peer(id, Some(Instant::now() + patience))
        })
    }

    pub fn find(&self, id: WorkerId) -> Option<Arc<Peer>> {
        self.peers.read().all.get(&id).cloned()
    }

    fn add_peer(&self, id: WorkerId, expiry: Option<Instant>) -> Arc<Peer> {
        let Peers { all, live } = &mut *self.peers.write();
        let add = || {
            let peer = Arc::new(Peer::new(&self.local, id));
            peer.contact.lock().expiry = expiry;
            live.insert(id, peer.clone());
            peer
        };
        all.entry(id).or_insert_with(add).clone()
    }

    /// The peer of a member's card, or of a client's.
    pub fn add_member(&self, card: &Card) -> Arc<Peer> {
        let peer = self.add_peer(card.id, None);
        if peer.card().is_none() {
            peer.introduce(Arc::new(card.clone()), self.distance(card) == Distance::Near);
        }
        peer
    }

    /// Tells the parts that keep their own list of workers of a new one.
    pub fn report_meeting(&self, card: &Card) {
        if let Some(upcalls) = self.upcalls.upgrade() {
            upcalls.met(card);
        }
    }

    fn distance(&self, card: &Card) -> Distance {
        Distance::of(card, &self.local.card.host, self.beacon.lock().as_ref())
    }

    /// The other members that are not known to be gone.
    pub fn live_members(&self) -> Vec<Arc<Peer>> {
        self.live_with_cards(|id| !id.is_client())
    }

    /// This member's clients.
    pub fn live_clients(&self) -> Vec<Arc<Peer>> {
        self.live_with_cards(WorkerId::is_client)
    }

    fn live_with_cards(&self, concerns: impl Fn(WorkerId) -> bool) -> Vec<Arc<Peer>> {
        self.peers.read().live.values().filter(|peer| concerns(peer.id) && peer.card().is_some()).cloned().collect()
    }

    /// Keeps nothing more of a client that has gone.
    pub fn forget(&self, client: WorkerId) {
        let _peer = self.peers.write().all.remove(&client);
    }

    fn live_peers(&self) -> Vec<Arc<Peer>> {
        self.peers.read().live.values().cloned().collect()
    }

    /// Whether any member has gone other than by shutting down.
    pub fn has_lost_anyone(&self) -> bool {
        let is_lost = |departure: &Arc<Departure>| !departure.orderly && !departure.id.is_client();
        self.peers.read().all.values().any(|peer| peer.departure().is_some_and(is_lost))
    }

    /// Whether this is a worker that has been declared gone.
    pub fn has_gone(&self, id: WorkerId) -> bool {
        self.find(id).is_some_and(|peer| peer.is_gone())
    }

    /// Whether every byte for a peer that has been linked is written, unless it only passes a snapshot on.
    pub fn is_flushed(&self) -> bool {
        self.live_members().iter().all(|peer| !peer.has_linked() || peer.is_incidental() || peer.outbox.backlog() == 0)
    }

    /// Polls the links until `done`, for at most `limit`.
    pub fn linger(&self, limit: Duration, done: impl Fn() -> bool) {
        let step = || {
            self.poll(true);
            if done() { ControlFlow::Break(()) } else { ControlFlow::Continue(Duration::from_micros(200)) }
        };
        let _ = self.scheduler.repeat(deadline(Some(limit)), step);
    }

    /// Sees to it that this worker learns if `id` dies.
    pub fn watch(&self, id: WorkerId) {
        let peer = self.peer(id);
        peer.note_need();
        self.connect(&peer);
    }

    /// Sends a control message. Never waits.
    pub fn tell(&self, peer: &Arc<Peer>, control: Control, urgency: Urgency) {
        let envelope = Envelope::Control(control);
        if peer.id == self.local.id() {
            let delivery = Delivery { envelope, parts: SmallVec::new(), size: 0, fate: Fate::Whole };
            let _cannot_breach = self.deliver_to_self(peer, delivery);
        } else if !peer.is_gone() {
            peer.note_traffic(&envelope);
            peer.outbox.push_control(frame::head(&envelope, std::iter::empty()));
            self.flush(peer, urgency);
        }
    }

    pub fn tell_worker(&self, to: WorkerId, control: Control, urgency: Urgency) {
        self.tell(&self.peer(to), control, urgency);
    }

    /// Tells `peer` at once how far its messages have been read.
    pub fn acknowledge(&self, peer: &Arc<Peer>) {
        peer.outbox.session().acknowledge();
        if peer.is_linked() {
            self.flush(peer, Urgency::Now);
        }
    }

    /// Hands over a message that needs no link.
    pub fn deliver_to_self(&self, me: &Arc<Peer>, delivery: Delivery) -> Result<(), Error> {
        let upcalls = self.upcalls.upgrade().ok_or(Error::Stopped)?;
        upcalls.deliver(me, delivery).map_err(|ending| Error::Message(ending.cause))
    }

    /// The error that a callee's fault means to this worker's callers.
    pub fn error_of(&self, fault: Fault) -> Error {
        match fault.kind {
            FaultKind::Lost(id) | FaultKind::Refused(id) => {
                let name = self.find(id).map_or_else(|| peer::nameless(id), |peer| peer.name());
                let departure = Departure { id, name, orderly: false, has_answered_all: false, cause: fault.message };
                Error::Lost { departure: Arc::new(departure), refused: fault.kind == FaultKind::Refused(id) }
            }
            FaultKind::Memory => Error::Memory(fault.message),
            _ => Error::Fault(fault),
        }
    }

    /// How far apart calls of [`tick`](Self::tick) may be.
    pub fn tick_length(&self) -> Duration {
        Duration::from_nanos(self.tick.load(Relaxed))
    }

    fn tick_within(&self, interval: Duration) {
        let nanoseconds = interval.clamp(sessions::SHORTEST_TICK, sessions::LONGEST_TICK).as_nanos() as u64;
        if self.tick.fetch_min(nanoseconds, Relaxed) > nanoseconds {
            self.local.alarm.ring();
        }
    }
}
