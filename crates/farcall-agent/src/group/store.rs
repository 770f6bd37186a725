//! The store where workers meet, and what farcall keeps in it.
//!
//! ```text
//! farcall/rank/R/F   the sealed card of the last worker to hold rank R, whose secret has the fingerprint F
//! farcall/rank/R     the last one written, whatever its secret
//! farcall/name/N/F   likewise by name, in dynamic groups
//! farcall/name/N
//! farcall/ranks      every rank that has been held, in dynamic groups
//! ```
//!
//! So a worker never displaces one that has another secret, and can still find it and say what is wrong.
//!
//! An entry may be left from an earlier group, or from an earlier attempt of the same launcher. So a
//! card is never believed until its worker has answered, and nothing needs deleting.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use farcall_proto::card::Card;
use farcall_proto::handshake::Secret;
use farcall_proto::{decode, encode, limits};

const RANKS: &str = "farcall/ranks";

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
}

/// What a key holds.
pub(crate) struct Entry {
    /// The bytes under this group's own form of the key.
    pub raw: Option<Vec<u8>>,
    /// The card, if the bytes are one, and whether it was sealed with this group's secret.
    pub card: Option<(Card, bool)>,
    /// Set if they were written by another version of farcall.
    pub foreign: Option<farcall_proto::Violation>,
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
        let found = match raw.as_deref().map(|raw| self.secret.unseal(raw)) {
            own @ Some(Ok((_, true))) => own,
            _ => self.store.get(key)?.map(|raw| self.secret.unseal(&raw)),
        };
        let (card, foreign) = match found {
            Some(Ok(card)) => (Some(card), None),
            Some(Err(violation @ farcall_proto::Violation::Version(_))) => (None, Some(violation)),
            _ => (None, None),
        };
        Ok(Entry { raw, card, foreign })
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

    /// The ranks that a dynamic group's members have held.
    pub fn ranks(&self) -> io::Result<BTreeSet<u32>> {
        Ok(self.read_ranks()?.1)
    }

    /// Each failure of the exchange is another worker's success, so this ends.
    pub fn list_rank(&self, rank: u32) -> io::Result<()> {
        loop {
            let (raw, mut ranks) = self.read_ranks()?;
            if !ranks.insert(rank) || self.store.compare_set(RANKS, raw.as_deref(), &encode(&ranks))? {
                return Ok(());
            }
        }
    }
}
