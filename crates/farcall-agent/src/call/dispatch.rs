//! Routes each message that arrives. It runs on whichever thread read it, so nothing here waits or
//! enters the runtime.

use std::sync::Arc;

use farcall_link::Buffer;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind};
use farcall_proto::frame::Message;
use farcall_proto::refs::Note;
use farcall_proto::{Violation, decode};
use smallvec::SmallVec;

use super::Reply;
use crate::Agent;
use crate::net::{Peer, Urgency};

/// Why a link, and usually its peer, is done with.
pub(crate) struct Ending {
    pub cause: String,
    /// The peer said goodbye.
    pub orderly: bool,
    /// It did so with no reference in flight to anyone.
    pub settled: bool,
    /// The peer's other link, if it has one, may have more to say.
    pub concerns_only_the_link: bool,
}

impl Ending {
    pub fn failure(cause: String) -> Self {
        Self { cause, orderly: false, settled: false, concerns_only_the_link: false }
    }

    pub fn closed(cause: String) -> Self {
        Self { concerns_only_the_link: true, ..Self::failure(cause) }
    }
}

impl From<Violation> for Ending {
    fn from(violation: Violation) -> Self {
        Self::failure(format!("its link was closed because of what it sent: {violation}"))
    }
}

impl Agent {
    pub(crate) fn receive(&self, peer: &Arc<Peer>, message: Message<Buffer>) -> Result<(), Ending> {
        let envelope = decode(message.envelope(), "envelope")?;
        let _no_loss = peer.delivery.lock();
        if peer.is_gone() { Ok(()) } else { self.dispatch(peer, envelope, message.parts, message.size) }
    }

    pub(super) fn dispatch(
        &self,
        peer: &Arc<Peer>,
        envelope: Envelope,
        mut parts: SmallVec<[Buffer; 2]>,
        size: u64,
    ) -> Result<(), Ending> {
        match envelope {
            Envelope::Request { call, lane, op, function, contents } => {
                let size = size.saturating_add(super::message::trailing_size(&contents));
                let message = self.unpack(peer, contents, parts, true)?;
                self.take_request(peer, (call, lane), op, function, message, size)?;
            }
            Envelope::Reply { call, fault, contents } => {
                let message = self.unpack(peer, contents, parts, false)?;
                self.finish(call, peer.id, Ok(Reply { fault, message }));
            }
            Envelope::Gradients(pass, message, contents) => {
                self.take_gradients(pass, message, self.unpack(peer, contents, parts, false)?)
            }
            Envelope::Chunk(number) => self.transfers.receive(peer.id, number, parts.pop())?,
            Envelope::Control(control) => self.control(peer, control)?,
        }
        Ok(())
    }

    pub(super) fn control(&self, peer: &Arc<Peer>, control: Control) -> Result<(), Ending> {
        match control {
            Control::Heartbeat => {}
            Control::Grant(credit) => {
                peer.outbox.refund(credit);
                self.flush(peer, Urgency::Now);
            }
            Control::Cancel(call) => self.take_cancellation(peer, call),
            Control::Refs(note) => {
                self.with_refs(|refs| refs.receive(peer.id, note));
                if matches!(note, Note::Confirm(..)) {
                    self.refs_changed();
                }
            }
            Control::Contexts(note) => self.take_context_note(peer.id, note),
            Control::Abort(pass, reason) => self.abort_pass(pass, Fault::new(FaultKind::Agent, reason)),
            Control::Shutdown(note) => {
                self.group.shutdown.lock().receive(peer.id, note);
                self.changed.notify();
            }
            Control::Missing(ranks) => self.report_missing(&ranks),
            Control::Roster(roster) => self.take_roster(roster),
            Control::Goodbye { settled, finished } => {
                if finished {
                    self.group.shutdown.lock().finish();
                }
                return Err(Ending {
                    orderly: true,
                    settled: settled || finished,
                    ..Ending::failure("it has shut down".into())
                });
            }
        }
        Ok(())
    }
}
