//! Joining a group through its store.
//!
//! In a fixed-size group each worker dials rank 0, which hands out the roster once all have. In a
//! dynamic one each claims its rank and name, and dials everyone that the store lists. A worker that
//! retakes a place is admitted by the members themselves, and a restarted rank 0 is found by them.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, process, thread};

use farcall_proto::card::Card;
use farcall_proto::envelope::Control;
use farcall_proto::handshake::{Purpose, Refusal, Standing};
use parking_lot::Mutex;

use super::{Directory, Store, Target};
use crate::agent::Listeners;
use crate::net::{DialError, Urgency};
use crate::{Agent, Config, Error, Host};

const POLL: Duration = Duration::from_millis(20);
/// How often survivors look for a new rank 0.
const SEEK: Duration = Duration::from_millis(250);
/// When a waiting worker first says what it waits for, and how often after that.
const REPORTS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// How long a newcomer waits for a member that neither answers nor is dead. Dialing goes on after it.
const MEETING: Duration = Duration::from_secs(10);
/// How long the workers of a group that this process has left may take to go as well.
const AFTERMATH: Duration = Duration::from_secs(3);

/// The group that this process last left, and when. It is the one thing that outlives an agent: without
/// it, a worker that starts the next group early would be taken for a restart by the last.
static JUST_LEFT: Mutex<Option<(u32, u64, Instant)>> = Mutex::new(None);

pub(super) fn group_just_left() -> Option<u64> {
    JUST_LEFT
        .lock()
        .filter(|(pid, _, when)| *pid == process::id() && when.elapsed() < AFTERMATH)
        .map(|(_, group, _)| group)
}

