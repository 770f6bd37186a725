//! One backward pass. Its leader finds who takes part, and then each runs its share once.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use farcall_proto::backward::{Discovery, Edge, MessageId, PassId, Routes};
use farcall_proto::envelope::{Envelope, Fault, FaultKind, Op};
use farcall_proto::{WorkerId, decode};
use parking_lot::Mutex;

use super::Passes;
use crate::local::{KeptAgent, deadline};
use crate::net::Urgency;
use crate::{Agent, Call, Context, Direction, Error, Incoming, Invocation, Notify, Outgoing};

/// One worker's autograd graph, as a pass sees it.
pub trait Graph: Send + Sync {
    /// Walks on from tensors that this worker sent, or from the roots if there are no `edges`.
    /// Returns the received tensors that it reaches.
    fn walk(&self, edges: &[Edge]) -> Result<Vec<Edge>, Fault>;

    /// Runs the engine once over all that was walked. It gets each of `gates`, in that order, from
    /// [`Pass::receive`], and gives each received message's gradients to [`Pass::send`].
    fn run(&self, gates: &[MessageId], retain_graph: bool) -> Result<(), Fault>;
}

/// The routing of one pass on one worker.
pub struct Pass {
    passes: Arc<Passes>,
    agent: KeptAgent,
    pub(super) id: PassId,
    context: Arc<Context>,
    routes: Mutex<Routes>,
    inbox: Mutex<BTreeMap<MessageId, Incoming>>,
    /// The first failure, which is the cause of any others.
    failure: OnceLock<Fault>,
    pub(super) changed: Notify,
}

impl Pass {
    pub(super) fn new(passes: &Arc<Passes>, id: PassId, context: &Arc<Context>) -> Arc<Self> {
        let (routes, inbox, failure, changed) = Default::default();
        let (agent, context) = (passes.local.keep_agent(), context.clone());
        Arc::new(Self { passes: passes.clone(), agent, id, context, routes, inbox, failure, changed })
    }

    /// The agent that the pass runs on.
    pub fn agent(&self) -> &Arc<Agent> {
        self.agent.get()
    }

    /// The context that it runs in.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The slots of a received message whose gradients its sender waits for.
    pub fn owed(&self, message: MessageId) -> Vec<u32> {
        self.routes.lock().owed(message)
    }

    /// Sends a received message's gradients to its sender. `direction` is the opposite of that message's.
    pub fn send(&self, message: MessageId, direction: Direction, gradients: Outgoing<'_>) -> Result<(), Error> {
        let Passes { local, network, messenger, .. } = &*self.passes;
        local.check_running()?;
        let peer = network.peer(message.sender);
        peer.check_live()?;
        let packed = messenger.pack(&peer, direction, gradients, deadline(local.timeout()))?;
        let envelope = |contents| Envelope::Gradients(self.id, message, contents);
        let ticket = messenger.transmit(&peer, packed, 0, Urgency::Now, envelope)?;
        messenger.capture(ticket)
    }

    /// Waits for the gradients of a message that this worker sent.
    pub fn receive(&self, message: MessageId) -> Result<Incoming, Error> {
        let Passes { local, scheduler, network, .. } = &*self.passes;
        let debtor = self.routes.lock().debtor(message);
        let debtor = debtor.map(|debtor| network.peer(debtor));
        scheduler.wait(&self.changed, deadline(local.timeout()), "gradients from another worker", || {
            let lost = debtor.as_ref().and_then(|debtor| debtor.check_live().err());
            let failure = self.failure.get().map(|fault| Err(network.error_of(fault.clone())));
            failure.or_else(|| self.inbox.lock().remove(&message).map(Ok)).or(lost.map(Err))
        })?
    }

    /// Why the pass has failed here, if it has.
    pub fn failure(&self) -> Option<&Fault> {
        self.failure.get()
    }

