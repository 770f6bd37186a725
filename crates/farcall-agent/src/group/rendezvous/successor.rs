//! Finding a rank 0 that has restarted. Its store may be a new one, so it is the survivors that must look.
//! A client hears of newcomers from the members, and looks only while it knows none.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use farcall_proto::card::Card;
use farcall_proto::envelope::Control;

use super::{LINKING, Rendezvous, Setback};
use crate::group::Directory;
use crate::net::Urgency;

/// How often survivors look.
pub(super) const SEEK: Duration = Duration::from_millis(150);

impl Rendezvous {
    /// While rank 0 is absent, watches the store for its successor, whose store may be a new one.
    /// It returns at once, and may be called at any time.
    pub fn seek_rank_zero(self: &Arc<Self>) {
        if !self.must_seek()
            || !self.has_joined()
            || self.has_given_up_place()
            || self.seeking_rank_zero.swap(true, SeqCst)
        {
            return;
        }
        let rendezvous = self.clone();
        let seek = move || {
            rendezvous.watch_store();
            rendezvous.seeking_rank_zero.store(false, SeqCst);
            rendezvous.local.runtime.retire_thread();
        };
        if let Err(error) = thread::Builder::new().name("farcall-seek".into()).spawn(seek) {
            tracing::debug!("{} cannot watch for a new rank 0 yet: {error}", self.local.name());
            self.seeking_rank_zero.store(false, SeqCst);
        }
    }

    fn must_seek(&self) -> bool {
        if self.local.id().is_client() { self.members.live().is_empty() } else { self.members.lacks_rank_zero() }
    }

    fn watch_store(&self) {
        let mut registered = false;
        while !registered || self.must_seek() {
            thread::sleep(SEEK);
            let Some(directory) = self.directory.lock().clone().filter(|_| !self.has_given_up_place()) else { return };
            registered = self.register_again(&directory).unwrap_or(false);
        }
    }

    /// Returns whether there is a rank 0 to register with.
    fn register_again(&self, directory: &Directory) -> Result<bool, Setback> {
        if self.local.id().is_client() {
            return if self.must_seek() { self.link_to_any(directory).map(|()| true) } else { Ok(true) };
        }
        let Some(card) =
            directory.card(0)?.filter(|card| card.size == self.local.card.size && !self.network.has_gone(card.id))
        else {
            return Ok(false);
        };
        if self.local.card.size.is_none() {
            directory.write(&Directory::name_key(self.local.name()), &self.local.card)?;
            directory.publish(&self.local.card)?;
            self.meet(directory)?;
        } else if !self.knows(&card) && !self.hand_roster_to(&card) {
            return Ok(false);
        }
        directory.publish(&self.local.card)?;
        Ok(true)
    }

    /// Dials the new rank 0 of a fixed-size group, and tells it who the members are. Returns whether that worked.
    pub(super) fn hand_roster_to(&self, card: &Card) -> bool {
        // A link that this end had to refuse after opening it would look like this worker's death.
        if !self.members.lacks_rank_zero() {
            return false;
        }
        let Ok(peer) = self.network.link_to(card, 3 * LINKING) else { return false };
        if let Some(listing) = self.members.listing() {
            self.network.tell(&peer, Control::Roster(Ok(listing)), Urgency::Now);
        }
        true
    }
}
