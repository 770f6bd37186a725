//! The callee's side of a call that has arrived, until its reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind};

use super::Callee;
use crate::local::KeptAgent;
use crate::net::{Peer, Urgency};
use crate::scheduler::Lane;
use crate::trace::{Step, trace};
use crate::{Agent, Direction, Error, Outgoing, Ref, Value};

/// The duty to answer one call. It may outlive the job, and be used on any thread. Dropping it fails the call.
pub struct Responder {
    pub(super) callee: Arc<Callee>,
    agent: KeptAgent,
    pub(super) peer: Arc<Peer>,
    pub(super) call: u64,
    /// About when the caller stops waiting.
    deadline: Option<Instant>,
    answered: bool,
    created: Option<Ref>,
    /// These are held until the function starts: the request's size, its lane, and the value that it had to wait for.
    charge: Option<u64>,
    pub(super) lane: Option<Lane>,
    pub(super) awaited: Option<Ref>,
}

impl Responder {
    pub(super) fn new(
        callee: &Arc<Callee>,
        peer: &Arc<Peer>,
        call: u64,
        deadline: Option<Instant>,
        charge: Option<u64>,
        created: Option<Ref>,
    ) -> Self {
        callee.unanswered.fetch_add(1, SeqCst);
        let (agent, callee, peer) = (callee.local.keep_agent(), callee.clone(), peer.clone());
        Self { callee, agent, peer, call, deadline, answered: false, created, charge, lane: None, awaited: None }
    }

    /// The agent that serves the call.
    pub fn agent(&self) -> &Arc<Agent> {
        self.agent.get()
    }

    /// The caller, and its number for the call.
    pub fn origin(&self) -> (WorkerId, u64) {
        (self.peer.id, self.call)
    }

    /// Whether the answer is [`keep`](Self::keep) rather than [`reply`](Self::reply).
    pub fn creates(&self) -> bool {
        self.created.is_some()
    }

    /// Whether the caller has cancelled the call.
    pub fn is_cancelled(&self) -> bool {
        !self.callee.local.is_inherited() && self.peer.outbox.session().is_cancelled(self.call)
    }

    /// Says that the function is about to run, so that the caller's next may start.
    pub fn started(&mut self) {
        if self.callee.local.is_inherited() {
            return;
        }
        self.refund();
        if let Some(subject) = self.awaited.take() {
            subject.note_deferred_start();
        }
        if let Some(lane) = self.lane.take() {
            self.callee.scheduler.open_lane(lane);
        }
    }

    /// Stops counting the request against its caller's credit.
    pub(super) fn refund(&mut self) {
        let Some(size) = self.charge.take() else { return };
        let Callee { local, network, messenger, .. } = &*self.callee;
        if self.peer.id == local.id() {
            messenger.queued_for_self.fetch_sub(size, Relaxed);
            return;
        }
        let grant = self.peer.outbox.session().release_credit(self.call);
        if let Some((window, credit)) = grant {
            network.tell(&self.peer, Control::Grant(window, credit), Urgency::Now);
        }
    }

    /// Sends the result. Waits only while the link takes a large one promptly.
    pub fn reply(mut self, message: Outgoing<'_>) {
        self.answer(None, message);
    }

    /// Fails the call. `detail` may hold the exception.
    pub fn fail(mut self, fault: Fault, detail: Outgoing<'_>) {
        self.answer(Some(fault), detail);
    }

    /// Makes `value` the value of the reference that the call creates.
    pub fn keep(mut self, value: Value) {
        if let Some(reference) = self.created.take() {
            reference.fulfil(Ok(value));
        }
        self.answer(None, Outgoing::default());
    }

    fn answer(&mut self, mut fault: Option<Fault>, mut message: Outgoing<'_>) {
        self.answered = true;
        if self.callee.local.is_inherited() {
            return;
        }
        self.started();
        self.peer.outbox.session().close_call(self.call);
        trace(&self.callee.local, Step::Answer { failed: fault.is_some() }, &self.peer, self.call);
        if let Some(reference) = self.created.take() {
            // Whoever uses the reference is told. The creator learns only that there is an outcome.
            let fault = fault.take().unwrap_or_else(|| Fault::new(FaultKind::Agent, "the call made no value"));
            reference.fulfil(Err(fault));
            message = Outgoing::default();
        }
        let is_wanted = !self.callee.local.is_stopped() && !self.peer.is_gone();
        if is_wanted && let Err(error) = self.send(fault, message) {
            let _nothing_else_can_be_said = self.send(Some(error.into()), Outgoing::default());
        }
        self.callee.unanswered.fetch_sub(1, SeqCst);
    }

    fn send(&self, fault: Option<Fault>, message: Outgoing<'_>) -> Result<(), Error> {
        let (Callee { scheduler, messenger, .. }, peer) = (&*self.callee, &self.peer);
        let urgency = if peer.has_costly_writes() && scheduler.has_next_job() { Urgency::Soon } else { Urgency::Now };
        let packed = messenger.pack(peer, Direction::Reply, message, self.deadline)?;
        let envelope = |contents| Envelope::Reply { call: self.call, fault, contents };
        messenger.capture(messenger.transmit(peer, packed, 0, urgency, envelope)?)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if !self.answered {
            let text = format!("{} dropped the call without an answer", self.callee.local.name());
            self.answer(Some(Fault::new(FaultKind::Agent, text)), Outgoing::default());
        }
    }
}
