//! Who is in the group, and what follows when that changes.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::handshake::{Refusal, Standing};
use farcall_proto::roster::Snapshot;

use crate::call::Ending;
use crate::net::{Peer, Urgency};
use crate::scheduler::{Job, Lane};
use crate::{Agent, Departure, Error};

/// How long a worker that another has mentioned may take to introduce itself.
const INTRODUCTION: Duration = Duration::from_secs(5);
/// How long after its start rank 0 of a dynamic group expects survivors of its predecessor to register.
const REGISTRATION: Duration = Duration::from_secs(2);

/// How a caller names a worker.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    /// By name.
    Name(&'a str),
    /// By rank.
    Rank(i64),
}

/// What happened to a member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// It joined.
    Joined,
    /// It left or was lost.
    Gone(Arc<Departure>),
}

/// A change in the group.
#[derive(Clone, Debug)]
pub struct Event {
    /// The member.
    pub card: Arc<Card>,
    /// What happened to it.
    pub change: Change,
}

pub(super) type Observer = Arc<dyn Fn(Event) + Send + Sync>;

impl Agent {
    pub(crate) fn peer(&self, id: WorkerId) -> Arc<Peer> {
        if let Some(peer) = self.group.peers.read().get(&id) {
            return peer.clone();
        }
        let stranger = || {
            let peer = Peer::new(id);
            self.doom(&peer, INTRODUCTION, format!("it was gone before {} joined", self.card.name));
            Arc::new(peer)
        };
        self.group.peers.write().entry(id).or_insert_with(stranger).clone()
    }

    /// The other workers that are not known to be gone.
    pub(crate) fn live_peers(&self) -> Vec<Arc<Peer>> {
        self.group.peers.read().values().filter(|peer| peer.id != self.id() && !peer.is_gone()).cloned().collect()
    }

    /// The last holder of a name or rank, live or not.
    pub fn lookup(&self, target: Target<'_>) -> Option<Arc<Card>> {
        let roster = self.group.roster.read();
        match target {
            Target::Name(name) => roster.by_name(name).cloned(),
            Target::Rank(rank) => roster.by_rank(rank.try_into().ok()?).cloned(),
        }
    }

    /// As [`lookup`](Self::lookup), but a rank 0 that has just started waits a moment for the worker to register.
    pub fn find(&self, target: Target<'_>) -> Result<Arc<Card>, Error> {
        self.check_running()?;
        let patient = self.card.size.is_none() && self.id().rank == 0;
        let until = self.began + if patient { REGISTRATION } else { Duration::ZERO };
        self.wait(&self.changed, Some(until), "", || self.lookup(target)).map_err(|error| match (error, target) {
            (Error::Timeout(_), Target::Name(name)) => Error::UnknownWorker(format!("{name:?}")),
            (Error::Timeout(_), Target::Rank(rank)) => Error::UnknownWorker(format!("rank {rank}")),
            (other, _) => other,
        })
    }

    /// The card of one incarnation, if this worker has ever known it.
    pub fn card_of(&self, id: WorkerId) -> Option<Arc<Card>> {
        self.group.peers.read().get(&id)?.card.get().cloned()
    }

    /// Fails if the worker is known to be gone.
    pub fn check_member(&self, id: WorkerId) -> Result<(), Error> {
        self.peer(id).check_live()
    }

    /// The members that are not known to be gone, this worker included, by rank.
    pub fn members(&self) -> Vec<Arc<Card>> {
        let roster = self.group.roster.read();
        roster.live().iter().filter_map(|id| roster.by_rank(id.rank).cloned()).collect()
    }

    /// Links to every member from now on, so that any death is seen. Waits at most `limit` for that.
    pub fn watch_all(&self, limit: Duration) -> Result<(), Error> {
        self.check_running()?;
        self.group.watches_all.store(true, SeqCst);
        self.link_to_all(Instant::now() + limit)
    }

    pub(super) fn link_to_all(&self, deadline: Instant) -> Result<(), Error> {
        let peers = self.live_peers();
        peers.iter().for_each(|peer| self.connect(peer));
        let settled = || peers.iter().all(|peer| peer.linked.load(Relaxed) || peer.is_gone());
        let step = || if settled() { ControlFlow::Break(()) } else { ControlFlow::Continue(Duration::MAX) };
        match self.repeat(Some(deadline), step).map_err(|stop| stop.into_error(|| Error::Timeout(String::new()))) {
            Err(Error::Timeout(_)) => Ok(()),
            other => other,
        }
    }

    /// Calls `observer` after each later change, one call at a time and in order. It may block. Deaths
    /// are all seen only after [`watch_all`](Self::watch_all).
    pub fn observe(&self, observer: impl Fn(Event) + Send + Sync + 'static) {
        self.group.observers.lock().push(Arc::new(observer));
    }

    fn announce(&self, event: Event) {
        let observers = self.group.observers.lock().clone();
        if !observers.is_empty() && !self.is_leaving() {
            let task = move || observers.iter().for_each(|observer| observer(event.clone()));
            self.submit(Some(Lane::Events), Job::Task(Box::new(task)));
        }
    }

    /// Sees to it that this worker learns if `id` dies.
    pub(crate) fn watch(&self, id: WorkerId) {
        self.connect(&self.peer(id));
    }

