//! Joining a group of fixed size. Each worker dials rank 0, which hands out the roster once all have.
//! A worker that retakes a place gets the roster from any member.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::envelope::Control;
use farcall_proto::handshake::{Refusal, Standing};

use super::{MEETING, Setback};
use crate::group::Directory;
use crate::net::{DialError, Urgency};
use crate::{Agent, Error};

/// What a worker has heard while its fixed-size group forms.
#[derive(Default)]
pub(in crate::group) struct Arrivals {
    /// Those that dialed as members of a running group, whose roster is therefore on its way.
    survivors: BTreeSet<WorkerId>,
    /// The ranks that rank 0 last said it lacks.
    missing: Vec<u32>,
}

impl Agent {
    /// Called before a dialer is admitted, so that rank 0 never counts a survivor as a founder.
    pub(crate) fn note_arrival(&self, id: WorkerId, standing: Standing) {
        if matches!(standing, Standing::Member(_)) && self.group.roster.read().is_forming() {
            self.group.arrivals.lock().survivors.insert(id);
        }
    }

    /// On rank 0 of a group that is forming: tells those that have come whom they wait for.
    pub(super) fn announce_missing(&self) {
        let missing = self.group.roster.read().missing();
        if self.id().rank == 0 && !missing.is_empty() {
            self.live_peers().iter().for_each(|peer| self.tell(peer, Control::Missing(missing.clone()), Urgency::Now));
        }
    }

    pub(crate) fn report_missing(&self, ranks: &[u32]) {
        tracing::warn!("{} has reached rank 0, which is waiting for {}", self.card.name, list_ranks(ranks));
        self.group.arrivals.lock().missing = ranks.to_vec();
    }

    /// Goes on from the roster of a fixed-size group, if it has come.
    fn settle_in(&self, directory: &Directory) -> ControlFlow<Result<(), Setback>> {
        match self.group.formed.get() {
            None => Continue(()),
            Some(Err(reason)) => Break(Err(Error::Start(reason.clone()).into())),
            Some(Ok(false)) => Break(Ok(())),
            Some(Ok(true)) => Break(self.retake_place(directory).map_err(Setback::Fatal)),
        }
    }

    /// Introduces this worker to a group that was already running. Another that is doing the same may be
    /// missing from the roster, but each lists itself before it looks for the other.
    fn retake_place(&self, directory: &Directory) -> Result<(), Error> {
        let deadline = Instant::now() + MEETING;
        // The store may have gone with rank 0. This worker then registers again with the next.
        let listed = directory.publish(&self.card).and_then(|()| directory.cards(0..self.card.size.unwrap_or(0)));
        let mut unknown = listed.unwrap_or_default();
        self.link_to_all(deadline)?;
        unknown.retain(|card| card.size == self.card.size && self.card_of(card.id).is_none());
        if let Some(card) = unknown.iter().find(|card| card.id.rank == 0) {
            self.hand_roster_to(card);
        }
        unknown.retain(|card| card.id.rank != 0 && self.probe(card).is_ok());
        self.link_to_each(unknown, deadline)
    }

    pub(super) fn form(&self, directory: &Directory, attempt: &mut u32) -> Result<(), Setback> {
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
        if !self.group.arrivals.lock().survivors.is_disjoint(roster.live()) {
            return Err(Setback::Waiting("the roster of the group whose rank 0 it replaces".into()));
        }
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

    pub(super) fn join_fixed(&self, directory: &Directory, size: u32, attempt: u32) -> Result<(), Setback> {
        if let Break(outcome) = self.settle_in(directory) {
            return outcome;
        }
        if !self.live_peers().is_empty() {
            let missing = &self.group.arrivals.lock().missing;
            let who = if missing.is_empty() { "the other ranks".to_owned() } else { list_ranks(missing) };
            return Err(Setback::Waiting(format!("{who} to reach rank 0")));
        }
        let mut awaited = "rank 0, which has not started".to_owned();
        // If rank 0 has died, any member can let this worker back in. They are tried in turn.
        let anchor = self.anchor(directory)?;
        if let Some(Err(loss)) =
            anchor.as_ref().filter(|card| self.has_gone(card)).map(|card| self.check_member(card.id))
        {
            awaited = format!("rank 0 to start again ({loss})");
        }
        let other = if anchor.is_some() { directory.card(1 + attempt % (size - 1))? } else { None };
        for card in anchor.iter().chain(&other).filter(|card| card.id != self.id() && !self.has_gone(card)) {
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
}

fn list_ranks(ranks: &[u32]) -> String {
    const SHOWN: usize = 32;
    let names: Vec<String> = ranks.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
    let more = ranks.len().saturating_sub(SHOWN);
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}
