//! Routes what the network brings to the part that it concerns. It runs on whichever thread read the link, so
//! nothing here waits or enters the runtime.

use std::sync::Arc;

use farcall_proto::Violation;
use farcall_proto::card::Card;
use farcall_proto::envelope::{Control, Envelope, Format};
use farcall_proto::frame::Fate;
use farcall_proto::handshake::{Refusal, Standing};
use farcall_proto::roster::Listing;

use super::Agent;
use crate::autograd::Gradients;
use crate::call::Heading;
use crate::message::trailing_size;
use crate::net::{Delivery, Ending, Peer, Upcalls, Urgency};
use crate::status::{Stacks, Status};
use crate::{Departure, Reply};

impl Upcalls for Agent {
    fn deliver(&self, from: &Arc<Peer>, delivery: Delivery) -> Result<(), Ending> {
        let Delivery { envelope, mut parts, size, fate } = delivery;
        let messenger = &self.messenger;
        let shortage = messenger.shortage_of(from, fate, size);
        // What a stream's writer counts.
        let size_of_parts = parts.iter().map(|part| part.size() as u64).sum::<u64>();
        let mut open = |contents, enters| -> Result<_, Violation> {
            match shortage {
                None => messenger.unpack(from, contents, std::mem::take(&mut parts), enters),
                Some(_) => Ok(messenger.salvage(from, contents)),
            }
        };
        match envelope {
            Envelope::Request { call, lane, timeout, op, function, contents } => {
                let size = size.saturating_add(trailing_size(&contents));
                let message = open(contents, true)?;
                self.callee.take(from, Heading { call, lane, timeout, op, function, size }, message, shortage)?;
            }
            Envelope::Reply { call, contents, .. } if contents.format == Format::Snapshot => {
                let offer = open(contents, false)?;
                self.snapshots.take_offer(from.id, call, shortage.map_or(Ok(offer), Err))?;
            }
            Envelope::Reply { call, fault, contents } => {
                let reply = Reply { fault, message: open(contents, false)? };
                self.caller.finish(call, from.id, shortage.map_or(Ok(reply), Err));
            }
            Envelope::Item(call, contents) => {
                let size = size_of_parts.saturating_add(trailing_size(&contents));
                let item = open(contents, false)?;
                self.caller.take_item(from.id, call, shortage.map_or(Ok((item, size)), Err))?;
            }
            Envelope::Handover(handover, contents) => {
                self.actors.take_handover(from.id, *handover, open(contents, false)?.refs)?;
            }
            Envelope::Gradients(pass, message, contents) => {
                let mut gradients = open(contents, false)?;
                let context = gradients.context.take().map(|(context, _)| context);
                let gradients = Gradients { from: from.id, message, contents: shortage.map_or(Ok(gradients), Err) };
                self.passes.take_gradients(pass, context, gradients);
            }
            Envelope::Chunk(number) => {
                messenger.transfers.receive(from.id, number, shortage.map_or(Ok(parts.pop()), Err))?;
            }
            Envelope::Piece(key, _) if fate == Fate::Withdrawn => self.snapshots.miss_piece(from.id, key)?,
            Envelope::Piece(key, piece) => {
                self.snapshots.take_piece(from.id, key, piece, shortage.map_or(Ok(parts.pop()), Err))?;
            }
            Envelope::Control(control) => self.take_control(from, control)?,
        }
        Ok(())
    }

    fn drained(&self, peer: &Peer) {
        self.callee.release_held(peer.id);
    }

    fn tried(&self, peer: &Peer, is_linked: bool) {
        self.snapshots.reached(peer.id, is_linked);
    }

    fn lost(&self, peer: &Peer, departure: Arc<Departure>, settled: bool) {
        self.let_go_of(peer, departure, settled);
    }

    fn met(&self, card: &Card) {
        self.actors.join(card);
        if !card.id.is_client() {
            // A group that was about to finish now waits for this member.
            self.callee.door.turn_clients_away(false);
        }
    }

    fn standing(&self) -> Standing {
        self.members.standing()
    }

    fn admit(&self, card: &Card, standing: Option<Standing>) -> Result<(Arc<Peer>, Option<Listing>), Refusal> {
        match standing.filter(|_| card.id.is_client()) {
            Some(_) if !self.has_joined() && !self.local.is_leaving() => Err(Refusal::NotReady),
            Some(standing) => self.members.enrol_client(card, standing).map(|peer| (peer, None)),
            None => self.members.enrol(card, standing),
        }
    }

    fn has_joined(&self) -> bool {
        self.rendezvous.has_joined()
    }

    fn status(&self) -> Status {
        Agent::status(self)
    }

    fn stacks(&self) -> Stacks {
        self.stack_taker.take(&self.local.runtime)
    }
}

impl Agent {
    fn take_control(&self, from: &Arc<Peer>, control: Control) -> Result<(), Ending> {
        let involves_client = from.id.is_client() || self.id().is_client();
        match control {
            Control::Gather(_) | Control::Shutdown(_) | Control::Missing(_) | Control::Roster(_) if involves_client => {
                return Err(Violation::Malformed("message: it is only for members").into());
            }
            Control::Members(cards) if self.id().is_client() => self.members.take_members(cards),
            Control::Members(_) => return Err(Violation::Malformed("message: it is only for clients").into()),
            Control::Grant(window, credit) => {
                from.outbox.session().refund(window, credit);
                self.network.flush(from, Urgency::Now);
            }
            Control::Cancel(call) => self.callee.take_cancellation(from, call),
            Control::Expire(call) => drop(from.outbox.session().cancel_call(call)),
            Control::Pull(call, grant) => self.callee.writers.refund(from.id, call, grant),
            Control::Actors(note) => self.actors.receive(from.id, *note),
            Control::Refs(note) => self.references.receive(from.id, note),
            Control::Contexts(note) => self.contexts.receive(from.id, note),
            Control::Gather(note) => self.gathering.receive(from.id, note)?,
            Control::Pairing(note) => self.messenger.pairs.take_note(from, *note)?,
            Control::Share(note) => self.snapshots.receive(from.id, *note)?,
            Control::Abort(pass, reason) => self.passes.abort(pass, &reason),
            Control::Shutdown(note) => self.leaving.receive(from.id, note),
            Control::Missing(ranks) => self.rendezvous.report_missing(ranks),
            Control::Roster(roster) => self.members.take_roster(roster),
            Control::Goodbye { settled, finished, answered } => {
                if finished && !from.id.is_client() {
                    self.leaving.note_group_finished();
                }
                return Err(Ending { has_answered_all: answered, ..Ending::goodbye(settled || finished) });
            }
        }
        Ok(())
    }

    pub(super) fn seek_rank_zero(&self) {
        if !self.leaving.has_group_finished() {
            self.rendezvous.seek_rank_zero();
        }
    }
}
