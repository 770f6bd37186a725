//! Connecting as a client. It writes nothing to the store, and dials any member that is listed there. That one tells
//! it of the others, and from then on each tells it of every newcomer.

use std::time::{Duration, Instant};

use farcall_proto::handshake::Refusal;

use super::claims::PROBE;
use super::{Rendezvous, Setback};
use crate::group::Directory;
use crate::net::DialError;

/// Ranks at which a client looks for workers of another version.
const MOST_STRANGERS: u32 = 4;
/// How long it waits for a member that does not answer, which it may have come to evict. Dialing goes on after that.
const LINKING: Duration = Duration::from_secs(1);

impl Rendezvous {
    pub(super) fn join_as_client(&self, directory: &Directory) -> Result<(), Setback> {
        if self.members.live().is_empty() {
            self.link_to_any(directory)?;
        }
        if !self.members.has_been_told() {
            return Err(Setback::Waiting("the list of the members".into()));
        }
        Ok(self.members.link_to_all(Instant::now() + LINKING)?)
    }

    pub(super) fn link_to_any(&self, directory: &Directory) -> Result<(), Setback> {
        self.check_versions(directory, 0..MOST_STRANGERS)?;
        let mut awaited = "a group, since the store lists no live worker".to_owned();
        for (card, is_sealed) in directory.listed()? {
            if self.network.has_gone(card.id) {
                continue;
            }
            // A card of another secret may be left from an earlier job. One whose worker answers is an error.
            if !is_sealed {
                self.is_alive(&card)?;
                continue;
            }
            match self.network.link_to(&card, PROBE) {
                Ok(_) => return Ok(()),
                Err(
                    error @ (DialError::Incompatible(_) | DialError::Refused(Refusal::Unproven | Refusal::Invalid(_))),
                ) => {
                    return Err(self.obstacle(&error, &card.name));
                }
                Err(error) => awaited = format!("the group: {}", error.explain(&self.local.card, &card.name)),
            }
        }
        Err(Setback::Waiting(awaited))
    }
}
