//! What a backward pass learns about the messages that its graph crosses.
//!
//! 1. Each message that carries tensors needing a gradient has a Lamport time, later than that of
//!    every message that its tensors depend on.
//! 2. Discovery finds the edges that the roots reach. Only those carry a gradient. Replies have told their
//!    receivers what their tensors were made from, so the leader asks only about the edges that it has not heard of.
//! 3. A message's gradients go back together, and its sender waits for them at one gate. A worker that waits may
//!    open any gate whose gradients have come, and always waits for its newest. So no two wait for each other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::WorkerId;

/// Names a message of the forward pass. Ids order by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId {
    /// Its Lamport time.
    pub time: u64,
    /// Its sender.
    pub sender: WorkerId,
}

/// One tensor of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edge {
    /// The message.
    pub message: MessageId,
    /// The tensor's index among those of the message that need a gradient.
    pub slot: u32,
}

/// Names a backward pass across the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PassId {
    /// The worker that has the roots.
    pub leader: WorkerId,
    /// Unique among that worker's passes.
    pub serial: u64,
}

/// One worker's edges in one pass.
#[derive(Debug, Default)]
pub struct Routes {
    owed: BTreeMap<MessageId, BTreeSet<u32>>,
    gates: BTreeMap<MessageId, WorkerId>,
}

impl Routes {
    /// Notes received tensors that a walk reached, and keeps in `edges` those that are new.
    pub fn reach(&mut self, edges: &mut Vec<Edge>) {
        edges.retain(|edge| self.owed.entry(edge.message).or_default().insert(edge.slot));
    }

    /// The slots of a received message whose gradients its sender waits for.
    pub fn owed(&self, message: MessageId) -> Vec<u32> {
        self.owed.get(&message).into_iter().flatten().copied().collect()
    }

    /// Notes that `receiver` will send gradients for a message that this worker sent.
    pub fn expect(&mut self, message: MessageId, receiver: WorkerId) {
        self.gates.insert(message, receiver);
    }

    /// The sent messages whose gradients are still to be taken, newest first, and the worker that owes each.
    pub fn gates(&self) -> impl Iterator<Item = (MessageId, WorkerId)> {
        self.gates.iter().rev().map(|(message, debtor)| (*message, *debtor))
    }

    /// Notes that a sent message's gradients have been taken.
    pub fn open(&mut self, message: MessageId) {
        self.gates.remove(&message);
    }
}

/// A sent tensor, and the tensors that its sender had received and made it from.
pub type Descent = (Edge, Vec<Edge>);

/// What one worker has heard of how the tensors of one context were made. An entry is exact, or absent.
#[derive(Debug, Default)]
pub struct Lineage(BTreeMap<Edge, Vec<Edge>>);

impl Lineage {
    /// The most edges that one reply tells of.
    pub const MOST_TOLD: usize = 1024;

    /// Takes in what a reply tells.
    pub fn learn(&mut self, told: impl IntoIterator<Item = Descent>) {
        self.0.extend(told);
    }

    /// What `edge` was made from, if that is known.
    pub fn sources(&self, edge: Edge) -> Option<&[Edge]> {
        self.0.get(&edge).map(Vec::as_slice)
    }

    /// What a reply tells `receiver`: the descent of its `edges`, as far as `sources` knows it, and back to the
    /// tensors that `receiver` itself sent.
    pub fn tell<E>(
        edges: impl IntoIterator<Item = Edge>,
        receiver: WorkerId,
        mut sources: impl FnMut(Edge) -> Result<Option<Vec<Edge>>, E>,
    ) -> Result<Vec<Descent>, E> {
        let (mut waiting, mut seen) = (VecDeque::from_iter(edges), BTreeSet::new());
        let (mut told, mut size) = (Vec::new(), 0);
        while let Some(edge) = waiting.pop_front() {
            if edge.message.sender == receiver || !seen.insert(edge) {
                continue;
            }
            let Some(sources) = sources(edge)? else { continue };
            size += 1 + sources.len();
            if size > Self::MOST_TOLD {
                break;
            }
            waiting.extend(&sources);
            told.push((edge, sources));
        }
        Ok(told)
    }

    /// The tensors that `me` sent and from which others made `edge`, or `None` unless all of the way is known.
    pub fn sent_by(&self, me: WorkerId, edge: Edge) -> Option<Vec<Edge>> {
        let (mut waiting, mut seen) = (vec![edge], BTreeSet::new());
        while let Some(edge) = waiting.pop() {
            if seen.insert(edge) && edge.message.sender != me {
                waiting.extend(self.sources(edge)?);
            }
        }
        Some(seen.into_iter().filter(|edge| edge.message.sender == me).collect())
    }
}

/// A sent tensor that a pass reaches, and the worker that will send its gradient.
pub type Mark = (Edge, WorkerId);

/// The leader's account of discovery, which goes in rounds so that no worker waits on another.
#[derive(Debug, Default)]
pub struct Discovery {
    reached: BTreeSet<Edge>,
    /// By sender, the edges that it must be asked about.
    unvisited: BTreeMap<WorkerId, Vec<Mark>>,
    /// For each worker that takes part, its edges that needed no asking.
    untold: BTreeMap<WorkerId, Vec<Mark>>,
    branches: bool,
}

impl Discovery {
    /// Notes the edges that a walk on `receiver` reached, and all that `lineage` knows to lie behind them.
    pub fn found(&mut self, receiver: WorkerId, edges: impl IntoIterator<Item = Edge>, lineage: &Lineage) {
        let mut level: Vec<Mark> = edges.into_iter().map(|edge| (edge, receiver)).collect();
        while let Some((first, _)) = level.first() {
            self.branches |= level.iter().any(|(edge, _)| edge.message != first.message);
            for (edge, receiver) in std::mem::take(&mut level) {
                if !self.reached.insert(edge) {
                    continue;
                }
                let sender = edge.message.sender;
                let untold = self.untold.entry(sender).or_default();
                match lineage.sources(edge) {
                    Some(sources) => {
                        untold.push((edge, receiver));
                        level.extend(sources.iter().map(|source| (*source, sender)));
                    }
                    None => self.unvisited.entry(sender).or_default().push((edge, receiver)),
                }
            }
        }
    }

    /// For each sender, the edges to walk on from. Empty once discovery is over.
    pub fn round(&mut self) -> BTreeMap<WorkerId, Vec<Mark>> {
        std::mem::take(&mut self.unvisited)
    }

    /// Each worker that has been reached, and those of its edges that no round has given it.
    pub fn shares(&self) -> &BTreeMap<WorkerId, Vec<Mark>> {
        &self.untold
    }

    /// The edges that have been reached.
    pub fn reached(&self) -> &BTreeSet<Edge> {
        &self.reached
    }

    /// False if the messages seem to form one chain, whose gradients can come in only one order.
    pub fn branches(&self) -> bool {
        self.branches
    }
}