    /// Adds a member. One that dialed this worker has a `standing`, and gets the snapshot if it needs one.
    pub(crate) fn enrol(
        &self,
        card: &Card,
        standing: Option<Standing>,
    ) -> Result<(Arc<Peer>, Option<Snapshot>), Refusal> {
        let mut roster = self.group.roster.write();
        let new = match standing {
            Some(standing) => roster.admit(card, standing)?,
            None => roster.add(card)?,
        };
        let snapshot = matches!(standing, Some(Standing::Joining(_))).then(|| roster.snapshot(true)).flatten();
        // The peer has its card before anyone can look its name up.
        let peer = self.introduce_peer(card);
        drop(roster);
        if new {
            self.welcome(&peer);
        }
        Ok((peer, snapshot))
    }

    fn introduce_peer(&self, card: &Card) -> Arc<Peer> {
        let peer = self.group.peers.write().entry(card.id).or_insert_with(|| Arc::new(Peer::new(card.id))).clone();
        if peer.card.set(Arc::new(card.clone())).is_ok() {
            peer.connection.lock().doom = None;
        }
        peer
    }

    fn welcome(&self, peer: &Arc<Peer>) {
        if peer.connection.lock().wanted {
            self.queue_dial(peer);
        }
        peer.card
            .get()
            .into_iter()
            .for_each(|card| self.announce(Event { card: card.clone(), change: Change::Joined }));
        self.changed.notify();
    }

    pub(crate) fn take_roster(&self, outcome: Result<Snapshot, String>) {
        let mut roster = self.group.roster.write();
        if !roster.is_forming() {
            return;
        }
        let waiting: Vec<WorkerId> = roster.live().iter().copied().filter(|id| *id != self.id()).collect();
        let late = outcome.as_ref().map(|snapshot| snapshot.late).map_err(Clone::clone);
        let members = outcome.map(|snapshot| roster.adopt(snapshot)).unwrap_or_default();
        let members: Vec<_> = members.iter().map(|(card, live)| (self.introduce_peer(card), *live)).collect();
        let passed_on = roster.snapshot(true).filter(|_| self.id().rank == 0);
        drop(roster);
        for (peer, live) in members {
            if live {
                self.welcome(&peer);
            } else {
                let cause = format!("it was gone before {} joined", self.card.name);
                peer.departure
                    .get_or_init(|| Arc::new(Departure { id: peer.id, name: peer.name(), orderly: false, cause }));
                peer.outbox.close();
                self.with_refs(|refs| refs.lose(peer.id, []));
            }
        }
        // A restarted rank 0 may have let other restarted workers in before a survivor found it.
        if let Some(snapshot) = passed_on {
            waiting
                .into_iter()
                .for_each(|id| self.tell_worker(id, Control::Roster(Ok(snapshot.clone())), Urgency::Now));
        }
        let _ = self.group.formed.set(late);
        self.changed.notify();
    }

    /// Declares a peer gone, for good.
    pub(crate) fn lose(&self, peer: &Peer, ending: Ending) {
        self.lose_if(peer, ending, || true);
    }

    /// As `lose` after a failed dial, unless the peer's own dial has succeeded meanwhile.
    pub(crate) fn lose_unless_linked(&self, peer: &Peer, ending: Ending) {
        self.lose_if(peer, ending, || !peer.linked.load(Relaxed));
    }

    fn lose_if(&self, peer: &Peer, ending: Ending, still_due: impl FnOnce() -> bool) {
        let Ending { cause, orderly, settled, .. } = ending;
        let departure = Arc::new(Departure { id: peer.id, name: peer.name(), orderly, cause });
        let delivery = peer.delivery.lock();
        if !still_due() || peer.departure.set(departure.clone()).is_err() {
            return;
        }
        drop(delivery);
        self.close_links(peer);
        let mut roster = self.group.roster.write();
        let (was_member, forming) = (roster.remove(peer.id), roster.is_forming());
        let members: Vec<WorkerId> = if settled { Vec::new() } else { roster.live().iter().copied().collect() };
        // Announced under the lock, so that it comes before the arrival of a successor.
        if let Some(card) = peer.card.get().filter(|_| was_member && !self.is_stopped()) {
            self.announce(Event { card: card.clone(), change: Change::Gone(departure.clone()) });
        }
        drop(roster);
        if !self.is_leaving() {
            if was_member && !orderly && !forming && peer.linked.load(Relaxed) {
                tracing::warn!("{} lost {}: {}", self.card.name, departure.name, departure.cause);
            }
            self.with_refs(|refs| refs.lose(peer.id, members));
            self.lose_autograd(|worker| worker == peer.id);
            if peer.id.rank == 0 && !forming && !self.group.shutdown.lock().is_finished() {
                self.seek_rank_zero();
            }
        }
        self.fail_calls(Some(peer.id), &if self.is_leaving() { Error::Stopped } else { Error::Lost(departure) });
        self.refs_changed();
        self.transfers.changed.notify();
        self.changed.notify();
    }

    /// The error that a callee's fault means to this worker's callers.
    pub fn error_of(&self, fault: Fault) -> Error {
        let id = match fault.kind {
            FaultKind::Lost(id) => id,
            FaultKind::Memory => return Error::Memory(fault.message),
            _ => return Error::Fault(fault),
        };
        let name = self.card_of(id).map_or_else(|| format!("of rank {}", id.rank), |card| card.name.clone());
        Error::Lost(Arc::new(Departure { id, name, orderly: false, cause: fault.message }))
    }
}
