//! Clients, which have no place in the roster. Members cannot dial one, so they tell it whom to dial.

use std::sync::Arc;

use farcall_proto::card::Card;
use farcall_proto::envelope::Control;
use farcall_proto::handshake::{Refusal, Standing};

use super::{Members, live_cards};
use crate::net::{Peer, Urgency};

/// On a member.
impl Members {
    /// Takes in a client that has dialed, for the first time or again.
    pub fn enrol_client(&self, card: &Card, standing: Standing) -> Result<Arc<Peer>, Refusal> {
        // Under the lock, so that it hears of each member: in the list, or as a newcomer.
        let roster = self.roster.write();
        if let Some(known) = self.network.find(card.id).filter(|peer| peer.card().is_some() || peer.is_gone()) {
            return if known.is_gone() { Err(Refusal::Lost) } else { Ok(known) };
        }
        roster.admit_client(card, standing)?;
        let peer = self.network.add_member(card);
        let live = || live_cards(&roster).iter().map(|member| (Card::clone(member), true)).collect();
        // In a group of fixed size, a worker that is down still has its name.
        let members = roster.listing(true).map_or_else(live, |listing| listing.members);
        self.network.tell(&peer, Control::Members(members), Urgency::Now);
        self.network.report_meeting(card);
        Ok(peer)
    }

    pub(super) fn introduce_to_clients(&self, newcomer: &Card) {
        for client in self.network.live_clients() {
            self.network.tell(&client, Control::Members(vec![(newcomer.clone(), true)]), Urgency::Now);
        }
    }
}

/// On a client.
impl Members {
    /// Links to the members that another has told of.
    pub fn take_members(&self, members: Vec<(Card, bool)>) {
        let mut blocked = Vec::new();
        for (card, is_live) in members {
            if !is_live {
                self.note_absent(&card);
            } else if !self.try_to_enrol(&card) {
                blocked.push(card);
            }
        }
        self.heirs.lock().get_or_insert_default().extend(blocked.into_iter().map(|card| (card.id.rank, card)));
        // A predecessor may have been lost meanwhile.
        self.enrol_heirs();
        self.local.news.notify();
    }

    /// What this client has seen for itself wins.
    fn note_absent(&self, card: &Card) {
        let is_unknown = self.network.find(card.id).is_none_or(|peer| peer.card().is_none());
        if is_unknown && self.roster.write().remember(card) {
            self.network.add_member(card);
            self.network.write_off(card.id, false);
        }
    }

    /// Whether any member has told of the others.
    pub fn has_been_told(&self) -> bool {
        self.heirs.lock().is_some()
    }

    pub(super) fn enrol_heirs(&self) {
        let heirs: Vec<Card> = self.heirs.lock().iter().flat_map(|heirs| heirs.values().cloned()).collect();
        for enrolled in heirs.iter().filter(|card| self.try_to_enrol(card)) {
            if let Some(heirs) = &mut *self.heirs.lock() {
                heirs.retain(|_, card| card.id != enrolled.id);
            }
        }
    }

    /// Returns false if a member that is not known to be gone has its name or rank.
    fn try_to_enrol(&self, card: &Card) -> bool {
        let outcome = self.enrol(card, None);
        if outcome.is_ok() {
            self.network.watch(card.id);
        }
        !matches!(outcome, Err(Refusal::Taken(_)))
    }
}
