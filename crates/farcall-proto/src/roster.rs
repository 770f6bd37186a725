//! Who is in the group, as one worker sees it.
//!
//! 1. No two live members share a rank, nor, once the group has formed, a name.
//! 2. An incarnation that has gone never comes back.
//! 3. A name or rank keeps meaning its last holder until another takes it, so that calls to a dead
//!    worker fail with the cause of its death.
//!
//! A fixed-size group forms at rank 0: every other rank links to it, and gets a [`Listing`] once
//! all have. A worker that retakes a place gets one from the first member that admits it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::card::{Card, check_name};
use crate::handshake::{Refusal, Standing};
use crate::{WorkerId, limits};

/// The members of a fixed-size group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The group's id: the incarnation of the rank 0 that formed it.
    pub group: u64,
    /// The last holder of each rank, and whether it is live.
    pub members: Vec<(Card, bool)>,
    /// Whether the group was already running, so that the receiver must introduce itself to all.
    pub late: bool,
}

/// One worker's view of its group.
#[derive(Clone, Debug)]
pub struct Roster {
    me: Arc<Card>,
    standing: Standing,
    ranks: BTreeMap<u32, Arc<Card>>,
    names: BTreeMap<String, Arc<Card>>,
    live: BTreeSet<WorkerId>,
    gone: BTreeSet<WorkerId>,
    closed: bool,
}

impl Roster {
    /// A roster of `me` alone, or of nobody if that is a client, which will not join the group `avoid`.
    pub fn new(me: Arc<Card>, avoid: Option<u64>) -> Self {
        let (ranks, names, live, gone) = Default::default();
        let mut roster =
            Self { me: me.clone(), standing: Standing::Joining(avoid), ranks, names, live, gone, closed: false };
        if !me.id.is_client() {
            roster.seat(me);
        }
        roster
    }

    /// What to say of this worker in a hello.
    pub fn standing(&self) -> Standing {
        self.standing
    }

    /// Whether this worker still waits for a fixed-size group's listing.
    pub fn is_forming(&self) -> bool {
        self.me.size.is_some() && matches!(self.standing, Standing::Joining(_))
    }

    /// The live members, this worker included, by rank.
    pub fn live(&self) -> &BTreeSet<WorkerId> {
        &self.live
    }

    /// The last holder of a rank.
    pub fn by_rank(&self, rank: u32) -> Option<&Arc<Card>> {
        self.ranks.get(&rank)
    }

    /// The last holder of a name.
    pub fn by_name(&self, name: &str) -> Option<&Arc<Card>> {
        self.names.get(name)
    }

    /// The ranks of a fixed-size group that no live member holds.
    pub fn missing(&self) -> Vec<u32> {
        let vacant = |rank: &u32| self.ranks.get(rank).is_none_or(|card| !self.live.contains(&card.id));
        (0..self.me.size.unwrap_or(0)).filter(vacant).collect()
    }

    /// Lets this worker join the group that it was made to avoid.
    pub fn stop_avoiding(&mut self) {
        if let Standing::Joining(avoid) = &mut self.standing {
            *avoid = None;
        }
    }

    /// Admits no newcomer from now on.
    pub fn close(&mut self) {
        self.closed = true;
    }

    /// Decides on a new client that has proven itself. It gets no place in the roster.
    pub fn admit_client(&self, card: &Card, standing: Standing) -> Result<(), Refusal> {
        check_name(&card.name).map_err(Refusal::Invalid)?;
        match standing {
            // Taken for a new one, it would send its calls a second time.
            Standing::Member(_) => Err(Refusal::Lost),
            _ if self.closed => Err(Refusal::OtherGroup),
            _ if self.is_forming() => Err(Refusal::NotReady),
            _ => Ok(()),
        }
    }

