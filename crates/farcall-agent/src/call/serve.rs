//! The callee's side: a request from its arrival to its reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use compact_str::CompactString;
use farcall_proto::backward::{MessageId, PassId};
use farcall_proto::credit::Credit;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind, Op};
use farcall_proto::{Violation, WorkerId};

use super::message::{Direction, Incoming, Outgoing};
use crate::net::{Peer, Urgency};
use crate::scheduler::{Job, Lane};
use crate::status::Activity;
use crate::trace::Step;
use crate::{Agent, Error, Ref, Value};

/// Cancellations remembered for each peer. Each is looked for when its request would start, since it
/// can overtake the request.
const REMEMBERED_CANCELLATIONS: usize = 1 << 16;

/// A call to run.
pub struct Request(Box<(Op, CompactString, Incoming, Responder)>);

impl Request {
    /// What is asked.
    pub fn op(&self) -> &Op {
        &self.0.0
    }

    /// The request's parts: what is asked, the function's name, the arguments, and the way to answer.
    /// The reference that a request creates is not among the arguments' own, and its subject is the first.
    pub fn open(self) -> (Op, CompactString, Incoming, Responder) {
        *self.0
    }

    /// Fails the call without running it.
    pub fn refuse(self, fault: Fault) {
        self.0.3.fail(fault, Outgoing::default());
    }

    pub(crate) fn responder(&mut self) -> &mut Responder {
        &mut self.0.3
    }

    pub(crate) fn activity(&self) -> Activity<Instant> {
        Activity { function: self.0.1.clone(), peer: self.0.3.peer.id, age: self.0.3.arrived }
    }
}

/// The duty to answer one call. It may outlive the job, and be used on any thread. Dropping it fails the call.
pub struct Responder {
    agent: Arc<Agent>,
    peer: Arc<Peer>,
    /// `None` once answered.
    call: Option<u64>,
    arrived: Instant,
    created: Option<Ref>,
    /// These are held until the function starts: the request's size, its lane, and the value that it had to wait for.
    charge: Option<u64>,
    gate: Option<Lane>,
    pub(crate) awaited: Option<Ref>,
}

impl Responder {
    /// The agent that serves the call.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.agent
    }

    /// The caller, and its number for the call.
    pub fn origin(&self) -> (WorkerId, u64) {
        (self.peer.id, self.call.unwrap_or_default())
    }

    /// Whether the answer is [`keep`](Self::keep) rather than [`reply`](Self::reply).
    pub fn creates(&self) -> bool {
        self.created.is_some()
    }

    /// Whether the caller has cancelled the call.
    pub fn is_cancelled(&self) -> bool {
        self.call.is_some_and(|call| self.peer.cancelled.lock().contains(&call))
    }

    /// Says that the function is about to run, so that the caller's next may start.
    pub fn started(&mut self) {
        if !self.agent.is_inherited() {
            self.refund();
            self.awaited.take().iter().for_each(Ref::waiter_started);
            self.gate.take().into_iter().for_each(|lane| self.agent.open_lane(lane));
        }
    }

    /// Stops counting the request against its caller's credit.
    pub(crate) fn refund(&mut self) {
        let (agent, peer) = (&self.agent, &self.peer);
        match self.charge.take() {
            Some(size) if peer.id == agent.id() => drop(agent.calls.queued_for_self.fetch_sub(size, Relaxed)),
            Some(size) => {
                let grant = peer.ledger.lock().start(Credit::cost(size));
                grant.into_iter().for_each(|grant| agent.tell(peer, Control::Grant(grant), Urgency::Now));
            }
            None => {}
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
        self.created.take().iter().for_each(|reference| reference.fulfil(Ok(value.clone())));
        self.answer(None, Outgoing::default());
    }

    fn answer(&mut self, mut fault: Option<Fault>, mut message: Outgoing<'_>) {
        let Some(call) = self.call.take().filter(|_| !self.agent.is_inherited()) else { return };
        self.started();
        self.agent.trace(Step::Answer { failed: fault.is_some() }, &self.peer, call);
        if let Some(reference) = self.created.take() {
            // Whoever uses the reference is told. The creator learns only that there is an outcome.
            reference
                .fulfil(Err(fault.take().unwrap_or_else(|| Fault::new(FaultKind::Agent, "the call made no value"))));
            message = Outgoing::default();
        }
        let (agent, peer) = (&*self.agent, &self.peer);
        if !agent.is_stopped() && !peer.is_gone() {
            let urgency =
                if peer.costly_writes.load(Relaxed) && agent.has_next_job() { Urgency::Soon } else { Urgency::Now };
            let send = |fault, message| {
                let packed = agent.pack(peer, Direction::Reply, message)?;
                let ticket =
                    agent.transmit(peer, packed, 0, urgency, |contents| Envelope::Reply { call, fault, contents })?;
                agent.capture(ticket);
                Ok(())
            };
            let _ = send(fault, message).or_else(|error: Error| send(Some(error.into()), Outgoing::default()));
        }
        agent.calls.unanswered.fetch_sub(1, SeqCst);
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.call.is_some() {
            let fault =
                Fault::new(FaultKind::Agent, format!("{} dropped the call without an answer", self.agent.card.name));
            self.answer(Some(fault), Outgoing::default());
        }
    }
}

