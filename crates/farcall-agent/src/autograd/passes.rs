//! The backward passes that this worker leads, or has a share in.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farcall_proto::backward::{Discovery, Edge, Mark, PassId};
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::{WorkerId, decode, encode};
use parking_lot::Mutex;

use super::Gradients;
use crate::call::Caller;
use crate::local::Local;
use crate::message::Messenger;
use crate::net::{Network, Urgency};
use crate::scheduler::Scheduler;
use crate::{Context, Error, Graph, Incoming, Pass};

/// How long a failed pass waits for the other workers to stop, so that the next finds them free.
const WIND_DOWN: Duration = Duration::from_millis(500);

/// The graph refers to its pass, so the two are kept side by side.
#[derive(Clone)]
struct Share {
    pass: Arc<Pass>,
    graph: Option<Arc<dyn Graph>>,
}

pub(crate) struct Passes {
    pub(super) local: Arc<Local>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) network: Arc<Network>,
    pub(super) messenger: Arc<Messenger>,
    pub(super) caller: Arc<Caller>,
    shares: Mutex<BTreeMap<PassId, Share>>,
    serials: AtomicU64,
}

impl Passes {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        messenger: &Arc<Messenger>,
        caller: &Arc<Caller>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            messenger: messenger.clone(),
            caller: caller.clone(),
            shares: Mutex::default(),
            serials: AtomicU64::new(0),
        })
    }

    pub fn count(&self) -> usize {
        self.shares.lock().len()
    }

    /// Leads a pass over the graph that `graph` makes, and waits for every worker's share.
    pub fn lead(
        self: &Arc<Self>,
        context: &Arc<Context>,
        retain_graph: bool,
        graph: impl FnOnce(&Arc<Pass>) -> Result<Arc<dyn Graph>, Fault>,
    ) -> Result<(), Error> {
        let (pass, graph) = self.begin(context, graph)?;
        self.shares.lock().insert(pass.id, Share { pass: pass.clone(), graph: None });
        let (mut discovery, mut calls) = (Discovery::default(), Vec::new());
        let mut run = || {
            pass.discover(&*graph, pass.walk(&*graph, Vec::new())?, &mut discovery)?;
            pass.run_all(&*graph, &discovery, retain_graph, &mut calls)
        };
        if let Err(fault) = run() {
            pass.fail(fault);
        }
        let _share = self.shares.lock().remove(&pass.id);
        let Some(fault) = pass.failure() else { return Ok(()) };
        if !self.local.is_stopped() {
            self.call_off(pass.id, &discovery, &fault.message);
            let end = Instant::now() + WIND_DOWN;
            let _ = calls.iter().try_for_each(|call| self.caller.await_call(call, Some(end)));
        }
        Err(self.network.error_of(fault.clone()))
    }

    /// Leads only the discovery of a pass that starts at the received `edges`. Gives this worker's edges in it.
    pub fn trace(
        self: &Arc<Self>,
        context: &Arc<Context>,
        edges: Vec<Edge>,
        graph: impl FnOnce(&Arc<Pass>) -> Result<Arc<dyn Graph>, Fault>,
    ) -> Result<Vec<Edge>, Error> {
        let (pass, graph) = self.begin(context, graph)?;
        let mut discovery = Discovery::default();
        let outcome = pass.discover(&*graph, edges, &mut discovery);
        self.call_off(pass.id, &discovery, "");
        outcome.map_err(|fault| self.network.error_of(fault))?;
        Ok(discovery.reached().iter().copied().filter(|edge| edge.message.sender == self.local.id()).collect())
    }

    fn begin(
        self: &Arc<Self>,
        context: &Arc<Context>,
        graph: impl FnOnce(&Arc<Pass>) -> Result<Arc<dyn Graph>, Fault>,
    ) -> Result<(Arc<Pass>, Arc<dyn Graph>), Error> {
        self.local.check_running()?;
        let id = PassId { leader: self.local.id(), serial: self.serials.fetch_add(1, Relaxed) };
        let pass = Pass::new(self, id, context);
        let graph = graph(&pass).map_err(Error::Fault)?;
        Ok((pass, graph))
    }

    fn call_off(&self, id: PassId, discovery: &Discovery, reason: &str) {
        for &worker in discovery.shares().keys().filter(|worker| **worker != id.leader) {
            self.network.tell_worker(worker, Control::Abort(id, reason.into()), Urgency::Now);
        }
    }

    /// Makes this worker's share when the leader's first request comes. This happens on arrival, so that an
    /// abort which follows the request finds the share.
    pub fn join(self: &Arc<Self>, id: PassId, message: &Incoming) {
        if let Some((context, _)) = message.context.as_ref().filter(|_| id.leader == message.from) {
            self.shares.lock().entry(id).or_insert_with(|| Share { pass: Pass::new(self, id, context), graph: None });
            self.take_early_gradients(id, context);
        }
    }

    /// Walks on from `marks` for the leader. Gives the body of the reply.
    pub fn discover(&self, id: PassId, marks: Vec<Mark>) -> Result<Vec<u8>, Fault> {
        let (pass, graph) = self.share(id)?;
        Ok(encode(&pass.walk(&*graph, marks)?))
    }

    /// Runs this worker's share, and forgets it. `body` is the request's.
    pub fn run(&self, id: PassId, marks: Vec<Mark>, body: &[u8]) -> Result<(), Fault> {
        let orders = decode(body, "orders").map_err(|violation| Fault::new(FaultKind::Agent, violation));
        let outcome = self.share(id).and_then(|(pass, graph)| pass.run(&*graph, marks, orders?));
        let _share = self.shares.lock().remove(&id);
        outcome
    }

    /// Gives the body of the reply. A share that has just ended has worked for no time.
    pub fn progress(&self, id: PassId) -> Vec<u8> {
        encode(&self.pass(id).map_or(Duration::ZERO, |pass| pass.workload.lock().total()))
    }

    fn pass(&self, id: PassId) -> Option<Arc<Pass>> {
        self.shares.lock().get(&id).map(|share| share.pass.clone())
    }

    fn share(&self, id: PassId) -> Result<(Arc<Pass>, Arc<dyn Graph>), Fault> {
        let name = self.local.name();
        let ended = || Fault::new(FaultKind::Agent, format!("the backward pass or its context has ended on {name}"));
        let Share { pass, graph } = self.shares.lock().get(&id).cloned().ok_or_else(ended)?;
        if pass.context().is_orphan() {
            let creator = self.network.peer(pass.context().id().creator).name();
            let text =
                format!("{name} has lost {creator}, which opened the autograd context, and has dropped its part");
            return Err(Fault::new(FaultKind::Agent, text));
        }
        let graph = graph.map_or_else(|| self.local.runtime.graph(&pass), Ok)?;
        self.shares.lock().get_mut(&id).ok_or_else(ended)?.graph = Some(graph.clone());
        Ok((pass, graph))
    }

    /// Another worker's gradients may overtake the leader's request. They then wait in their `context`.
    pub fn take_gradients(&self, id: PassId, context: Option<Arc<Context>>, gradients: Gradients) {
        if let Some(pass) = self.pass(id) {
            pass.take_gradients(gradients);
        } else if let Some(context) = context.as_ref().filter(|_| id.leader != self.local.id()) {
            context.keep_early(id, gradients);
            // The request may have come meanwhile.
            self.take_early_gradients(id, context);
        }
        // It may have been released meanwhile, and its state must not be dropped on a thread that reads a link.
        if let Some(context) = context.and_then(Arc::into_inner) {
            self.scheduler.discard(Arc::new(context));
        }
    }

    fn take_early_gradients(&self, id: PassId, context: &Context) {
        if let Some(pass) = self.pass(id) {
            for gradients in context.take_early(id) {
                pass.take_gradients(gradients);
            }
        }
    }

    pub fn abort(&self, id: PassId, reason: &str) {
        let share = self.shares.lock().remove(&id);
        if let Some(share) = share {
            share.pass.fail(Fault::new(FaultKind::Agent, reason));
            self.scheduler.discard(Arc::new(share));
        }
    }

    /// Ends the passes whose leader is `lost`, and has the others look at whom they wait for.
    pub fn lose(&self, lost: impl Fn(WorkerId) -> bool) {
        let passes: Vec<Arc<Pass>> = self.shares.lock().values().map(|share| share.pass.clone()).collect();
        for pass in passes {
            if lost(pass.id.leader) {
                self.abort(pass.id, "the worker that began the backward pass is gone");
            }
            pass.changed.notify();
        }
    }
}