    /// Decides on a worker that has proven itself. `Ok(true)` means that it is new.
    pub fn admit(&mut self, card: &Card, standing: Standing) -> Result<bool, Refusal> {
        use Standing::{Joining, Member};
        if card.size != self.me.size {
            return Err(Refusal::Size(self.me.size));
        }
        match (self.standing, standing) {
            _ if self.closed && !self.live.contains(&card.id) => Err(Refusal::OtherGroup),
            (Member(ours), Member(theirs)) if ours != theirs => Err(Refusal::OtherGroup),
            (Member(group), Joining(Some(avoid))) | (Joining(Some(avoid)), Member(group)) if group == avoid => {
                Err(Refusal::OtherGroup)
            }
            (Joining(_), Joining(_)) if self.is_forming() && self.me.id.rank != 0 => Err(Refusal::NotReady),
            _ => self.add(card),
        }
    }

    /// Adds a member that this worker learned of by itself. `Ok(true)` means that it is new.
    pub fn add(&mut self, card: &Card) -> Result<bool, Refusal> {
        check_name(&card.name).map_err(Refusal::Invalid)?;
        if card.id.rank >= self.me.size.unwrap_or(limits::RANKS) || card.transports.len() != card.addresses.len() {
            return Err(Refusal::Invalid(format!("the card of rank {} is not valid in this group", card.id.rank)));
        }
        if self.gone.contains(&card.id) {
            return Err(Refusal::Lost);
        }
        if self.live.contains(&card.id) {
            return Ok(false);
        }
        // While a group forms a repeated name is let in, so that every rank can be told of the clash.
        let namesake = self.names.get(&card.name).filter(|_| !self.is_forming());
        if let Some(holder) =
            self.ranks.get(&card.id.rank).into_iter().chain(namesake).find(|c| self.live.contains(&c.id))
        {
            return Err(Refusal::Taken(Box::new(Card::clone(holder))));
        }
        self.seat(Arc::new(card.clone()));
        Ok(true)
    }

    fn seat(&mut self, card: Arc<Card>) {
        self.live.insert(card.id);
        self.ranks.insert(card.id.rank, card.clone());
        self.names.insert(card.name.clone(), card);
    }

    /// Notes that a worker left or was lost. Returns whether it had been live.
    pub fn remove(&mut self, id: WorkerId) -> bool {
        self.gone.insert(id);
        self.live.remove(&id)
    }

    /// On rank 0: forms the group if every rank is here, or says why it can never form.
    pub fn form(&mut self) -> Option<Result<Listing, String>> {
        if !self.is_forming() || self.me.id.rank != 0 || Some(self.live.len() as u32) != self.me.size {
            return None;
        }
        let mut ranks_by_name = BTreeMap::new();
        for (rank, card) in &self.ranks {
            if let Some(other) = ranks_by_name.insert(&card.name, rank) {
                return Some(Err(format!(
                    "the name {:?} is not unique: ranks {other} and {rank} both use it",
                    card.name
                )));
            }
        }
        self.names = self.ranks.values().map(|card| (card.name.clone(), card.clone())).collect();
        self.standing = Standing::Member(self.me.id.incarnation);
        self.listing(false).map(Ok)
    }

    /// The members of a fixed-size group that has formed.
    pub fn listing(&self, late: bool) -> Option<Listing> {
        let Standing::Member(group) = self.standing else { return None };
        let members = self.ranks.values().map(|card| (Card::clone(card), self.live.contains(&card.id))).collect();
        Some(Listing { group, members, late })
    }

    /// Joins the group of `listing`, and returns the members that are new and whether each is live.
    /// Where it disagrees about a rank's holder, what this worker has seen for itself wins.
    pub fn adopt(&mut self, listing: Listing) -> Vec<(Card, bool)> {
        self.standing = Standing::Member(listing.group);
        let mut members = listing.members;
        members.retain(|(card, live)| match live {
            true => self.add(card) == Ok(true),
            false => self.remember(card),
        });
        members
    }

    /// Notes a worker that had gone before this one came. Returns whether its rank had no holder.
    pub fn remember(&mut self, card: &Card) -> bool {
        if self.live.contains(&card.id) {
            return false;
        }
        self.gone.insert(card.id);
        let vacant = !self.ranks.contains_key(&card.id.rank);
        if vacant {
            let card = Arc::new(card.clone());
            self.names.entry(card.name.clone()).or_insert_with(|| card.clone());
            self.ranks.insert(card.id.rank, card);
        }
        vacant
    }
}
