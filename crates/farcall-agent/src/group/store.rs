//! The store where workers meet, and what farcall keeps in it.
//!
//! ```text
//! farcall/rank/R/F   the sealed card of the last worker to hold rank R, whose secret has the fingerprint F
//! farcall/rank/R     the last one written, whatever its secret
//! farcall/name/N/F   likewise by name, in dynamic groups
//! farcall/name/N
//! farcall/ranks      the ranks that may have a holder, in dynamic groups
//! ```
//!
//! So a worker never displaces one that has another secret, and can still find it and say what is wrong.
//!
//! An entry may be left from an earlier group, or from an earlier attempt of the same launcher. So a
//! card is never believed until its worker has answered, and nothing needs deleting. But in a dynamic group a
//! newcomer vacates the entries of those that it hears have gone, so that they cost later ones nothing.
//!
//! Every version keeps `farcall/rank/0`, so that workers of two versions can tell each other why they cannot meet.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use farcall_proto::card::Card;
use farcall_proto::handshake::{Secret, foreign_card};
use farcall_proto::{Violation, decode, encode, limits};

const RANKS: &str = "farcall/ranks";
/// Stands in place of the card of a worker that has gone. A store cannot delete.
const VACANT: &[u8] = b"vacant";

/// A key-value store that every worker of a group can reach.
///
/// No method waits for a key. An error means that the store cannot be reached now; the method is tried
/// again later, and should then reconnect, since the store may have been replaced by an empty one.
pub trait Store: Send + Sync + 'static {
    /// The value of a key.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Sets a key. No value is empty.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// Sets a key if its value is `expected`, atomically, and says whether it did.
    fn compare_set(&self, key: &str, expected: Option<&[u8]>, value: &[u8]) -> io::Result<bool>;

    /// Says that the whole group has finished, before any other member hears so from this one. A store that this
    /// process serves should stop, or those members would take it for the next one at its address.
    fn close(&self) {}
}

/// What a key holds.
pub(crate) struct Entry {
    /// The bytes under this group's own form of the key.
    pub raw: Option<Vec<u8>>,
    /// The card, if the bytes are one, and whether it was sealed with this group's secret.
    pub card: Option<(Card, bool)>,
    /// Set if they were written by another version of farcall.
    pub foreign: Option<Foreign>,
}

/// What another version of farcall has written.
pub(crate) struct Foreign {
    /// Names both versions.
    pub violation: Violation,
    /// The card, if it can still be read.
    pub card: Option<Card>,
}

#[derive(Clone)]
pub(crate) struct Directory {
    pub store: Arc<dyn Store>,
    pub secret: Secret,
}

impl Directory {
    pub fn rank_key(rank: u32) -> String {
        format!("farcall/rank/{rank}")
    }

    pub fn name_key(name: &str) -> String {
        format!("farcall/name/{name}")
    }

    fn own(&self, key: &str) -> String {
        format!("{key}/{:016x}", self.secret.fingerprint())
    }

    /// This group's entry, or else anyone's.
    pub fn read(&self, key: &str) -> io::Result<Entry> {
        let raw = self.store.get(&self.own(key))?;
        if let Some(Ok(card @ (_, true))) = raw.as_deref().map(|raw| self.secret.unseal(raw)) {
            return Ok(Entry { raw, card: Some(card), foreign: None });
        }
        let is_vacant = raw.as_deref() == Some(VACANT);
        let mut entry = Entry { raw, card: None, foreign: None };
        let Some(shared) = self.store.get(key)? else { return Ok(entry) };
        match self.secret.unseal(&shared) {
            Ok((_, true)) if is_vacant => {}
            Ok(card) => entry.card = Some(card),
            Err(violation @ Violation::Version(_)) => {
                entry.foreign = Some(Foreign { violation, card: foreign_card(&shared) });
            }
            Err(_) => {}
        }
        Ok(entry)
    }