    /// Fails the pass here, unless it has failed already.
    pub fn fail(&self, fault: Fault) {
        let _ = self.failure.set(fault);
        self.changed.notify();
    }

    /// Takes in the gradients of `message`, or why they did not fit, if `from` owes them.
    pub(super) fn take_gradients(&self, from: WorkerId, message: MessageId, gradients: Result<Incoming, Error>) {
        if self.routes.lock().debtor(message) != Some(from) {
            return;
        }
        match gradients {
            Ok(gradients) => {
                let _repeated = self.inbox.lock().insert(message, gradients);
                self.changed.notify();
            }
            Err(error) => self.fail(error.into()),
        }
    }

    pub(super) fn walk(&self, graph: &dyn Graph, marks: Vec<(Edge, WorkerId)>) -> Result<Vec<Edge>, Fault> {
        for (edge, receiver) in &marks {
            self.routes.lock().expect(edge.message, *receiver);
        }
        let mut reached = graph.walk(&marks.into_iter().map(|(edge, _)| edge).collect::<Vec<_>>())?;
        self.routes.lock().reach(&mut reached);
        Ok(reached)
    }

    pub(super) fn run(&self, graph: &dyn Graph, retain_graph: bool) -> Result<(), Fault> {
        let gates = self.routes.lock().gates();
        graph.run(&gates, retain_graph)
    }

    fn ask(&self, to: WorkerId, op: Op, body: &[u8]) -> Result<Arc<Call>, Error> {
        let message =
            Outgoing { body: body.into(), context: Some((self.context.clone(), true)), ..Outgoing::default() };
        let timeout = self.passes.local.timeout();
        self.passes.caller.start(Invocation { to, op, function: "backward".into(), message, timeout })
    }

    fn answer(&self, call: &Call) -> Result<Incoming, Fault> {
        self.passes.caller.await_call(call, None)?;
        let reply = call.take().expect("each answer is taken once")?;
        reply.fault.map_or(Ok(reply.message), Err)
    }

    pub(super) fn discover(&self, graph: &dyn Graph, discovery: &mut Discovery) -> Result<(), Fault> {
        let me = self.passes.local.id();
        discovery.found(me, self.walk(graph, Vec::new())?);
        loop {
            let mut round = discovery.round();
            if round.is_empty() {
                return Ok(());
            }
            let own = round.remove(&me);
            let ask = |(worker, marks)| Ok((worker, self.ask(worker, Op::Discover(self.id, marks), &[])?));
            let calls = round.into_iter().map(ask).collect::<Result<Vec<_>, Error>>()?;
            if let Some(marks) = own {
                discovery.found(me, self.walk(graph, marks)?);
            }
            for (worker, call) in calls {
                let edges = decode::<Vec<Edge>>(&self.answer(&call)?.body, "list of edges");
                discovery.found(worker, edges.map_err(|violation| Fault::new(FaultKind::Agent, violation))?);
            }
        }
    }

    /// Has every worker run its share. `calls` are left for the caller to wind down.
    pub(super) fn run_all(
        self: &Arc<Self>,
        graph: &dyn Graph,
        others: &[WorkerId],
        retain_graph: bool,
        calls: &mut Vec<Arc<Call>>,
    ) -> Result<(), Fault> {
        let running = Arc::new(Mutex::new(others.len()));
        for &worker in others {
            let call = self.ask(worker, Op::Backward(self.id), &[retain_graph.into()])?;
            calls.push(call.clone());
            let (pass, running, ended) = (self.clone(), running.clone(), call.clone());
            call.on_done(move || {
                if let Err(fault) = pass.answer(&ended) {
                    let _ = pass.failure.set(fault);
                }
                *running.lock() -= 1;
                pass.changed.notify();
            });
        }
        self.run(graph, retain_graph)?;
        let over = || (*running.lock() == 0 || self.failure.get().is_some()).then_some(());
        Ok(self.passes.scheduler.wait(&self.changed, None, "the backward pass", over)?)
    }
}
