//! Joining a dynamic group. Each worker claims its name and rank in the store, and dials everyone listed there.

use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use farcall_proto::card::Card;
use farcall_proto::handshake::Refusal;

use super::successor::SEEK;
use super::{LINKING, Rendezvous, Setback};
use crate::Error;
use crate::group::Directory;
use crate::net::DialError;
use crate::scheduler::Stop;

/// Ranks at which a newcomer looks for workers with another secret or version.
const MOST_STRANGERS: usize = 4;

/// Some cards that were sealed with another secret.
fn strangers(directory: &Directory) -> io::Result<Vec<Card>> {
    let unsealed = |rank| Ok(directory.read(&Directory::rank_key(rank))?.card.filter(|(_, sealed)| !sealed));
    let found: io::Result<Vec<_>> = directory.ranks()?.into_iter().take(MOST_STRANGERS).map(unsealed).collect();
    Ok(found?.into_iter().flatten().map(|(card, _)| card).collect())
}

impl Rendezvous {
    pub(super) fn join_dynamic(&self, directory: &Directory) -> Result<(), Setback> {
        self.clear_departed(directory)?;
        if self.local.id().rank != 0 {
            match self.anchor(directory)? {
                // Asking also turns up a rank 0 that can never be linked to, without which this worker would be alone.
                Some(card) if self.is_alive(&card)? && card.size.is_some() => return Err(self.taken_by(card)),
                // The rest of a fixed-size group may live on. But the store may also be in use again, by a
                // dynamic rank 0 that is about to replace the card.
                Some(card) if card.size.is_some() && self.local.began.elapsed() < super::AFTERMATH => {
                    return Err(Setback::Waiting("rank 0".into()));
                }
                Some(card) if card.size.is_some() => return Err(self.taken_by(card)),
                // Rank 0 opens the store a moment before it writes there. It need not be first, though.
                None if self.local.began.elapsed() < Duration::from_secs(1) && directory.ranks()?.is_empty() => {
                    return Err(Setback::Waiting("rank 0".into()));
                }
                _ => {}
            }
        }
        self.check_versions(directory, directory.ranks()?.into_iter().chain([0]).take(MOST_STRANGERS))?;
        let strangers = strangers(directory)?;
        self.claim(directory, &Directory::name_key(self.local.name()))?;
        self.claim(directory, &Directory::rank_key(self.local.id().rank))?;
        self.meet(directory)?;
        self.await_survivors()?;
        // This is no error, or a stranger that came first could keep the first member out.
        let alone = self.network.live_members().is_empty();
        let refuses = |card: &&Card| matches!(self.probe(card), Err(DialError::Refused(Refusal::Unproven)));
        if let Some(card) = strangers.iter().filter(|_| alone).find(refuses) {
            tracing::warn!("{}", DialError::Refused(Refusal::Unproven).explain(&self.local.card, &card.name));
        }
        Ok(())
    }

    /// A rank 0 that finds nobody listed may have brought a new store to a running group, whose members now look
    /// for it.
    fn await_survivors(&self) -> Result<(), Error> {
        if self.local.id().rank != 0 || !self.network.live_members().is_empty() {
            return Ok(());
        }
        let never = || ControlFlow::<(), _>::Continue(Duration::MAX);
        match self.scheduler.repeat(Some(Instant::now() + 3 * SEEK), never) {
            Err(Stop::Interrupted) => Err(Error::Interrupted),
            _ => Ok(()),
        }
    }

    /// Lists this worker and then dials all that are listed, so of two that join at once, one sees the other.
    pub(super) fn meet(&self, directory: &Directory) -> Result<(), Setback> {
        directory.list_rank(self.local.id().rank)?;
        let mut cards = directory.cards(directory.ranks()?)?;
        cards.retain(|card| card.size.is_none());
        Ok(self.link_to_each(cards, Instant::now() + LINKING)?)
    }

    /// Enrols the workers of `cards`, and waits until every member is linked or gone, or until `deadline`.
    pub(super) fn link_to_each(&self, mut cards: Vec<Card>, deadline: Instant) -> Result<(), Error> {
        // A dead worker's card can stand in the way of its namesake's until it has been dialed.
        for _ in 0..2 {
            cards.retain(|card| matches!(self.members.enrol(card, None), Err(Refusal::Taken(_))));
            self.members.link_to_all(deadline)?;
        }
        Ok(())
    }
}