    /// The card of a rank, if it was sealed with this group's secret.
    pub fn card(&self, rank: u32) -> io::Result<Option<Card>> {
        Ok(self
            .read(&Self::rank_key(rank))?
            .card
            .filter(|(card, sealed)| *sealed && card.id.rank == rank)
            .map(|(card, _)| card))
    }

    /// As [`card`](Self::card), for those of `ranks` that have one.
    pub fn cards(&self, ranks: impl IntoIterator<Item = u32>) -> io::Result<Vec<Card>> {
        ranks.into_iter().filter_map(|rank| self.card(rank).transpose()).collect()
    }

    /// Every card of a group of either kind, by rank, and whether it is sealed with this secret.
    pub fn listed(&self) -> io::Result<Vec<(Card, bool)>> {
        let read = |rank| self.read(&Self::rank_key(rank)).map(|entry| entry.card);
        let ranks = match read(0)?.and_then(|(card, _)| card.size) {
            Some(size) => (0..size.min(farcall_proto::limits::RANKS)).collect(),
            None => self.ranks()?,
        };
        ranks.into_iter().filter_map(|rank| read(rank).transpose()).collect()
    }

    pub fn write(&self, key: &str, card: &Card) -> io::Result<()> {
        let sealed = self.secret.seal(card);
        self.store.set(&self.own(key), &sealed).and_then(|()| self.store.set(key, &sealed))
    }

    /// Writes if the entry's bytes are still `expected`, and says whether it did.
    pub fn replace(&self, key: &str, expected: Option<&[u8]>, card: &Card) -> io::Result<bool> {
        let sealed = self.secret.seal(card);
        if !self.store.compare_set(&self.own(key), expected, &sealed)? {
            return Ok(false);
        }
        self.store.set(key, &sealed).map(|()| true)
    }

    pub fn publish(&self, card: &Card) -> io::Result<()> {
        self.write(&Self::rank_key(card.id.rank), card)
    }

    fn read_ranks(&self) -> io::Result<(Option<Vec<u8>>, BTreeSet<u32>)> {
        let raw = self.store.get(RANKS)?;
        let mut ranks: BTreeSet<u32> =
            raw.as_deref().and_then(|raw| decode(raw, "list of ranks").ok()).unwrap_or_default();
        ranks.retain(|rank| *rank < limits::RANKS);
        Ok((raw, ranks))
    }

    /// The ranks that may have a holder in a dynamic group.
    pub fn ranks(&self) -> io::Result<BTreeSet<u32>> {
        Ok(self.read_ranks()?.1)
    }

    /// Lists a rank whose key holds this worker's card.
    pub fn list_rank(&self, rank: u32) -> io::Result<()> {
        self.edit_ranks(|ranks| {
            ranks.insert(rank);
            Ok(())
        })
    }

    /// Removes the entries of workers that have gone, where no other has taken their place.
    pub fn vacate(&self, gone: &[Card]) -> io::Result<()> {
        for card in gone {
            for key in [Self::name_key(&card.name), Self::rank_key(card.id.rank)] {
                self.store.compare_set(&self.own(&key), Some(&self.secret.seal(card)), VACANT)?;
            }
        }
        self.edit_ranks(|ranks| {
            for rank in gone.iter().map(|card| card.id.rank) {
                let entry = self.read(&Self::rank_key(rank))?;
                if entry.raw.as_deref() == Some(VACANT) && entry.card.is_none() {
                    ranks.remove(&rank);
                }
            }
            Ok(())
        })
    }

    /// Each failure of the exchange is another worker's success, so this ends. The list ends with a random stamp,
    /// so that listing a rank which is there already still defeats whoever is about to remove it.
    fn edit_ranks(&self, edit: impl Fn(&mut BTreeSet<u32>) -> io::Result<()>) -> io::Result<()> {
        loop {
            let (raw, mut ranks) = self.read_ranks()?;
            edit(&mut ranks)?;
            if self.store.compare_set(RANKS, raw.as_deref(), &encode(&(ranks, farcall_link::random::<8>())))? {
                return Ok(());
            }
        }
    }
}
