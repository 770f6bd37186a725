//! One worker's share of a backward pass: the gradients that it waits for, and those that it sends.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use farcall_proto::WorkerId;
use farcall_proto::backward::{Edge, Mark, MessageId, PassId, Routes};
use farcall_proto::envelope::{Envelope, Fault};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Passes;
use super::supervision::{Supervisor, Workload};
use crate::local::{KeptAgent, deadline};
use crate::net::Urgency;
use crate::{Agent, Context, Direction, Error, Incoming, Notify, Outgoing};

/// One worker's autograd graph, as a pass sees it.
pub trait Graph: Send + Sync {
    /// Walks on from tensors that this worker sent, or from the roots if there are no `edges`.
    /// Returns the received tensors that it reaches.
    fn walk(&self, edges: &[Edge]) -> Result<Vec<Edge>, Fault>;

    /// Runs the engine once over all that was walked. It gets each of `gates`, which are newest first, from
    /// [`Pass::receive`], and gives each received message's gradients to [`Pass::send`].
    fn run(&self, gates: &[MessageId], orders: Orders) -> Result<(), Fault>;
}

/// How every worker is to run its share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Orders {
    /// Whether the graph must serve another pass.
    pub retain_graph: bool,
    /// Whether gradients may come in another order than that of the gates.
    pub branches: bool,
}

/// The gradients of one forward message, or why they did not fit.
pub(crate) struct Gradients {
    pub from: WorkerId,
    pub message: MessageId,
    pub contents: Result<Incoming, Error>,
}

/// The routing of one pass on one worker.
pub struct Pass {
    pub(super) passes: Arc<Passes>,
    agent: KeptAgent,
    pub(super) id: PassId,
    context: Arc<Context>,
    routes: Mutex<Routes>,
    inbox: Mutex<BTreeMap<(MessageId, WorkerId), Incoming>>,
    /// The first failure, which is the cause of any others.
    failure: OnceLock<Fault>,
    pub(super) workload: Mutex<Workload>,
    /// Only the leader's has workers to look after.
    pub(super) supervisor: Mutex<Supervisor>,
    pub(super) changed: Notify,
}

impl Pass {
    pub(super) fn new(passes: &Arc<Passes>, id: PassId, context: &Arc<Context>) -> Arc<Self> {
        let (routes, inbox, failure, workload, supervisor, changed) = Default::default();
        let (passes, agent, context) = (passes.clone(), passes.local.keep_agent(), context.clone());
        Arc::new(Self { passes, agent, id, context, routes, inbox, failure, workload, supervisor, changed })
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
    pub fn send(&self, message: MessageId, direction: Direction, mut gradients: Outgoing<'_>) -> Result<(), Error> {
        let Passes { local, network, messenger, .. } = &*self.passes;
        local.check_running()?;
        let peer = network.peer(message.sender);
        peer.check_live()?;
        gradients.context = Some((self.context.clone(), false));
        let packed = messenger.pack(&peer, direction, gradients, deadline(local.timeout()))?;
        let envelope = |contents| Envelope::Gradients(self.id, message, contents);
        let ticket = messenger.transmit(&peer, packed, 0, Urgency::Now, envelope)?;
        messenger.capture(ticket)
    }

    /// Waits for the gradients of any of the `reach` newest gates that are still shut, and opens that gate.
    /// Gives its position among those, and the gradients.
    pub fn receive(&self, reach: usize) -> Result<(usize, Incoming), Error> {
        let network = &self.passes.network;
        let gates: Vec<_> = self.routes.lock().gates().take(reach).collect();
        let arrived = || {
            let mut inbox = self.inbox.lock();
            gates.iter().enumerate().find_map(|(position, gate)| Some((position, inbox.remove(gate)?)))
        };
        let (position, gradients) = self.wait(|| {
            // Looked at first, since a worker's last gradients are delivered before it is gone.
            let lost = gates.iter().find_map(|(_, debtor)| network.peer(*debtor).check_live().err());
            let failure = self.failure.get().map(|fault| Err(network.error_of(fault.clone())));
            failure.or_else(|| arrived().map(Ok)).or(lost.map(Err))
        })??;
        self.routes.lock().open(gates[position].0);
        Ok((position, gradients))
    }

    /// The time does not count as this worker's. The leader spends it on looking after the others, and ends their
    /// waits if the pass has stalled.
    pub(super) fn wait<T>(&self, mut ready: impl FnMut() -> Option<T>) -> Result<T, Error> {
        let Passes { local, scheduler, .. } = &*self.passes;
        let limit = local.timeout().filter(|_| self.id.leader == local.id());
        self.workload.lock().pause();
        self.supervisor.lock().note_progress();
        let outcome = loop {
            let next_look = deadline(limit.map(Supervisor::interval));
            match (scheduler.wait(&self.changed, next_look, "", &mut ready), limit) {
                (Err(Error::Timeout(_)), Some(limit)) => self.look_after_others(limit),
                (outcome, _) => break outcome,
            }
        };
        self.workload.lock().resume();
        outcome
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

    pub(super) fn take_gradients(&self, Gradients { from, message, contents }: Gradients) {
        match contents {
            Ok(gradients) => {
                let _repeated = self.inbox.lock().insert((message, from), gradients);
                self.changed.notify();
            }
            Err(error) => self.fail(error.into()),
        }
    }

    pub(super) fn walk(&self, graph: &dyn Graph, marks: Vec<Mark>) -> Result<Vec<Edge>, Fault> {
        for (edge, receiver) in &marks {
            self.routes.lock().expect(edge.message, *receiver);
        }
        let mut reached = graph.walk(&marks.into_iter().map(|(edge, _)| edge).collect::<Vec<_>>())?;
        self.routes.lock().reach(&mut reached);
        Ok(reached)
    }

    /// `marks` are those of this worker's edges that it has not yet walked on from.
    pub(super) fn run(&self, graph: &dyn Graph, marks: Vec<Mark>, orders: Orders) -> Result<(), Fault> {
        self.workload.lock().resume();
        if !marks.is_empty() {
            self.walk(graph, marks)?;
        }
        let gates: Vec<_> = self.routes.lock().gates().map(|(message, _)| message).collect();
        graph.run(&gates, orders)
    }
}
