use std::collections::{BTreeMap, BTreeSet};

use farcall_proto::WorkerId;
use farcall_proto::backward::{Discovery, Edge, Lineage, Mark, MessageId, Routes};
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

/// What worker 0 has heard: the descent of each edge with a chance of `known` in 4.
fn heard(graph: &Graph, seed: u64, known: u8) -> Lineage {
    let (mut rng, mut lineage) = (fastrand::Rng::with_seed(seed), Lineage::default());
    let is_heard = |edge: &Edge, rng: &mut fastrand::Rng| edge.message.sender != worker(0) && rng.u8(..4) < known;
    lineage
        .learn(graph.iter().filter(|(edge, _)| is_heard(edge, &mut rng)).map(|(edge, made)| (*edge, made.1.clone())));
    lineage
}

/// Also gives the number of edges that other workers were asked about.
fn discover(graph: &Graph, mut roots: Vec<Edge>, lineage: &Lineage) -> (Discovery, [Routes; 4], usize) {
    let (mut discovery, mut routes): (Discovery, [Routes; 4]) = Default::default();
    let (mut walked, mut asked) = (BTreeSet::new(), 0);
    routes[0].reach(&mut roots);
    discovery.found(worker(0), roots, lineage);
    let mut walk = |sender: WorkerId, marks: &[Mark]| {
        let (routes, mut reached) = (&mut routes[sender.rank as usize], Vec::new());
        for (edge, receiver) in marks {
            assert!(walked.insert(*edge), "{edge:?} is walked twice");
            routes.expect(edge.message, *receiver);
            reached.extend(&graph[edge].1);
        }
        routes.reach(&mut reached);
        reached
    };
    while let Some(round) = Some(discovery.round()).filter(|round| !round.is_empty()) {
        for (sender, marks) in round {
            asked += if sender == worker(0) { 0 } else { marks.len() };
            discovery.found(sender, walk(sender, &marks), lineage);
        }
    }
    for (sender, marks) in discovery.shares() {
        walk(*sender, marks);
    }
    (discovery, routes, asked)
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
    fn discovery_finds_exactly_the_edges_that_the_roots_reach(seed: u64, messages in 0..30u64, known in 0..=4u8) {
        let (graph, roots) = forward(seed, messages);
        let expected = reachable(&graph, &roots);
        let (discovery, routes, asked) = discover(&graph, roots, &heard(&graph, seed, known));
        prop_assert!(known < 4 || asked == 0);
        prop_assert_eq!(discovery.reached(), &expected);
        let senders: BTreeSet<_> = expected.iter().map(|edge| edge.message.sender).collect();
        prop_assert!(discovery.shares().keys().eq(&senders));
        for (edge @ Edge { message, slot }, (receiver, _)) in &graph {
            prop_assert_eq!(routes[receiver.rank as usize].owed(*message).contains(slot), expected.contains(edge));
            let used = expected.iter().any(|edge| edge.message == *message);
            let gate = routes[message.sender.rank as usize].gates().find(|(gate, _)| gate == message);
            prop_assert_eq!(gate, used.then_some((*message, *receiver)));
        }
    }

    #[test]
    fn a_reply_tells_all_the_way_back_to_what_its_receiver_sent(seed: u64, messages in 1..30u64) {
        let (graph, _) = forward(seed, messages);
        let (&last, (receiver, _)) = graph.last_key_value().unwrap();
        let mut lineage = Lineage::default();
        let sources = |edge| Ok::<_, ()>(Some(graph[&edge].1.clone()));
        lineage.learn(Lineage::tell([last], *receiver, sources).unwrap());
        let mut cut = graph.clone();
        for (_, (_, inputs)) in cut.iter_mut().filter(|(edge, _)| edge.message.sender == *receiver) {
            inputs.clear();
        }
        let expected = reachable(&cut, &[last]).into_iter().filter(|edge| edge.message.sender == *receiver).collect();
        prop_assert_eq!(lineage.sent_by(*receiver, last), Some(expected));
    }

    #[test]
    fn opening_any_gate_that_is_ready_never_deadlocks(seed: u64, messages in 0..30u64, reach in 1..6usize) {
        let (graph, roots) = forward(seed, messages);
        let (used, mut rng) = (reachable(&graph, &roots), fastrand::Rng::with_seed(seed));
        let mut routes = discover(&graph, roots, &heard(&graph, seed, 2)).1;
        // A message's gradients go back once its receiver has passed the gate of all that it made from them.
        let is_ready = |routes: &[Routes], message: MessageId| {
            let is_shut = |edge: &Edge| routes[edge.message.sender.rank as usize].gates().any(|gate| gate.0 == edge.message);
            !used.iter().any(|edge| graph[edge].1.iter().any(|input| input.message == message) && is_shut(edge))
        };
        loop {
            let within_reach = routes.iter().flat_map(|routes| routes.gates().take(reach));
            let ready: Vec<_> = within_reach.filter(|(gate, _)| is_ready(&routes, *gate)).collect();
            let Some((gate, _)) = rng.choice(ready) else { break };
            routes[gate.sender.rank as usize].open(gate);
        }
        prop_assert_eq!(routes.iter().flat_map(Routes::gates).count(), 0);
    }
}
