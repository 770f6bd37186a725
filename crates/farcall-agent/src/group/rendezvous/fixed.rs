//! Joining a group of fixed size. Each worker dials rank 0, which hands out the roster once all have.
//! A worker that retakes a place gets the roster from any member.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Instant;

use farcall_proto::envelope::Control;
use farcall_proto::handshake::Refusal;

use super::{LINKING, Rendezvous, Setback};
use crate::Error;
use crate::group::Directory;
use crate::group::members::Formation;
use crate::net::{DialError, Urgency};

impl Rendezvous {
    /// On rank 0 of a group that is forming: tells those that have come whom they wait for.
    pub(super) fn announce_missing(&self) {
        let missing = self.members.missing();
        if self.local.id().rank == 0 && !missing.is_empty() {
            self.tell_all(&Control::Missing(missing));
        }
    }

    fn tell_all(&self, control: &Control) {
        for peer in self.network.live_members() {
            self.network.tell(&peer, control.clone(), Urgency::Now);
        }
    }

    pub fn report_missing(&self, ranks: Vec<u32>) {
        tracing::warn!("{} has reached rank 0, which is waiting for {}", self.local.name(), list_ranks(&ranks));
        *self.missing.lock() = ranks;
    }

    /// Goes on from the roster of a fixed-size group, if it has come.
    fn settle_in(&self, directory: &Directory) -> ControlFlow<Result<(), Setback>> {
        match self.members.formed() {
            None => Continue(()),
            Some(Err(reason)) => Break(Err(Error::Start(reason.clone()).into())),
            Some(Ok(false)) => Break(Ok(())),
            Some(Ok(true)) => Break(self.retake_place(directory).map_err(Setback::Fatal)),
        }
    }

    /// Introduces this worker to a group that was already running. Another that is doing the same may be
    /// missing from the roster, but each lists itself before it looks for the other.
    fn retake_place(&self, directory: &Directory) -> Result<(), Error> {
        let deadline = Instant::now() + LINKING;
        // The store may have gone with rank 0. This worker then registers again with the next.
        let listed =
            directory.publish(&self.local.card).and_then(|()| directory.cards(0..self.local.card.size.unwrap_or(0)));
        let mut unknown = listed.unwrap_or_default();
        self.members.link_to_all(deadline)?;
        unknown.retain(|card| card.size == self.local.card.size && !self.knows(card));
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
            self.claim_rank_zero(directory).inspect_err(|_| *attempt = 0)?;
        }
        let outcome = match self.members.form() {
            Formation::Superseded => {
                return Err(Setback::Waiting("the roster of the group whose rank 0 it replaces".into()));
            }
            Formation::Lacking(ranks) => return Err(Setback::Waiting(list_ranks(&ranks))),
            Formation::Over(outcome) => outcome,
        };
        // Rank 0 publishes for all, since it may take the store away as soon as it returns.
        let published =
            outcome.iter().flat_map(|listing| &listing.members).try_for_each(|(card, _)| directory.publish(card));
        if let Err(error) = published {
            tracing::warn!("{} cannot list its group in the store: {error}", self.local.name());
        }
        self.tell_all(&Control::Roster(outcome.clone()));
        self.network.linger(LINKING, || self.network.is_flushed());
        outcome.map(drop).map_err(|reason| Error::Start(reason).into())
    }

    fn claim_rank_zero(&self, directory: &Directory) -> Result<(), Setback> {
        let key = Directory::rank_key(0);
        // The group of a predecessor with another version may live on.
        if directory.read(&key)?.foreign.is_some() {
            self.check_versions(directory, 0..self.local.card.size.unwrap_or(1))?;
        }
        self.claim(directory, &key)
    }

    pub(super) fn join_fixed(&self, directory: &Directory, size: u32, attempt: u32) -> Result<(), Setback> {
        if let Break(outcome) = self.settle_in(directory) {
            return outcome;
        }
        if !self.network.live_members().is_empty() {
            let missing = &*self.missing.lock();
            let who = if missing.is_empty() { "the other ranks".to_owned() } else { list_ranks(missing) };
            return Err(Setback::Waiting(format!("{who} to reach rank 0")));
        }
        let mut awaited = "rank 0, which has not started".to_owned();
        // If rank 0 has died, any member can let this worker back in. They are tried in turn.
        let anchor = self.anchor(directory)?;
        if let Some(Err(loss)) =
            anchor.as_ref().and_then(|card| self.network.find(card.id)).map(|peer| peer.check_live())
        {
            awaited = format!("rank 0 to start again ({loss})");
        }
        let other = if anchor.is_some() { directory.card(1 + attempt % (size - 1))? } else { None };
        for card in
            anchor.iter().chain(&other).filter(|card| card.id != self.local.id() && !self.network.has_gone(card.id))
        {
            match self.network.link_to(card, 3 * LINKING) {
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
                    awaited = format!("rank 0: {}", error.explain(&self.local.card, &card.name))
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
