//! What workers tell each other about gathers.

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Members in one release. The receiver asks about any that do not fit.
pub(super) const MOST_LISTED: u64 = crate::limits::RANKS as u64;

/// A note about one round.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    /// The set of names, as in a [`Ticket`](super::Ticket).
    pub key: u64,
    /// The round's number in that set.
    pub round: u64,
    /// What is said of it.
    pub body: Body,
}

/// What a note says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    /// I have entered the round, and my deposits have ended.
    Enter(Entry),
    /// The round has ended for me.
    Release {
        /// Whether just those in your view took part, all with that view. Only givers are then listed.
        agreed: bool,
        /// Those that took part, each with its ticket's number if it gave a value.
        #[serde(deserialize_with = "crate::bounded::at_most::<MOST_LISTED, _, _, _>")]
        members: Vec<(WorkerId, Option<u64>)>,
    },
    /// I am past the round, and was not in it with you.
    Past {
        /// The round that I am in, or will enter next.
        next: u64,
        /// Whether I finished this round or a later one, and did not just skip it.
        finished: bool,
    },
}

/// One worker's entry into a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// What it wants in return.
    pub ask: Ask,
    /// A digest of the members that it took for live as it began the round.
    pub view: u64,
    /// Its ticket's number, if it gave a value.
    pub gift: Option<u64>,
}

/// What the sender of an entry waits for. [`Body::Past`] answers either question too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ask {
    /// The entry is itself an answer.
    Nothing,
    /// The receiver's own entry.
    Entry,
    /// A release: the receiver is the sender's leader.
    Release,
}
