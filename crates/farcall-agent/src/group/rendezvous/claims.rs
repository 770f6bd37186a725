//! What the cards in the store are worth. None is believed until its worker has answered.

use std::time::Duration;

use farcall_proto::card::Card;
use farcall_proto::handshake::Refusal;

use super::{Rendezvous, Setback, group_just_left};
use crate::Error;
use crate::group::store::{Directory, Foreign};
use crate::net::DialError;

/// How long a worker may take to say that it is alive.
pub(super) const PROBE: Duration = Duration::from_secs(3);

impl Rendezvous {
    /// An obstacle that the last group may have left behind is waited out, and any other is an error.
    pub(super) fn obstacle(&self, error: &DialError, them: &str) -> Setback {
        let text = error.explain(&self.local.card, them);
        if group_just_left().is_some() {
            Setback::Waiting(format!("the last group to end ({text})"))
        } else {
            Error::Start(text).into()
        }
    }

    pub(super) fn taken_by(&self, holder: Card) -> Setback {
        let size_differs = holder.size != self.local.card.size;
        let refusal = if size_differs { Refusal::Size(holder.size) } else { Refusal::Taken(Box::new(holder.clone())) };
        self.obstacle(&DialError::Refused(refusal), &holder.name)
    }

    /// Whether the worker of a card in the store is there. One that proves to have another secret is an error.
    pub(super) fn is_alive(&self, card: &Card) -> Result<bool, Setback> {
        self.judge(card, self.probe(card))
    }

    /// As `is_alive`, except that a card whose worker cannot even be dialed, for lack of a common transport,
    /// holds nothing. It may be left from a job with other settings, and nobody could ever displace it.
    fn holds_its_place(&self, card: &Card) -> Result<bool, Setback> {
        match self.probe(card) {
            Err(DialError::Incompatible(_)) => Ok(false),
            answer => self.judge(card, answer),
        }
    }

    pub(super) fn probe(&self, card: &Card) -> Result<(), DialError> {
        if self.network.has_gone(card.id) {
            return Err(DialError::Absent(format!("{} has gone", card.name)));
        }
        self.network.probe(card, PROBE)
    }

    fn judge(&self, card: &Card, answer: Result<(), DialError>) -> Result<bool, Setback> {
        match answer {
            Ok(()) => Ok(true),
            Err(error @ (DialError::Refused(Refusal::Unproven) | DialError::Incompatible(_))) => {
                Err(self.obstacle(&error, &card.name))
            }
            Err(DialError::Silent(text)) if self.local.began.elapsed() < self.local.config.settings.peer_timeout => {
                Err(Setback::Waiting(format!("an answer from the last holder of rank {} ({text})", card.id.rank)))
            }
            Err(DialError::Short(text)) => Err(Setback::Waiting(format!("descriptors or memory ({text})"))),
            Err(_) => Ok(false),
        }
    }

    /// Puts this worker's card under `key`, unless a live member's is there. A card that was not sealed
    /// with the secret holds nothing.
    pub(super) fn claim(&self, directory: &Directory, key: &str) -> Result<(), Setback> {
        let entry = directory.read(key)?;
        match entry.card {
            Some((card, true)) if card.id == self.local.id() => return Ok(()),
            Some((card, true)) if self.holds_its_place(&card)? => return Err(self.taken_by(card)),
            _ => {}
        }
        match directory.replace(key, entry.raw.as_deref(), &self.local.card)? {
            true => Ok(()),
            false => Err(Setback::Waiting(format!("its turn at {key}"))),
        }
    }

    /// The card of rank 0 if it has this worker's secret. A live rank 0 with another is an error.
    pub(super) fn anchor(&self, directory: &Directory) -> Result<Option<Card>, Setback> {
        let entry = directory.read(&Directory::rank_key(0))?;
        match (entry.card, entry.foreign) {
            (_, Some(foreign)) => self.check_version(0, foreign).map(|()| None),
            (Some((card, true)), _) => Ok(Some(card)),
            (Some((card, false)), _) => self.is_alive(&card).map(|_| None),
            (None, None) => Ok(None),
        }
    }

    /// Fails if a worker of another version holds one of `ranks`.
    pub(super) fn check_versions(
        &self,
        directory: &Directory,
        ranks: impl IntoIterator<Item = u32>,
    ) -> Result<(), Setback> {
        for rank in ranks {
            if let Some(foreign) = directory.read(&Directory::rank_key(rank))?.foreign {
                self.check_version(rank, foreign)?;
            }
        }
        Ok(())
    }

    /// Fails unless the entry was left by a worker that is no longer there.
    fn check_version(&self, rank: u32, Foreign { violation, card }: Foreign) -> Result<(), Setback> {
        match card.map(|card| self.network.probe_foreign(&card, PROBE)) {
            Some(Err(DialError::Absent(_) | DialError::Silent(_))) => Ok(()),
            _ => Err(Error::Start(format!("{} cannot join rank {rank}: {violation}", self.local.name())).into()),
        }
    }

    /// Whether the worker of `card` is or has been a member here.
    pub(super) fn knows(&self, card: &Card) -> bool {
        self.network.find(card.id).is_some_and(|peer| peer.card().is_some())
    }
}
