//! Who is in the group, and telling those who want to know when that changes.

mod clients;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::envelope::Control;
use farcall_proto::handshake::{Refusal, Standing};
use farcall_proto::roster::{Listing, Roster};
use parking_lot::{Mutex, RwLock};

use super::Gathering;
use crate::local::Local;
use crate::net::{Network, Peer, Urgency};
use crate::scheduler::{Job, Lane, Scheduler, Stop};
use crate::{Departure, Error};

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

type Observer = Arc<dyn Fn(Event) + Send + Sync>;

/// How far rank 0 has come in forming a fixed-size group.
pub(super) enum Formation {
    /// A member of a running group has dialed, whose roster is therefore on its way.
    Superseded,
    /// These ranks have not come. With none, some link is not usable yet.
    Lacking(Vec<u32>),
    /// The roster, or why the group can never form.
    Over(Result<Listing, String>),
}

pub(crate) struct Members {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    gathering: Arc<Gathering>,
    roster: RwLock<Roster>,
    /// Those that dialed as members of a running group while this worker had no roster.
    survivors: Mutex<BTreeSet<WorkerId>>,
    /// Set once a fixed-size group's roster has come: whether it was late, or why there is none.
    formed: OnceLock<Result<bool, String>>,
    observers: Mutex<Vec<Observer>>,
    /// On a client, once a member has told it of others: by rank, those whose predecessor it has yet to lose.
    heirs: Mutex<Option<BTreeMap<u32, Card>>>,
}

fn live_cards(roster: &Roster) -> Vec<Arc<Card>> {
    roster.live().iter().filter_map(|id| roster.by_rank(id.rank).cloned()).collect()
}

/// Asking.
impl Members {
    /// A group of this worker alone, which will not join the group `avoid`.
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        gathering: &Arc<Gathering>,
        avoid: Option<u64>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            gathering: gathering.clone(),
            roster: RwLock::new(Roster::new(local.card.clone(), avoid)),
            survivors: Mutex::default(),
            formed: OnceLock::new(),
            observers: Mutex::default(),
            heirs: Mutex::default(),
        })
    }

    pub fn lookup(&self, target: Target<'_>) -> Option<Arc<Card>> {
        let roster = self.roster.read();
        match target {
            Target::Name(name) => roster.by_name(name).cloned(),
            Target::Rank(rank) => roster.by_rank(rank.try_into().ok()?).cloned(),
        }
    }

    pub fn find(&self, target: Target<'_>) -> Result<Arc<Card>, Error> {
        let local = &self.local;
        local.check_running()?;
        let patient = local.card.size.is_none() && local.id().rank == 0;
        let until = local.began + if patient { REGISTRATION } else { Duration::ZERO };
        let found = self.scheduler.wait(&local.news, Some(until), "", || self.lookup(target));
        found.map_err(|error| match (error, target) {
            (Error::Timeout(_), Target::Name(name)) if self.is_client(name) => {
                Error::of_client(name, "serves no calls")
            }
            (Error::Timeout(_), Target::Name(name)) => Error::UnknownWorker(format!("{name:?}")),
            (Error::Timeout(_), Target::Rank(rank)) => Error::UnknownWorker(format!("rank {rank}")),
            (other, _) => other,
        })
    }

    fn is_client(&self, name: &str) -> bool {
        let is_this_one = self.local.id().is_client() && self.local.name() == name;
        is_this_one || self.network.live_clients().iter().any(|client| client.name() == name)
    }

    /// The set of a gather among `names`, or `None` if that is the whole of a fixed-size group.
    pub fn subset(&self, names: &[String]) -> Result<Option<BTreeSet<String>>, Error> {
        let me = &self.local.card;
        if !names.contains(&me.name) {
            return Err(Error::Message(format!(
                "{} cannot take part in a gather or barrier of only {names:?}",
                me.name
            )));
        }
        for name in names {
            self.find(Target::Name(name))?;
        }
        let names: BTreeSet<String> = names.iter().cloned().collect();
        Ok((me.size != Some(names.len() as u32)).then_some(names))
    }

    /// The live members, by rank.
    pub fn cards(&self) -> Vec<Arc<Card>> {
        live_cards(&self.roster.read())
    }

    pub fn live(&self) -> BTreeSet<WorkerId> {
        self.roster.read().live().clone()
    }

    /// Whether no live member holds rank 0.
    pub fn lacks_rank_zero(&self) -> bool {
        self.roster.read().live().first().is_none_or(|id| id.rank != 0)
    }

    /// The ranks of a fixed-size group that no live member holds.
    pub fn missing(&self) -> Vec<u32> {
        self.roster.read().missing()
    }

    pub fn standing(&self) -> Standing {
        self.roster.read().standing()
    }

    pub fn is_forming(&self) -> bool {
        self.roster.read().is_forming()
    }

    /// The roster of a fixed-size group that has formed, for a worker that comes late.
    pub(super) fn listing(&self) -> Option<Listing> {
        self.roster.read().listing(true)
    }

    /// Once a roster has come: whether it was late, or why there is none.
    pub(super) fn formed(&self) -> Option<&Result<bool, String>> {
        self.formed.get()
    }

    /// Waits until every member is linked or gone, or until `deadline`.
    pub fn link_to_all(&self, deadline: Instant) -> Result<(), Error> {
        let peers = self.network.live_members();
        for peer in &peers {
            self.network.watch(peer.id);
        }
        let step = || match peers.iter().all(|peer| peer.has_linked() || peer.is_gone()) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(Duration::MAX),
        };
        match self.scheduler.repeat(Some(deadline), step) {
            Ok(()) | Err(Stop::Deadline) => Ok(()),
            Err(Stop::Interrupted) => Err(Error::Interrupted),
            Err(Stop::Stopped) => Err(Error::Stopped),
        }
    }

    pub fn observe(&self, observer: Observer) {
        self.observers.lock().push(observer);
    }

    /// Drops the observers, once the worker has stopped.
    pub fn clear_observers(&self) {
        let observers = std::mem::take(&mut *self.observers.lock());
        self.scheduler.discard(Arc::new(observers));
    }
}

