//! One backward pass. Its leader finds who takes part, and then each runs its share once.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use farcall_proto::backward::{Discovery, Edge, MessageId, PassId, Routes};
use farcall_proto::envelope::{Control, Fault, FaultKind, Op};
use farcall_proto::{WorkerId, decode, encode};
use parking_lot::Mutex;

use crate::agent::deadline;
use crate::net::Urgency;
use crate::{Agent, Call, Context, Direction, Error, Incoming, Invocation, Notify, Outgoing, Request};

/// How long a failed pass waits for the other workers to stop, so that the next finds them free.
const WIND_DOWN: Duration = Duration::from_millis(500);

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
    agent: Arc<Agent>,
    id: PassId,
    context: Arc<Context>,
    routes: Mutex<Routes>,
    inbox: Mutex<BTreeMap<MessageId, Incoming>>,
    /// The first failure, which is the cause of any others.
    failure: OnceLock<Fault>,
    changed: Notify,
}

/// The graph refers to its pass, so the two are kept side by side.
pub(super) type Share = (Arc<Pass>, Option<Arc<dyn Graph>>);

impl Pass {
    /// The agent that the pass runs on.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.agent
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
        self.agent.send_gradients(self.id, message, direction, gradients)
    }

    /// Waits for the gradients of a message that this worker sent.
    pub fn receive(&self, message: MessageId) -> Result<Incoming, Error> {
        let debtor = self.routes.lock().debtor(message).map(|debtor| self.agent.peer(debtor));
        self.agent.wait(&self.changed, deadline(self.agent.timeout()), "gradients from another worker", || {
            let lost = debtor.as_ref().and_then(|debtor| debtor.check_live().err());
            let failure = self.failure.get().map(|fault| Err(self.agent.error_of(fault.clone())));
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

    fn walk(&self, graph: &dyn Graph, marks: Vec<(Edge, WorkerId)>) -> Result<Vec<Edge>, Fault> {
        marks.iter().for_each(|(edge, receiver)| self.routes.lock().expect(edge.message, *receiver));
        let mut reached = graph.walk(&marks.into_iter().map(|(edge, _)| edge).collect::<Vec<_>>())?;
        self.routes.lock().reach(&mut reached);
        Ok(reached)
    }

    fn run(&self, graph: &dyn Graph, retain_graph: bool) -> Result<(), Fault> {
        let gates = self.routes.lock().gates();
        graph.run(&gates, retain_graph)
    }

    fn ask(&self, to: WorkerId, op: Op, body: &[u8]) -> Result<Arc<Call>, Error> {
        let message =
            Outgoing { body: body.into(), context: Some((self.context.clone(), true)), ..Outgoing::default() };
        self.agent.start(Invocation { to, op, function: "backward".into(), message, timeout: self.agent.timeout() })
    }

    fn answer(&self, call: &Call) -> Result<Incoming, Fault> {
        self.agent.await_call(call, None)?;
        let reply = call.take().expect("each answer is taken once")?;
        reply.fault.map_or(Ok(reply.message), Err)
    }

    fn discover(&self, graph: &dyn Graph, discovery: &mut Discovery) -> Result<(), Fault> {
        let me = self.agent.id();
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
    fn run_all(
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
        Ok(self.agent.wait(&self.changed, None, "the backward pass", over)?)
    }
}

impl Agent {
    /// Leads a backward pass over the graph that `graph` makes, and waits for every worker's share.
    pub fn backward(
        &self,
        context: &Arc<Context>,
        retain_graph: bool,
        graph: impl FnOnce(&Arc<Pass>) -> Result<Arc<dyn Graph>, Fault>,
    ) -> Result<(), Error> {
        self.check_running()?;
        let pass =
            self.new_pass(PassId { leader: self.id(), serial: self.autograd.serials.fetch_add(1, Relaxed) }, context);
        let graph = graph(&pass).map_err(Error::Fault)?;
        self.autograd.passes.lock().insert(pass.id, (pass.clone(), None));
        let (mut discovery, mut calls) = (Discovery::default(), Vec::new());
        let discovered = pass.discover(&*graph, &mut discovery);
        let others: Vec<WorkerId> = discovery.workers().iter().copied().filter(|worker| *worker != self.id()).collect();
        if let Err(fault) = discovered.and_then(|()| pass.run_all(&*graph, &others, retain_graph, &mut calls)) {
            pass.fail(fault);
        }
        let _share = self.autograd.passes.lock().remove(&pass.id);
        let Some(fault) = pass.failure.get() else { return Ok(()) };
        if !self.is_stopped() {
            others.iter().for_each(|&worker| {
                self.tell_worker(worker, Control::Abort(pass.id, fault.message.clone()), Urgency::Now)
            });
            let end = Instant::now() + WIND_DOWN;
            let _ = calls.iter().try_for_each(|call| self.await_call(call, Some(end)));
        }
        Err(self.error_of(fault.clone()))
    }

    /// How many passes this worker has a share in.
    pub fn pass_count(&self) -> usize {
        self.autograd.passes.lock().len()
    }

    fn new_pass(&self, id: PassId, context: &Arc<Context>) -> Arc<Pass> {
        let (routes, inbox, failure, changed) = Default::default();
        Arc::new(Pass { agent: self.handle(), id, context: context.clone(), routes, inbox, failure, changed })
    }

    /// Makes this worker's share when discovery first reaches it. This happens on arrival, so that an
    /// abort which follows the request finds the share.
    pub(crate) fn join_pass(&self, id: PassId, message: &Incoming) {
        if let Some((context, _)) = message.context.as_ref().filter(|_| id.leader == message.from) {
            self.autograd.passes.lock().entry(id).or_insert_with(|| (self.new_pass(id, context), None));
        }
    }

    pub(crate) fn serve_pass(&self, request: Request) {
        let (op, _, message, mut responder) = request.open();
        responder.started();
        let outcome = match op {
            Op::Discover(id, marks) => self.share(id).and_then(|(pass, graph)| Ok(encode(&pass.walk(&*graph, marks)?))),
            Op::Backward(id) => {
                let outcome = self.share(id).and_then(|(pass, graph)| pass.run(&*graph, *message.body == [1]));
                let _share = self.autograd.passes.lock().remove(&id);
                outcome.map(|()| Vec::new())
            }
            _ => unreachable!("only the ops of a pass come here"),
        };
        match outcome {
            Ok(body) => responder.reply(Outgoing { body: body.as_slice().into(), ..Outgoing::default() }),
            Err(fault) => responder.fail(fault, Outgoing::default()),
        }
    }

    fn share(&self, id: PassId) -> Result<(Arc<Pass>, Arc<dyn Graph>), Fault> {
        let ended = || {
            Fault::new(FaultKind::Agent, format!("the backward pass or its context has ended on {}", self.card.name))
        };
        let (pass, graph) = self.autograd.passes.lock().get(&id).cloned().ok_or_else(ended)?;
        let graph = graph.map_or_else(|| self.runtime.graph(&pass), Ok)?;
        self.autograd.passes.lock().get_mut(&id).ok_or_else(ended)?.1 = Some(graph.clone());
        Ok((pass, graph))
    }

    pub(crate) fn take_gradients(&self, id: PassId, message: MessageId, gradients: Incoming) {
        let pass = self.autograd.passes.lock().get(&id).map(|share| share.0.clone());
        if let Some(pass) = pass.filter(|pass| pass.routes.lock().debtor(message) == Some(gradients.from)) {
            let _repeated = pass.inbox.lock().insert(message, gradients);
            pass.changed.notify();
        }
    }

    pub(crate) fn abort_pass(&self, id: PassId, fault: Fault) {
        let share = self.autograd.passes.lock().remove(&id);
        if let Some(share) = share {
            share.0.fail(fault);
            self.discard(Arc::new(share));
        }
    }

    /// Ends the passes whose leader is `lost`, and has the others look at whom they wait for.
    pub(super) fn review_passes(&self, lost: impl Fn(WorkerId) -> bool) {
        let passes: Vec<Arc<Pass>> = self.autograd.passes.lock().values().map(|share| share.0.clone()).collect();
        for pass in passes {
            if lost(pass.id.leader) {
                self.abort_pass(
                    pass.id,
                    Fault::new(FaultKind::Agent, "the worker that began the backward pass is gone"),
                );
            }
            pass.changed.notify();
        }
    }
}
