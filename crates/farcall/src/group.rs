//! The members of a group.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use farcall_agent::{Agent, Change};
use farcall_proto::WorkerId;
use farcall_proto::card::Card;

use crate::Error;
use crate::error::convert;

/// One life of one worker. A worker that restarts keeps its name and rank, and is another member.
#[derive(Clone, PartialEq, Eq)]
pub struct Member(pub(crate) Arc<Card>);

impl Member {
    /// The worker's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The worker's rank. A client has none, and gives a number that no member can have.
    pub fn rank(&self) -> u32 {
        self.0.id.rank
    }
}

impl Hash for Member {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.id.hash(hasher);
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member").field("name", &self.name()).field("rank", &self.rank()).finish()
    }
}

/// A change in the group. See [`Worker::watch`](crate::Worker::watch).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A worker joined.
    Joined(Member),
    /// A worker shut down.
    Left(Member),
    /// A worker died or fell silent, for the cause given.
    Lost(Member, String),
}

impl Event {
    pub(crate) fn new(event: farcall_agent::Event) -> Self {
        let member = Member(event.card);
        match event.change {
            Change::Joined => Self::Joined(member),
            Change::Gone(departure) if departure.orderly => Self::Left(member),
            Change::Gone(departure) => Self::Lost(member, departure.cause.clone()),
        }
    }
}

/// Whom to call. Methods take anything that converts to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Target<'a> {
    /// The latest worker to have this name.
    Name(&'a str),
    /// The latest worker to have this rank.
    Rank(u32),
    /// This member, and never its successor.
    Member(&'a Member),
}

impl Target<'_> {
    pub(crate) fn find(self, agent: &Agent) -> Result<WorkerId, Error> {
        let target = match self {
            Self::Name(name) => farcall_agent::Target::Name(name),
            Self::Rank(rank) => farcall_agent::Target::Rank(rank.into()),
            Self::Member(member) => return Ok(member.0.id),
        };
        agent.find(target).map(|card| card.id).map_err(convert)
    }
}

impl<'a> From<&'a str> for Target<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

impl<'a> From<&'a String> for Target<'a> {
    fn from(name: &'a String) -> Self {
        Self::Name(name)
    }
}

impl From<u32> for Target<'_> {
    fn from(rank: u32) -> Self {
        Self::Rank(rank)
    }
}

impl<'a> From<&'a Member> for Target<'a> {
    fn from(member: &'a Member) -> Self {
        Self::Member(member)
    }
}
