//! What the peer assembles from an outbox, however the stream cuts it up.

mod rig;

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use farcall_link::{Part, Pumped, Ticket};
use farcall_proto::credit::{Credit, Ledger};
use farcall_proto::limits::{BUDGET, FRAME, OPEN_MESSAGES};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::{pattern, seeded};
use rig::{Rig, Source};

/// The arguments of [`Source::new`].
type Shape = (usize, Vec<(usize, usize)>);

#[derive(Clone, Debug)]
enum Step {
    Push { parts: Vec<(Shape, bool)>, lane: u32, charge: Option<u64> },
    Pump(usize),
    DropTicket(Index),
    Start,
}

fn shape() -> impl Strategy<Value = Shape> {
    prop_oneof![
        4 => (0..100usize, Just(vec![])),
        1 => (16_300..16_400usize, Just(vec![])),
        2 => (0..3 * FRAME, Just(vec![])),
        1 => (prop_oneof![Just(4usize), Just(8), 1..40usize], vec((0..24usize, 0..9usize), 1..4)),
        1 => (200..3000usize, vec((1..300usize, 0..9usize), 1)),
    ]
}

fn amount() -> impl Strategy<Value = usize> {
    prop_oneof![0..20usize, 0..20_000usize, 0..2 * FRAME]
}

fn step() -> impl Strategy<Value = Step> {
    // The outbox takes a cost on trust, so small messages can stand for large requests.
    let charge = prop::option::of(prop_oneof![0..BUDGET / 2, Just(BUDGET / 2), Just(BUDGET)]);
    let push = (vec((shape(), prop::bool::weighted(0.8)), 0..4), 0..4u32, charge);
    prop_oneof![
        4 => push.prop_map(|(parts, lane, charge)| Step::Push { parts, lane, charge }),
        4 => amount().prop_map(Step::Pump),
        2 => any::<Index>().prop_map(Step::DropTicket),
        1 => Just(Step::Start),
    ]
}

/// The receiver's side of credit. Its ledger fails if the outbox overdraws.
#[derive(Default)]
struct Callee {
    ledger: Ledger,
    seen: usize,
    waiting: VecDeque<Credit>,
}

impl Callee {
    fn note(&mut self, rig: &Rig, costs: &[Option<Credit>]) {
        for &id in &rig.arrived()[self.seen..] {
            self.seen += 1;
            self.waiting.extend(costs[id as usize].inspect(|cost| self.ledger.arrive(*cost).unwrap()));
        }
    }

    fn start(&mut self, rig: &Rig) -> bool {
        let Some(cost) = self.waiting.pop_front() else { return false };
        if let Some(grant) = self.ledger.start(cost) {
            rig.refund(grant);
        }
        true
    }
}

