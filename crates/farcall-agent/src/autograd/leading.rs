//! What the leader of a pass does: it finds who takes part, and has each run its share once.

use std::sync::Arc;
use std::time::Duration;

use farcall_proto::backward::{Discovery, Edge};
use farcall_proto::envelope::{Fault, FaultKind, Op};
use farcall_proto::{WorkerId, decode, encode};
use parking_lot::Mutex;

use super::{Graph, Orders, Pass};
use crate::{Call, Error, Incoming, Invocation, Outgoing};

impl Pass {
    pub(super) fn ask(&self, to: WorkerId, op: Op, body: &[u8], timeout: Option<Duration>) -> Result<Arc<Call>, Error> {
        let context = Some((self.context().clone(), true));
        let message = Outgoing { body: body.into(), context, ..Outgoing::default() };
        self.passes.caller.start(Invocation { to, op, function: "backward".into(), message, timeout })
    }

    pub(super) fn answer(&self, call: &Call) -> Result<Incoming, Fault> {
        self.passes.caller.await_call(call, None)?;
        let reply = call.take().expect("each answer is taken once")?;
        reply.fault.map_or(Ok(reply.message), Err)
    }

    /// Finds all that lies behind the received tensors `edges`.
    pub(super) fn discover(&self, graph: &dyn Graph, edges: Vec<Edge>, discovery: &mut Discovery) -> Result<(), Fault> {
        let (me, timeout) = (self.passes.local.id(), self.passes.local.timeout());
        let found = |discovery: &mut Discovery, receiver, edges: Vec<Edge>| {
            discovery.found(receiver, edges, &self.context().lineage.lock());
        };
        found(discovery, me, edges);
        loop {
            let mut round = discovery.round();
            if round.is_empty() {
                return Ok(());
            }
            let own = round.remove(&me);
            let ask = |(worker, marks)| Ok((worker, self.ask(worker, Op::Discover(self.id, marks), &[], timeout)?));
            let calls = round.into_iter().map(ask).collect::<Result<Vec<_>, Error>>()?;
            if let Some(marks) = own {
                found(discovery, me, self.walk(graph, marks)?);
            }
            for (worker, call) in calls {
                let edges = decode::<Vec<Edge>>(&self.answer(&call)?.body, "list of edges");
                found(discovery, worker, edges.map_err(|violation| Fault::new(FaultKind::Agent, violation))?);
            }
        }
    }

    /// Has every worker run its share. `calls` are left for the caller to wind down.
    pub(super) fn run_all(
        self: &Arc<Self>,
        graph: &dyn Graph,
        discovery: &Discovery,
        retain_graph: bool,
        calls: &mut Vec<Arc<Call>>,
    ) -> Result<(), Fault> {
        let orders = Orders { retain_graph, branches: discovery.branches() };
        let mut others = discovery.shares().clone();
        let own = others.remove(&self.passes.local.id()).unwrap_or_default();
        let running = Arc::new(Mutex::new(others.len()));
        for (worker, marks) in others {
            // Its timeout is the supervisor's business.
            let call = self.ask(worker, Op::Backward(self.id, marks), &encode(&orders), None)?;
            calls.push(call.clone());
            self.supervisor.lock().watch(worker, call.clone());
            let (pass, running, ended) = (self.clone(), running.clone(), call.clone());
            call.on_done(move || {
                if let Err(fault) = pass.answer(&ended) {
                    pass.fail(fault);
                }
                *running.lock() -= 1;
                pass.changed.notify();
            });
        }
        self.run(graph, own, orders)?;
        Ok(self.wait(|| (*running.lock() == 0 || self.failure().is_some()).then_some(()))?)
    }
}