/// Changing.
impl Members {
    /// Adds a member. One that dialed this worker has a `standing`, and gets the roster if it needs one.
    pub fn enrol(&self, card: &Card, standing: Option<Standing>) -> Result<(Arc<Peer>, Option<Listing>), Refusal> {
        let mut roster = self.roster.write();
        if matches!(standing, Some(Standing::Member(_))) && roster.is_forming() {
            self.survivors.lock().insert(card.id);
        }
        let is_new = match standing {
            Some(standing) => roster.admit(card, standing)?,
            None => roster.add(card)?,
        };
        let listing = if let Some(Standing::Joining(_)) = standing { roster.listing(true) } else { None };
        let peer = self.network.add_member(card);
        if is_new {
            // One that joins a running group links to every member, and they count on that to see its death.
            if !roster.is_forming() {
                peer.note_need();
            }
            self.welcome(&peer);
        }
        drop(roster);
        self.local.news.notify();
        Ok((peer, listing))
    }

    /// Called under the roster's lock, so that every part knows a member before anyone can name it or lose it.
    fn welcome(&self, peer: &Arc<Peer>) {
        let Some(card) = peer.card() else { return };
        self.gathering.add_member(card);
        self.network.report_meeting(card);
        self.network.dial_if_needed(peer);
        self.introduce_to_clients(card);
        self.announce(Event { card: card.clone(), change: Change::Joined });
    }

    fn announce(&self, event: Event) {
        let observers = self.observers.lock().clone();
        if !observers.is_empty() && !self.local.is_leaving() {
            let task = move || {
                for observer in observers {
                    observer(event.clone());
                }
            };
            self.scheduler.submit(Some(Lane::Events), Job::Task(Box::new(task)));
        }
    }

    /// Takes a worker that has gone off the roster. Returns whether it was a member.
    pub fn remove(&self, peer: &Peer, departure: &Arc<Departure>) -> bool {
        let mut roster = self.roster.write();
        let was_member = roster.remove(peer.id);
        // Announced under the lock, so that it comes before the arrival of a successor.
        if let Some(card) = peer.card().filter(|_| was_member) {
            self.announce(Event { card: card.clone(), change: Change::Gone(departure.clone()) });
        }
        drop(roster);
        self.gathering.lose(peer.id);
        self.enrol_heirs();
        was_member
    }

    /// On rank 0: forms a fixed-size group, if every rank has come.
    pub(super) fn form(&self) -> Formation {
        let mut roster = self.roster.write();
        if !self.survivors.lock().is_disjoint(roster.live()) {
            return Formation::Superseded;
        }
        // A worker is in the roster a moment before its link is usable.
        let all_linked = self.network.live_members().iter().all(|peer| peer.has_linked());
        let outcome = if all_linked { roster.form() } else { None };
        outcome.map_or_else(|| Formation::Lacking(roster.missing()), Formation::Over)
    }

    /// Joins the fixed-size group of a roster that a peer has sent, unless this worker has one.
    pub fn take_roster(&self, outcome: Result<Listing, String>) {
        let mut roster = self.roster.write();
        if !roster.is_forming() {
            return;
        }
        let me = self.local.id();
        let waiting: Vec<WorkerId> = roster.live().iter().copied().filter(|id| *id != me).collect();
        let late = outcome.as_ref().map(|listing| listing.late).map_err(Clone::clone);
        let mut gone = Vec::new();
        for (card, is_live) in outcome.map(|listing| roster.adopt(listing)).unwrap_or_default() {
            let peer = self.network.add_member(&card);
            if is_live { self.welcome(&peer) } else { gone.push(card.id) }
        }
        let passed_on = if me.rank == 0 { roster.listing(true) } else { None };
        drop(roster);
        for id in gone {
            self.network.write_off(id, false);
        }
        // A restarted rank 0 may have let other restarted workers in before a survivor found it.
        if let Some(listing) = passed_on {
            for id in waiting {
                self.network.tell_worker(id, Control::Roster(Ok(listing.clone())), Urgency::Now);
            }
        }
        self.formed.get_or_init(|| late);
        self.local.news.notify();
    }

    /// Lets this worker join the group that it was made to avoid.
    pub(super) fn stop_avoiding(&self) {
        self.roster.write().stop_avoiding();
    }

    /// Admits no newcomer from now on.
    pub(super) fn close(&self) {
        self.roster.write().close();
    }
}