fn release((ticket, sources): (Option<Ticket<'_>>, &[Source])) {
    drop(ticket);
    sources.iter().for_each(Source::overwrite);
}

fn play(steps: &[Step]) {
    let (mut sources, mut lanes, mut costs) = (Vec::new(), Vec::new(), Vec::new());
    for (salt, step) in steps.iter().enumerate() {
        if let Step::Push { parts, lane, charge } = step {
            let source = |(((length, dimensions), _), index): (&(Shape, bool), usize)| {
                Source::new(*length, dimensions, 4 * salt + index)
            };
            sources.push(parts.iter().zip(0..).map(source).collect::<Vec<_>>());
            lanes.push(*lane);
            costs.push(charge.map(Credit::cost));
        }
    }
    let (rig, mut callee, mut next) = (Rig::new(), Callee::default(), 0);
    let mut held = Vec::new();
    for step in steps {
        match step {
            Step::Push { parts, lane, .. } => {
                let parts = sources[next].iter().zip(parts).map(|(source, (_, borrowed))| match borrowed {
                    true => source.part(),
                    false => Part::owned(source.expected.clone()),
                });
                match rig.push(next as u32, parts.collect(), *lane, costs[next]) {
                    None => release((None, &sources[next])),
                    ticket => held.push((ticket, sources[next].as_slice())),
                }
                next += 1;
            }
            Step::Pump(amount) => rig.pump(*amount),
            Step::DropTicket(index) if !held.is_empty() => release(held.remove(index.index(held.len()))),
            Step::DropTicket(_) => {}
            Step::Start => drop(callee.start(&rig)),
        }
        callee.note(&rig, &costs);
    }
    loop {
        rig.drain();
        callee.note(&rig, &costs);
        if !callee.start(&rig) {
            break;
        }
    }
    assert!(held.iter().flat_map(|(ticket, _)| ticket).all(|ticket| ticket.left() == 0));
    assert_eq!(rig.outbox.backlog(), 0);
    let mut arrived = rig.arrived();
    for lane in 1..4 {
        assert!(arrived.iter().filter(|id| lanes[**id as usize] == lane).is_sorted(), "lane {lane}: {arrived:?}");
    }
    arrived.sort_unstable();
    assert_eq!(arrived, Vec::from_iter(0..next as u32));
    for message in &rig.stream.0.lock().arrived {
        let id = rig::id(message) as usize;
        let expected = sources[id].iter().map(|source| &source.expected[..]);
        assert!(message.parts.iter().map(|part| &part[..]).eq(expected), "message {id} differs");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn messages_arrive_once_as_pushed_in_lane_order_and_within_credit(steps in vec(step(), 1..50)) {
        play(&steps);
    }

    #[test]
    fn a_ticket_may_be_dropped_at_any_point(shapes in vec(shape(), 1..4), sent in amount(), only: Index) {
        let parts = shapes.into_iter().map(|shape| (shape, true)).collect();
        play(&[Step::Push { parts, lane: 1, charge: None }, Step::Pump(sent), Step::DropTicket(only)]);
    }

    #[test]
    fn a_small_message_waits_for_at_most_two_frames_of_a_large_one(sent in amount(), lane in 0..2u32) {
        let rig = Rig::new();
        rig.push_owned(0, 8 * FRAME, 2, None);
        rig.pump(sent);
        rig.push_owned(1, 10, lane, None);
        rig.push_owned(2, 10, 2, None);
        rig.pump(2 * FRAME);
        prop_assert_eq!(rig.arrived(), [1]);
        prop_assert_eq!(rig.drain(), [1, 0, 2]);
    }

    #[test]
    fn a_part_reads_the_same_from_any_offset((length, dimensions) in shape(), from: Index, wanted in amount()) {
        let source = Source::new(length, &dimensions, 0);
        let (from, mut target) = (from.index(source.expected.len() + 1), vec![0; wanted]);
        let count = source.part().read_at(from as u64, &mut target);
        prop_assert!(target[..count] == source.expected[from..source.expected.len().min(from + wanted)]);
    }
}

#[test]
fn no_more_messages_are_open_than_the_peer_allows_and_small_ones_still_pass() {
    let (rig, count, bytes) = (Rig::new(), 2 * OPEN_MESSAGES as u32, pattern(2 * FRAME, 0));
    let _tickets: Vec<_> = (1..=count).map(|id| rig.push(id, vec![bytes.as_slice().into()], id, None)).collect();
    rig.pump(OPEN_MESSAGES * FRAME);
    rig.push_owned(0, 10, 0, None);
    let arrived = rig.drain();
    assert_eq!((arrived[0], arrived.len() as u32), (0, count + 1));
}

#[test]
fn a_flood_of_small_messages_does_not_starve_a_large_one() {
    let rig = Rig::new();
    (1..100).for_each(|id| rig.push_owned(id, 1000, 1, None));
    rig.push_owned(0, 2 * FRAME, 2, None);
    // Each write is smaller than what has been pushed since the last.
    for id in 100..3000 {
        rig.push_owned(id, 1000, 0, None);
        rig.stream.0.lock().allowance = 1000;
        rig.outbox.pump().unwrap();
    }
    assert!(rig.arrived().contains(&0));
}

#[test]
fn a_request_without_credit_holds_up_only_its_own_lane() {
    let (rig, half, oversized) = (Rig::new(), Credit::cost(BUDGET / 2), Credit::cost(BUDGET));
    let messages = [(1, Some(half)), (1, Some(half)), (1, Some(half)), (1, None), (0, None), (2, Some(oversized))];
    for ((lane, cost), id) in messages.into_iter().chain([(3, Some(oversized))]).zip(0..) {
        rig.push_owned(id, 10, lane, cost);
    }
    assert_eq!(rig.drain(), [0, 1, 4, 5]);
    assert!(rig.outbox.backlog() > 0 && !rig.outbox.wants_to_write());
    rig.refund(half);
    assert_eq!(rig.drain()[4..], [2, 3]);
    rig.refund(oversized);
    assert_eq!(rig.drain()[6..], [6]);
}

#[test]
fn a_ticket_may_be_dropped_while_another_thread_writes() {
    let (rig, done) = (Rig::new(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                rig.stream.0.lock().allowance = 5000;
                rig.outbox.pump().unwrap();
            }
        });
        for id in 0..40 {
            let mut bytes = pattern(2 * FRAME, id as usize);
            drop(rig.push(id, vec![bytes.as_slice().into()], 0, None));
            bytes.fill(0xee);
        }
        done.store(true, Relaxed);
    });
    assert_eq!(rig.drain().len(), 40);
    let wire = rig.stream.0.lock();
    assert!(wire.arrived.iter().all(|message| *message.parts[0] == pattern(2 * FRAME, rig::id(message) as usize)));
}

#[test]
fn messages_wait_for_the_first_stream() {
    let rig = Rig::detached();
    rig.push_owned(0, 10, 1, None);
    rig.push_owned(1, 2 * FRAME, 1, None);
    assert_eq!(rig.outbox.pump().unwrap(), Pumped::default());
    assert!(rig.attach() && !rig.attach());
    assert_eq!(rig.drain(), [0, 1]);
}

#[test]
fn bytes_that_the_stream_holds_back_count_as_unwritten() {
    let rig = Rig::new();
    rig.push_owned(0, 10, 0, None);
    rig.stream.0.lock().allowance = usize::MAX;
    rig.stream.0.lock().holds_back = true;
    assert!(rig.outbox.pump().unwrap() == Pumped { wrote: true, more: true, room: false } && rig.outbox.backlog() > 0);
    rig.stream.0.lock().holds_back = false;
    assert!(rig.outbox.pump().unwrap() == Pumped::default() && rig.outbox.backlog() == 0);
}

#[test]
fn an_ended_session_lets_go_of_everything() {
    let (rig, bytes) = (Rig::new(), pattern(2 * FRAME, 0));
    let ticket = rig.push(0, vec![bytes.as_slice().into()], 1, None).unwrap();
    rig.pump(100);
    rig.stream.0.lock().broken = true;
    assert_eq!(rig.outbox.pump().unwrap_err().kind(), ErrorKind::BrokenPipe);
    drop(rig.outbox.session().end());
    assert!(rig.push(1, vec![bytes.as_slice().into()], 1, None).is_none() && !rig.attach());
    assert_eq!((ticket.left(), rig.outbox.backlog(), rig.outbox.pump().unwrap()), (0, 0, Pumped::default()));
}
