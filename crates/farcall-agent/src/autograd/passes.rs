//! The backward passes that this worker leads, or has a share in.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farcall_proto::backward::{Discovery, Edge, MessageId, PassId};
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::{WorkerId, encode};
use parking_lot::Mutex;

use crate::call::Caller;
use crate::local::Local;
use crate::message::Messenger;
use crate::net::{Network, Urgency};
use crate::scheduler::Scheduler;
use crate::{Call, Context, Error, Graph, Incoming, Pass};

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
        self.local.check_running()?;
        let me = self.local.id();
        let pass = Pass::new(self, PassId { leader: me, serial: self.serials.fetch_add(1, Relaxed) }, context);
        let graph = graph(&pass).map_err(Error::Fault)?;
        self.shares.lock().insert(pass.id, Share { pass: pass.clone(), graph: None });
        let (mut discovery, mut calls) = (Discovery::default(), Vec::new());
        let discovered = pass.discover(&*graph, &mut discovery);
        let others: Vec<WorkerId> = discovery.workers().iter().copied().filter(|worker| *worker != me).collect();
        if let Err(fault) = discovered.and_then(|()| pass.run_all(&*graph, &others, retain_graph, &mut calls)) {
            pass.fail(fault);
        }
        let _share = self.shares.lock().remove(&pass.id);
        let Some(fault) = pass.failure() else { return Ok(()) };
        if !self.local.is_stopped() {
            self.wind_down(pass.id, fault, &others, &calls);
        }
        Err(self.network.error_of(fault.clone()))
    }

    fn wind_down(&self, id: PassId, fault: &Fault, others: &[WorkerId], calls: &[Arc<Call>]) {
        for &worker in others {
            self.network.tell_worker(worker, Control::Abort(id, fault.message.clone()), Urgency::Now);
        }
        let end = Instant::now() + WIND_DOWN;
        let _ = calls.iter().try_for_each(|call| self.caller.await_call(call, Some(end)));
    }

    /// Makes this worker's share when discovery first reaches it. This happens on arrival, so that an
    /// abort which follows the request finds the share.
    pub fn join(self: &Arc<Self>, id: PassId, message: &Incoming) {
        if let Some((context, _)) = message.context.as_ref().filter(|_| id.leader == message.from) {
            self.shares.lock().entry(id).or_insert_with(|| Share { pass: Pass::new(self, id, context), graph: None });
        }
    }

    /// Walks on from `marks` for the leader. Gives the body of the reply.
    pub fn discover(&self, id: PassId, marks: Vec<(Edge, WorkerId)>) -> Result<Vec<u8>, Fault> {
        let (pass, graph) = self.share(id)?;
        Ok(encode(&pass.walk(&*graph, marks)?))
    }

    /// Runs this worker's share, and forgets it. `body` is the request's.
    pub fn run(&self, id: PassId, body: &[u8]) -> Result<(), Fault> {
        let outcome = self.share(id).and_then(|(pass, graph)| pass.run(&*graph, body == [1]));
        let _share = self.shares.lock().remove(&id);
        outcome
    }

    fn share(&self, id: PassId) -> Result<(Arc<Pass>, Arc<dyn Graph>), Fault> {
        let name = self.local.name();
        let ended = || Fault::new(FaultKind::Agent, format!("the backward pass or its context has ended on {name}"));
        let Share { pass, graph } = self.shares.lock().get(&id).cloned().ok_or_else(ended)?;
        let graph = graph.map_or_else(|| self.local.runtime.graph(&pass), Ok)?;
        self.shares.lock().get_mut(&id).ok_or_else(ended)?.graph = Some(graph.clone());
        Ok((pass, graph))
    }

    pub fn take_gradients(&self, from: WorkerId, id: PassId, message: MessageId, gradients: Result<Incoming, Error>) {
        let pass = self.shares.lock().get(&id).map(|share| share.pass.clone());
        if let Some(pass) = pass {
            pass.take_gradients(from, message, gradients);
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
