//! Finding a rank 0 that has restarted. Its store may be a new one, so it is the survivors that must look.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use farcall_proto::card::Card;
use farcall_proto::envelope::Control;

use super::{MEETING, Setback};
use crate::Agent;
use crate::group::{Directory, Target};
use crate::net::Urgency;

/// How often survivors look.
const SEEK: Duration = Duration::from_millis(250);

impl Agent {
    /// While rank 0 is absent, watches the store for its successor, whose store may be a new one.
    pub(in crate::group) fn seek_rank_zero(&self) {
        let absent =
            |agent: &Self| agent.lookup(Target::Rank(0)).is_none_or(|card| agent.check_member(card.id).is_err());
        if !absent(self) || self.group.directory.lock().is_none() || self.group.seeking_rank_zero.swap(true, SeqCst) {
            return;
        }
        let agent = self.handle();
        let seek = move || {
            let mut registered = false;
            while !registered || absent(&agent) {
                thread::sleep(SEEK);
                let Some(directory) = agent.group.directory.lock().clone() else {
                    return agent.runtime.retire_thread();
                };
                registered = agent.register_again(&directory).unwrap_or(false);
            }
            agent.group.seeking_rank_zero.store(false, SeqCst);
            agent.seek_rank_zero();
            agent.runtime.retire_thread();
        };
        if let Err(error) = thread::Builder::new().name("farcall-seek".into()).spawn(seek) {
            tracing::warn!("{} cannot watch for a new rank 0: {error}", self.card.name);
        }
    }

    /// Returns whether there is a rank 0 to register with.
    fn register_again(&self, directory: &Directory) -> Result<bool, Setback> {
        let Some(card) = directory.card(0)?.filter(|card| card.size == self.card.size && !self.has_gone(card)) else {
            return Ok(false);
        };
        if self.card.size.is_none() {
            directory.write(&Directory::name_key(&self.card.name), &self.card)?;
            directory.publish(&self.card)?;
            self.meet(directory)?;
        } else if self.card_of(card.id).is_none() && !self.hand_roster_to(&card) {
            return Ok(false);
        }
        directory.publish(&self.card)?;
        Ok(true)
    }

    /// Dials the new rank 0 of a fixed-size group, and tells it who the members are. Returns whether that worked.
    pub(super) fn hand_roster_to(&self, card: &Card) -> bool {
        // A link that this end had to refuse after opening it would look like this worker's death.
        let vacant = self.lookup(Target::Rank(0)).is_none_or(|holder| self.has_gone(&holder));
        let Some(Ok(peer)) = vacant.then(|| self.introduce(card, 3 * MEETING)) else { return false };
        let snapshot = self.group.roster.read().snapshot(true);
        snapshot.into_iter().for_each(|snapshot| self.tell(&peer, Control::Roster(Ok(snapshot)), Urgency::Now));
        true
    }
}