/// Why one attempt to join did not succeed.
enum Setback {
    /// Try again. This is what the worker waits for.
    Waiting(String),
    Fatal(Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        let waiting = |error| Self::Waiting(format!("the store, which rank 0 or the launcher hosts ({error})"));
        error.downcast::<Error>().map_or_else(waiting, Self::Fatal)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

fn listen(config: &Config) -> Result<Listeners, Error> {
    let (mut listeners, name) = (Listeners::new(), &config.name);
    for transport in config.transports.iter() {
        match transport.listen() {
            Ok(listener) => listeners.push((transport.name().to_owned(), listener)),
            Err(error) if transport.same_host_only() => {
                tracing::info!("{name} goes without {}: {error}", transport.name())
            }
            Err(error) => return Err(Error::Start(format!("{name} cannot listen for {}: {error}", transport.name()))),
        }
    }
    if listeners.is_empty() {
        return Err(Error::Start(format!("{name} has no transport that works here. Leave _transports unset")));
    }
    static WARNED: std::sync::Once = std::sync::Once::new();
    if config.settings.secret.is_empty() && listeners.iter().any(|(_, listener)| listener.is_exposed()) {
        WARNED.call_once(|| {
            tracing::warn!("{name} listens beyond loopback with no secret: whoever can reach the store can run code on it. Set FARCALL_SECRET or FARCALL_SECRET_FILE on every worker");
        });
    }
    Ok(listeners)
}

impl Agent {
    /// Starts an agent and waits until it has joined its group. Requests queue until [`serve`](Self::serve).
    pub fn join(config: Config, host: Arc<dyn Host>, store: Arc<dyn Store>) -> Result<Arc<Self>, Error> {
        let directory = Directory { store, secret: config.settings.secret.clone() };
        let listeners = listen(&config)?;
        let agent = Self::launch(config, host, u64::from_le_bytes(farcall_link::random()), listeners)?;
        if let Err(error) = agent.rendezvous(&directory) {
            agent.stop(false);
            return Err(error);
        }
        *agent.group.directory.lock() = Some(directory);
        agent.seek_rank_zero();
        Ok(agent)
    }

    fn rendezvous(&self, directory: &Directory) -> Result<(), Error> {
        let (name, limit) = (&self.card.name, self.config.settings.start_timeout);
        let (mut awaited, mut report, mut attempt) = (String::new(), self.began + REPORTS[0], 0);
        let step = || {
            attempt += 1;
            let outcome = match self.card.size {
                None => self.join_dynamic(directory),
                Some(_) if self.id().rank == 0 => self.form(directory, &mut attempt),
                Some(size) => self.join_fixed(directory, size, attempt),
            };
            match outcome {
                Ok(()) => return Break(Ok(())),
                Err(Setback::Fatal(error)) => return Break(Err(error)),
                Err(Setback::Waiting(what)) => awaited = what,
            }
            if Instant::now() >= report {
                report = Instant::now() + REPORTS[1];
                tracing::warn!("{name} is waiting for {awaited}");
                let missing = self.group.roster.read().missing();
                if self.id().rank == 0 {
                    self.live_peers()
                        .iter()
                        .for_each(|peer| self.tell(peer, Control::Missing(missing.clone()), Urgency::Now));
                }
            }
            Continue(POLL.max(self.began.elapsed() / 50).min(SEEK))
        };
        let outcome = self.repeat(self.began.checked_add(limit), step);
        let gave_up = || Error::Start(format!("{name} waited {limit:?} (FARCALL_START_TIMEOUT) for {awaited}"));
        outcome.map_err(|stop| stop.into_error(gave_up))?
    }

    pub(crate) fn report_missing(&self, ranks: &[u32]) {
        tracing::warn!("{} has reached rank 0, which is waiting for {}", self.card.name, list_ranks(ranks));
    }

    /// An obstacle that the last group may have left behind is waited out, and any other is an error.
    fn obstacle(&self, error: &DialError, them: &str) -> Setback {
        let text = error.explain(&self.card, them);
        if group_just_left().is_some() {
            Setback::Waiting(format!("the last group to end ({text})"))
        } else {
            Error::Start(text).into()
        }
    }

    fn taken_by(&self, holder: Card) -> Setback {
        let size_differs = holder.size != self.card.size;
        let refusal = if size_differs { Refusal::Size(holder.size) } else { Refusal::Taken(Box::new(holder.clone())) };
        self.obstacle(&DialError::Refused(refusal), &holder.name)
    }

    /// Whether the worker of a card in the store is there. One that proves to have another secret is an error.
    fn is_alive(&self, card: &Card) -> Result<bool, Setback> {
        match self.dial(card, &Purpose::Probe, Duration::from_secs(3)) {
            Ok(_) => Ok(true),
            Err(error @ (DialError::Refused(Refusal::Unproven) | DialError::Incompatible(_))) => {
                Err(self.obstacle(&error, &card.name))
            }
            Err(DialError::Silent(text)) if self.began.elapsed() < self.config.settings.peer_timeout => {
                Err(Setback::Waiting(format!("an answer from the last holder of rank {} ({text})", card.id.rank)))
            }
            Err(_) => Ok(false),
        }
    }

    /// Puts this worker's card under `key`, unless a live member's is there. A card that was not sealed
    /// with the secret holds nothing.
    fn claim(&self, directory: &Directory, key: &str) -> Result<(), Setback> {
        let entry = directory.read(key)?;
        match entry.card {
            Some((card, true)) if card.id == self.id() => return Ok(()),
            Some((card, true)) if self.is_alive(&card)? => return Err(self.taken_by(card)),
            _ => {}
        }
        match directory.store.compare_set(key, entry.raw.as_deref(), &directory.secret.seal(&self.card))? {
            true => Ok(()),
            false => Err(Setback::Waiting(format!("its turn at {key}"))),
        }
    }

    /// The card of rank 0 if it has this worker's secret. A live rank 0 with another is an error.
    fn anchor(&self, directory: &Directory) -> Result<Option<Card>, Setback> {
        let entry = directory.read(&Directory::rank_key(0))?;
        match (entry.card, entry.foreign) {
            (_, Some(violation)) => {
                Err(Error::Start(format!("{} cannot join rank 0: {violation}", self.card.name)).into())
            }
            (Some((card, true)), _) => Ok(Some(card)),
            (Some((card, false)), _) => self.is_alive(&card).map(|_| None),
            (None, None) => Ok(None),
        }
    }

    /// Goes on from the roster of a fixed-size group, if it has come.
    fn settle_in(&self, directory: &Directory) -> ControlFlow<Result<(), Setback>> {
        match self.group.formed.get() {
            None => Continue(()),
            Some(Err(reason)) => Break(Err(Error::Start(reason.clone()).into())),
            Some(Ok(false)) => Break(Ok(())),
            Some(Ok(true)) => {
                // The store may have gone with rank 0. This worker then registers again with the next.
                let _ = directory.publish(&self.card);
                Break(self.link_to_all(Instant::now() + MEETING).map_err(Setback::Fatal))
            }
        }
    }

    fn form(&self, directory: &Directory, attempt: &mut u32) -> Result<(), Setback> {
        if let Break(outcome) = self.settle_in(directory) {
            return outcome;
        }
        // Claimed again now and then, in case something else has written over it.
        if *attempt % 64 == 1 {
            self.claim(directory, &Directory::rank_key(0)).inspect_err(|_| *attempt = 0)?;
        }
        let peers = self.live_peers();
        // A worker is in the roster a moment before its link is usable.
        let all_linked = peers.iter().all(|peer| peer.linked.load(SeqCst));
        let mut roster = self.group.roster.write();
        let Some(outcome) = (all_linked && roster.live().len() == peers.len() + 1).then(|| roster.form()).flatten()
        else {
            return Err(Setback::Waiting(list_ranks(&roster.missing())));
        };
        drop(roster);
        // Rank 0 publishes for all, since it may take the store away as soon as it returns.
        let published =
            outcome.iter().flat_map(|snapshot| &snapshot.members).try_for_each(|(card, _)| directory.publish(card));
        if let Err(error) = published {
            tracing::warn!("{} cannot list its group in the store: {error}", self.card.name);
        }
        peers.iter().for_each(|peer| self.tell(peer, Control::Roster(outcome.clone()), Urgency::Now));
        self.flush_all(MEETING);
        outcome.map(drop).map_err(|reason| Error::Start(reason).into())
    }

    fn join_fixed(&self, directory: &Directory, size: u32, attempt: u32) -> Result<(), Setback> {
        if let Break(outcome) = self.settle_in(directory) {
            return outcome;
        }
        if !self.live_peers().is_empty() {
            return Err(Setback::Waiting("the other ranks to reach rank 0".into()));
        }
        if group_just_left().is_none() {
            self.group.roster.write().stop_avoiding();
        }
        let mut awaited = "rank 0, which has not started".to_owned();
        // If rank 0 has died, any member can let this worker back in. They are tried in turn.
        let anchor = self.anchor(directory)?;
        let other = if anchor.is_some() { directory.card(1 + attempt % (size - 1))? } else { None };
        for card in anchor.iter().chain(&other).filter(|card| card.id != self.id() && self.check_member_if_known(card))
        {
            match self.introduce(card, 3 * MEETING) {
                Ok(_) => return Err(Setback::Waiting("the roster".into())),
                Err(DialError::Refused(Refusal::Taken(holder))) if self.is_alive(&holder)? => {
                    return Err(self.taken_by(*holder));
                }
                Err(
                    error @ (DialError::Incompatible(_)
                    | DialError::Refused(
                        Refusal::Size(_) | Refusal::Unproven | Refusal::Invalid(_) | Refusal::Lost,
                    )),
                ) => {
                    return Err(self.obstacle(&error, &card.name));
                }
                Err(error) if card.id.rank == 0 => {
                    awaited = format!("rank 0: {}", error.explain(&self.card, &card.name))
                }
                Err(_) => {}
            }
        }
        Err(Setback::Waiting(awaited))
    }

    fn check_member_if_known(&self, card: &Card) -> bool {
        self.card_of(card.id).is_none() || self.check_member(card.id).is_ok()
    }

    fn join_dynamic(&self, directory: &Directory) -> Result<(), Setback> {
        if self.id().rank != 0 {
            match self.anchor(directory)? {
                Some(card) if card.size.is_some() && self.is_alive(&card)? => return Err(self.taken_by(card)),
                // Rank 0 opens the store a moment before it writes there. It need not be first, though.
                None if self.began.elapsed() < Duration::from_secs(1) && directory.ranks()?.is_empty() => {
                    return Err(Setback::Waiting("rank 0".into()));
                }
                _ => {}
            }
        }
        self.claim(directory, &Directory::name_key(&self.card.name))?;
        self.claim(directory, &Directory::rank_key(self.id().rank))?;
        self.meet(directory)
    }

    /// Lists this worker and then dials all that are listed, so of two that join at once, one sees the other.
    fn meet(&self, directory: &Directory) -> Result<(), Setback> {
        directory.list_rank(self.id().rank)?;
        let cards: io::Result<Vec<_>> = directory.ranks()?.into_iter().map(|rank| directory.card(rank)).collect();
        let mut cards: Vec<Card> = cards?.into_iter().flatten().filter(|card| card.size.is_none()).collect();
        let deadline = Instant::now() + MEETING;
        // A dead worker's card can stand in the way of its namesake's until it has been dialed.
        for _ in 0..2 {
            cards.retain(|card| matches!(self.enrol(card, None), Err(Refusal::Taken(_))));
            self.link_to_all(deadline)?;
        }
        Ok(())
    }

    /// While rank 0 is absent, watches the store for its successor, whose store may be a new one.
    pub(super) fn seek_rank_zero(&self) {
        let absent =
            |agent: &Self| agent.lookup(Target::Rank(0)).is_none_or(|card| agent.check_member(card.id).is_err());
        if !absent(self) || self.group.directory.lock().is_none() || self.group.seeking_rank_zero.swap(true, SeqCst) {
            return;
        }
        let agent = self.handle();
        let seek = move || {
            let mut registered = false;
            while !registered || absent(&agent) {
                thread::sleep(SEEK);
                let Some(directory) = agent.group.directory.lock().clone() else { return agent.host.retire_thread() };
                registered = agent.register_again(&directory).unwrap_or(false);
            }
            agent.group.seeking_rank_zero.store(false, SeqCst);
            agent.seek_rank_zero();
            agent.host.retire_thread();
        };
        if let Err(error) = thread::Builder::new().name("farcall-seek".into()).spawn(seek) {
            tracing::warn!("{} cannot watch for a new rank 0: {error}", self.card.name);
        }
    }

    /// Returns whether there is a rank 0 to register with.
    fn register_again(&self, directory: &Directory) -> Result<bool, Setback> {
        let Some(card) =
            directory.card(0)?.filter(|card| card.size == self.card.size && self.check_member_if_known(card))
        else {
            return Ok(false);
        };
        if self.card.size.is_none() {
            directory.store.set(&Directory::name_key(&self.card.name), &directory.secret.seal(&self.card))?;
            directory.publish(&self.card)?;
            self.meet(directory)?;
        } else if self.card_of(card.id).is_none() {
            let Ok(peer) = self.introduce(&card, 3 * MEETING) else { return Ok(false) };
            let snapshot = self.group.roster.read().snapshot(true);
            snapshot.into_iter().for_each(|snapshot| self.tell(&peer, Control::Roster(Ok(snapshot)), Urgency::Now));
        }
        directory.publish(&self.card)?;
        Ok(true)
    }

    /// Notes that this process has left its group, unless it may want back in at once.
    pub(super) fn note_leaving(&self, finished: bool) {
        let lost_anyone =
            self.group.peers.read().values().any(|peer| peer.departure.get().is_some_and(|gone| !gone.orderly));
        match self.group.roster.read().standing() {
            Standing::Member(group) if finished || !lost_anyone => {
                *JUST_LEFT.lock() = Some((process::id(), group, Instant::now()))
            }
            _ => {}
        }
    }
}

fn list_ranks(ranks: &[u32]) -> String {
    const SHOWN: usize = 32;
    let names: Vec<String> = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
    let more = ranks.len().saturating_sub(SHOWN);
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
