use std::collections::{BTreeMap, BTreeSet};

use farcall_proto::WorkerId;
use farcall_proto::backward::{Discovery, Edge, MessageId, Routes};
use proptest::prelude::*;

use crate::worker;

/// For each tensor sent: its receiver, and the tensors received by its sender that it was made from.
type Graph = BTreeMap<Edge, (WorkerId, Vec<Edge>)>;

fn received(graph: &Graph, by: WorkerId, rng: &mut fastrand::Rng) -> Vec<Edge> {
    graph.iter().filter(|(_, (receiver, _))| *receiver == by && rng.u8(..3) == 0).map(|(edge, _)| *edge).collect()
}

/// A forward pass among four workers, and the received tensors that the roots on worker 0 use.
fn forward(seed: u64, messages: u64) -> (Graph, Vec<Edge>) {
    let (mut rng, mut graph, mut clocks) = (fastrand::Rng::with_seed(seed), Graph::new(), [0; 4]);
    for _ in 0..messages {
        let (from, to) = (rng.usize(..4), rng.usize(..4));
        clocks[from] += 1;
        clocks[to] = clocks[to].max(clocks[from]);
        let message = MessageId { time: clocks[from], sender: worker(from as u32) };
        let inputs: Vec<_> = (0..rng.u32(1..4)).map(|_| received(&graph, message.sender, &mut rng)).collect();
        graph.extend((0..).zip(inputs).map(|(slot, inputs)| (Edge { message, slot }, (worker(to as u32), inputs))));
    }
    let roots = received(&graph, worker(0), &mut rng);
    (graph, roots)
}

fn discover(graph: &Graph, mut roots: Vec<Edge>) -> (Discovery, [Routes; 4]) {
    let (mut discovery, mut routes): (Discovery, [Routes; 4]) = Default::default();
    let mut walked = BTreeSet::new();
    routes[0].reach(&mut roots);
    discovery.found(worker(0), roots);
    while let Some(round) = Some(discovery.round()).filter(|round| !round.is_empty()) {
        for (sender, edges) in round {
            let (routes, mut reached) = (&mut routes[sender.rank as usize], Vec::new());
            for (edge, receiver) in edges {
                assert!(walked.insert(edge), "{edge:?} is walked twice");
                routes.expect(edge.message, receiver);
                reached.extend(&graph[&edge].1);
            }
            routes.reach(&mut reached);
            discovery.found(sender, reached);
        }
    }
    (discovery, routes)
}

fn reachable(graph: &Graph, roots: &[Edge]) -> BTreeSet<Edge> {
    let mut reached = BTreeSet::from_iter(roots.iter().copied());
    for (edge, (_, inputs)) in graph.iter().rev() {
        if reached.contains(edge) {
            reached.extend(inputs);
        }
    }
    reached
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn discovery_finds_exactly_the_edges_that_the_roots_reach(seed: u64, messages in 0..30u64) {
        let (graph, roots) = forward(seed, messages);
        let expected = reachable(&graph, &roots);
        let (discovery, routes) = discover(&graph, roots);
        prop_assert_eq!(discovery.workers(), &expected.iter().map(|edge| edge.message.sender).collect());
        for (edge @ Edge { message, slot }, (receiver, _)) in &graph {
            prop_assert_eq!(routes[receiver.rank as usize].owed(*message).contains(slot), expected.contains(edge));
            let used = expected.iter().any(|edge| edge.message == *message);
            prop_assert_eq!(routes[message.sender.rank as usize].debtor(*message), used.then_some(*receiver));
        }
    }

    #[test]
    fn waiting_at_the_gates_in_order_never_deadlocks(seed: u64, messages in 0..30u64) {
        let (graph, roots) = forward(seed, messages);
        let used = reachable(&graph, &roots);
        let mut gates = discover(&graph, roots).1.map(|routes| routes.gates());
        // A message's gradients go back once its receiver has passed the gate of all that it made from them.
        let is_ready = |gates: &[Vec<MessageId>], message: MessageId| {
            let uses = |edge: &&Edge| graph[edge].1.iter().any(|input| input.message == message);
            !used.iter().filter(uses).any(|edge| gates[edge.message.sender.rank as usize].contains(&edge.message))
        };
        while let Some(rank) = (0..4).find(|&rank| gates[rank].first().is_some_and(|&gate| is_ready(&gates, gate))) {
            gates[rank].remove(0);
        }
        prop_assert_eq!(gates.concat(), []);
    }
}