impl Agent {
    pub(super) fn take_request(
        &self,
        peer: &Arc<Peer>,
        (call, lane): (u64, u32),
        op: Op,
        function: CompactString,
        mut message: Incoming,
        size: u64,
    ) -> Result<(), Violation> {
        let needed = op.subject().map_or(usize::from(op.creates()), |subject| subject + 1);
        let own = message
            .refs
            .get(..needed)
            .is_some_and(|refs| refs.iter().all(|reference| reference.key().owner == self.id()));
        if !own || (op.creates() && message.refs[0].key().id.creator != peer.id) {
            return Err(Violation::Malformed("request: it lacks its references"));
        }
        let charge = op.is_user().then_some(size);
        match charge {
            Some(size) if peer.id == self.id() => drop(self.calls.queued_for_self.fetch_add(size, Relaxed)),
            Some(size) => peer.ledger.lock().arrive(Credit::cost(size))?,
            None => {}
        }
        if let Op::Discover(pass, _) = &op {
            self.join_pass(*pass, &message);
        }
        let created = op.creates().then(|| message.refs.remove(0));
        created.iter().for_each(Ref::note_request);
        self.calls.unanswered.fetch_add(1, SeqCst);
        let (agent, arrived) = (self.handle(), Instant::now());
        let responder = Responder {
            agent,
            peer: peer.clone(),
            call: Some(call),
            arrived,
            created,
            charge,
            gate: None,
            awaited: None,
        };
        let request = Request(Box::new((op, function, message, responder)));
        if request.op().is_user() && self.turns_calls_away() {
            request.refuse(Fault::new(FaultKind::Lost(self.id()), "it is shutting down"));
        } else {
            self.submit((lane != 0).then_some(Lane::Caller(peer.id, lane)), Job::Request(request));
        }
        Ok(())
    }

    /// Runs a request that has been given a thread and whose `lane` is shut behind it.
    pub(crate) fn begin(&self, mut request: Request, lane: Option<Lane>) {
        let (op, _, message, responder) = &mut *request.0;
        if responder.is_cancelled() {
            responder.gate = lane;
            return request.refuse(Error::Cancelled.into());
        }
        if op.subject().is_some() && responder.awaited.is_none() {
            let subject = message.refs[0].clone();
            match subject.defer(request) {
                Some(ready) => request = ready,
                None => return lane.into_iter().for_each(|lane| self.open_lane(lane)),
            }
        }
        request.responder().gate = lane;
        let (_, function, _, responder) = &*request.0;
        self.trace(Step::Serve(function), &responder.peer, responder.origin().1);
        match request.op() {
            Op::Discover(..) | Op::Backward(_) => self.serve_pass(request),
            _ => self.runtime.serve(request),
        }
    }

    pub(super) fn take_cancellation(&self, peer: &Peer, call: u64) {
        let mut cancelled = peer.cancelled.lock();
        if cancelled.len() == REMEMBERED_CANCELLATIONS {
            cancelled.pop_first();
        }
        cancelled.insert(call);
        drop(cancelled);
        let (runtime, caller) = (self.runtime.clone(), peer.id);
        self.spawn(move || runtime.cancel(caller, call));
    }

    /// Sends the gradients of a forward message back to its sender.
    pub(crate) fn send_gradients(
        &self,
        pass: PassId,
        message: MessageId,
        direction: Direction,
        gradients: Outgoing<'_>,
    ) -> Result<(), Error> {
        let peer = self.peer(message.sender);
        self.check_running().and_then(|()| peer.check_live())?;
        let packed = self.pack(&peer, direction, gradients)?;
        self.capture(
            self.transmit(&peer, packed, 0, Urgency::Now, |contents| Envelope::Gradients(pass, message, contents))?,
        );
        Ok(())
    }
}
