//! The callee's side of a call that has arrived, until its reply.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::credit::WindowId;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind};

use super::Callee;
use super::writer::Flow;
use crate::actors::Visit;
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
    pub(super) deadline: Option<Instant>,
    answered: bool,
    /// Set with the answer, when the session forgets the call. Work that the function has begun may go on asking.
    pub(super) ended_cancelled: Arc<AtomicBool>,
    created: Option<Ref>,
    /// Whether it counts among the callee's unanswered calls. A stream does not.
    pub(super) is_counted: bool,
    /// Set if the call is late, by the [door](super::door)'s terms.
    pub(super) lateness: Option<u64>,
    /// Set for an actor's constructor and its methods.
    pub(super) visit: Option<Visit>,
    pub(super) constructs: bool,
    /// Set for a stream that has started.
    pub(super) flow: Option<Arc<Flow>>,
    /// These are held until the function starts: the request's size, its lane, and the value that it had to wait for.
    charge: Option<(WindowId, u64)>,
    pub(super) lane: Option<Lane>,
    pub(super) awaited: Option<Ref>,
}

impl Responder {
    pub(super) fn new(
        callee: &Arc<Callee>,
        peer: &Arc<Peer>,
        call: u64,
        deadline: Option<Instant>,
        charge: Option<(WindowId, u64)>,
        created: Option<Ref>,
        streams: bool,
    ) -> Self {
        callee.unanswered.fetch_add(usize::from(!streams), SeqCst);
        Self {
            callee: callee.clone(),
            agent: callee.local.keep_agent(),
            peer: peer.clone(),
            call,
            deadline,
            answered: false,
            ended_cancelled: Arc::default(),
            created,
            is_counted: !streams,
            lateness: None,
            visit: None,
            constructs: false,
            flow: None,
            charge,
            lane: None,
            awaited: None,
        }
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// For a method of an actor, what its constructor gave.
    pub fn actor(&self) -> Option<Result<Value, Error>> {
        self.visit.as_ref().filter(|_| !self.constructs).map(Visit::object)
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
        self.created.is_some() || self.constructs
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
        let Some((window, size)) = self.charge.take() else { return };
        let Callee { local, network, messenger, .. } = &*self.callee;
        if self.peer.id == local.id() {
            messenger.queued_for_self.remove(window, size);
            return;
        }
        let grant = self.peer.outbox.session().release_credit(self.call);
        if let Some((window, credit)) = grant {
            // An actor's window gets a grant whenever it has drained, which can share a write with the reply.
            let urgency = if window == WindowId::PEER { Urgency::Now } else { Urgency::Soon };
            network.tell(&self.peer, Control::Grant(window, credit), urgency);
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
    pub fn keep(self, value: Value) {
        self.keep_actor(value, Vec::new());
    }

    /// The same, with the names of the methods that only start a coroutine if the value is an actor's object.
    pub fn keep_actor(mut self, value: Value, async_methods: Vec<String>) {
        if let Some(reference) = self.created.take() {
            reference.fulfil(Ok(value));
        } else if let Some(visit) = self.visit.as_ref().filter(|_| self.constructs) {
            visit.instance().open(Ok(value), async_methods);
        }
        self.answer(None, Outgoing::default());
    }

    fn answer(&mut self, mut fault: Option<Fault>, mut message: Outgoing<'_>) {
        self.answered = true;
        if self.callee.local.is_inherited() {
            return;
        }
        self.started();
        let mut session = self.peer.outbox.session();
        if session.is_cancelled(self.call) {
            self.ended_cancelled.store(true, SeqCst);
        }
        session.close_call(self.call);
        drop(session);
        // A reader must not take a stream that was cut short for a whole one.
        if let Some(closure) = self.flow.as_ref().and_then(|flow| flow.closure()) {
            (fault, message) = (Some(closure), Outgoing::default());
        }
        trace(&self.callee.local, Step::Answer { failed: fault.is_some() }, &self.peer, self.call);
        if self.creates() {
            // Whoever uses the value is told, unless there is one. The creator learns only that there is an outcome.
            let fault = fault.take().unwrap_or_else(|| Fault::new(FaultKind::Agent, "the call made no value"));
            match (self.created.take(), &self.visit) {
                (Some(reference), _) => reference.fulfil(Err(fault)),
                (None, Some(visit)) => visit.instance().open(Err(fault), Vec::new()),
                (None, None) => {}
            }
            message = Outgoing::default();
        }
        let is_wanted = !self.callee.local.is_stopped() && !self.peer.is_gone();
        if is_wanted && let Err(error) = self.send(fault, message) {
            let _nothing_else_can_be_said = self.send(Some(error.into()), Outgoing::default());
        }
        // Only now may the actor's next method change what the reply was read from.
        self.visit = None;
        if self.flow.take().is_some() {
            self.callee.writers.remove(self.peer.id, self.call);
        }
        if let Some(made) = self.lateness {
            self.callee.door.end_late_call(made, &self.callee.caller);
        }
        self.callee.note_answer(self.origin(), self.is_counted);
    }

    fn send(&self, fault: Option<Fault>, message: Outgoing<'_>) -> Result<(), Error> {
        let (Callee { scheduler, messenger, .. }, peer) = (&*self.callee, &self.peer);
        let urgency = if peer.has_costly_writes() && scheduler.has_next_job() { Urgency::Soon } else { Urgency::Now };
        let packed = messenger.pack(peer, Direction::Reply, message, self.deadline)?;
        let envelope = |contents| Envelope::Reply { call: self.call, fault, contents };
        let lane = self.flow.as_ref().map_or(0, |flow| flow.lane);
        messenger.capture(messenger.transmit(peer, packed, lane, urgency, envelope)?)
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
