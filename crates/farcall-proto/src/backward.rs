//! What a backward pass learns about the messages that its graph crosses.
//!
//! 1. Each message that carries tensors needing a gradient has a Lamport time, later than that of
//!    every message that its tensors depend on.
//! 2. Discovery finds the edges that the roots reach. Only those carry a gradient.
//! 3. A message's gradients go back together, and its sender waits for them at one gate. Gates open
//!    newest first on every worker, so no two workers wait for each other.

use std::collections::{BTreeMap, BTreeSet};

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

    /// The worker that owes a sent message's gradients.
    pub fn debtor(&self, message: MessageId) -> Option<WorkerId> {
        self.gates.get(&message).copied()
    }

    /// The sent messages whose gradients will come, in the order in which to wait for them.
    pub fn gates(&self) -> Vec<MessageId> {
        self.gates.keys().rev().copied().collect()
    }
}

/// The leader's account of discovery, which goes in rounds so that no worker waits on another.
#[derive(Debug, Default)]
pub struct Discovery {
    unvisited: BTreeMap<WorkerId, Vec<(Edge, WorkerId)>>,
    workers: BTreeSet<WorkerId>,
}

impl Discovery {
    /// Notes the edges that a walk on `receiver` reached for the first time.
    pub fn found(&mut self, receiver: WorkerId, edges: impl IntoIterator<Item = Edge>) {
        for edge in edges {
            self.workers.insert(edge.message.sender);
            self.unvisited.entry(edge.message.sender).or_default().push((edge, receiver));
        }
    }

    /// For each sender, the edges to walk on from and their receivers. Empty once discovery is over.
    pub fn round(&mut self) -> BTreeMap<WorkerId, Vec<(Edge, WorkerId)>> {
        std::mem::take(&mut self.unvisited)
    }

    /// The workers that have been reached.
    pub fn workers(&self) -> &BTreeSet<WorkerId> {
        &self.workers
    }
}
