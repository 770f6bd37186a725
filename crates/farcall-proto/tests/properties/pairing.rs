//! Two workers greet each other on two courses, in any order and with any answers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use farcall_proto::pairing::{ANSWER_WAIT, Choice, Course, Letter, Note, Pairings, RETRY, Refusal};
use farcall_proto::tensor::Device;
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
enum Step {
    /// A thread has a block for the course with this index.
    Send(usize),
    /// The oldest sender that is being opened comes to this.
    OpenSender(Result<(), Refusal>),
    OpenReceiver(Result<(), Refusal>),
    Read,
    Pass(Duration),
}

fn step() -> impl Strategy<Value = (bool, Step)> {
    let outcome = || prop_oneof![3 => Just(Ok(())), 2 => Just(Err(Refusal::ForNow)), 1 => Just(Err(Refusal::Final))];
    let step = prop_oneof![
        3 => (0..2usize).prop_map(Step::Send),
        2 => outcome().prop_map(Step::OpenSender),
        2 => outcome().prop_map(Step::OpenReceiver),
        4 => Just(Step::Read),
        1 => prop_oneof![Just(RETRY), Just(ANSWER_WAIT)].prop_map(Step::Pass),
    ];
    (any::<bool>(), step)
}

/// The first is its own way back.
fn courses() -> [Course; 2] {
    let gpu = |index| Device { kind: "cuda".into(), index };
    [0, 1].map(|target| Course { channel: "direct".into(), source: gpu(0), target: gpu(target) })
}

/// Each sender has a serial number, which its greeting holds and its receiver keeps. Each loan has one too.
#[derive(Default)]
struct Worker {
    pairings: Pairings<u32, u32, u32>,
    serial: u32,
    senders_to_open: VecDeque<Course>,
    receivers_to_open: VecDeque<Letter>,
    inbox: VecDeque<Note>,
    lent: BTreeSet<u32>,
    refused: BTreeSet<Course>,
}

impl Worker {
    fn fresh(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn send(&mut self, peer: &mut Self, course: &Course, now: Duration) {
        match self.pairings.choose(course, now) {
            Choice::Use(sender) => {
                assert_eq!(peer.pairings.receiver(course), Some(sender), "a sender serves without its receiver");
                let loan = self.fresh();
                self.lent.insert(loan);
                let loan = Some(self.pairings.lend(loan));
                peer.inbox.push_back(Note::Tell(Letter { course: course.clone(), bytes: Vec::new(), loan }));
            }
            Choice::Open => {
                assert!(!self.senders_to_open.contains(course), "two threads open one sender");
                self.senders_to_open.push_back(course.clone());
            }
            Choice::Wait(until) => assert!(now < until && until <= now + ANSWER_WAIT),
            Choice::PassOver => {}
        }
    }

    fn open_sender(&mut self, peer: &mut Self, outcome: Result<(), Refusal>, now: Duration) {
        let Some(course) = self.senders_to_open.pop_front() else { return };
        match outcome {
            Ok(()) => {
                let sender = self.fresh();
                self.pairings.greet(&course, sender, now);
                peer.inbox.push_back(Note::Greet(Letter { course, bytes: sender.to_le_bytes().into(), loan: None }));
            }
            Err(refusal) => self.pairings.give_up(&course, refusal, now),
        }
    }

    fn open_receiver(&mut self, peer: &mut Self, outcome: Result<(), Refusal>) {
        if let Some(Letter { course, bytes, .. }) = self.receivers_to_open.pop_front() {
            peer.inbox.push_back(
                self.pairings.answer(&course, outcome.map(|()| u32::from_le_bytes(bytes.try_into().unwrap()))),
            );
        }
    }

    fn read(&mut self, peer: &mut Self, now: Duration) {
        match self.inbox.pop_front() {
            Some(Note::Greet(letter)) => {
                self.pairings.take_greeting(&letter.course).unwrap();
                self.receivers_to_open.push_back(letter);
            }
            Some(Note::Answer(course, answer)) => {
                let returned = self.pairings.take_answer(&course, answer, now).unwrap();
                assert_eq!(returned.is_some(), answer.is_err());
            }
            Some(Note::Tell(letter)) => {
                peer.inbox.push_back(Note::Settle { loan: letter.loan.unwrap(), consumed: true })
            }
            Some(Note::Settle { loan, .. }) => {
                assert!(self.lent.remove(&self.pairings.settle(loan).unwrap()));
                assert_eq!(self.pairings.settle(loan), None);
            }
            None => {}
        }
    }

    fn check_refusals_last(&mut self) {
        let refused: BTreeSet<_> = courses().into_iter().filter(|course| self.pairings.is_refused(course)).collect();
        assert!(refused.is_superset(&self.refused));
        self.refused = refused;
    }
}

fn run(steps: Vec<(bool, Step)>) -> ([Worker; 2], Duration) {
    let (mut workers, mut now) = (<[Worker; 2]>::default(), Duration::ZERO);
    for (first, step) in steps {
        let [one, other] = &mut workers;
        let (worker, peer) = if first { (one, other) } else { (other, one) };
        match step {
            Step::Send(index) => worker.send(peer, &courses()[index], now),
            Step::OpenSender(outcome) => worker.open_sender(peer, outcome, now),
            Step::OpenReceiver(outcome) => worker.open_receiver(peer, outcome),
            Step::Read => worker.read(peer, now),
            Step::Pass(time) => now += time,
        }
        worker.check_refusals_last();
    }
    (workers, now)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_loan_comes_back_once(steps in vec(step(), 0..200)) {
        for Worker { mut pairings, lent, .. } in run(steps).0 {
            prop_assert_eq!(pairings.has_loans(), !lent.is_empty());
            prop_assert_eq!(pairings.call_in(), Vec::from_iter(lent));
        }
    }

    #[test]
    fn a_course_serves_in_the_end_unless_it_was_refused_for_good(steps in vec(step(), 0..200)) {
        let ([mut worker, mut peer], mut now) = run(steps);
        for course in courses() {
            for _ in 0..200 {
                now += RETRY;
                worker.send(&mut peer, &course, now);
                worker.open_sender(&mut peer, Ok(()), now);
                peer.read(&mut worker, now);
                peer.open_receiver(&mut worker, Ok(()));
                worker.read(&mut peer, now);
            }
            let serves = matches!(worker.pairings.choose(&course, now), Choice::Use(_));
            prop_assert_eq!(serves, !worker.pairings.is_refused(&course));
        }
    }
}

#[test]
fn a_final_refusal_holds_for_the_way_back() {
    let (mut pairings, [course, _]) = (Pairings::<(), (), ()>::default(), courses());
    pairings.take_greeting(&course).unwrap();
    pairings.answer(&course, Err(Refusal::Final));
    assert_eq!(pairings.choose(&course, Duration::ZERO), Choice::PassOver);
}

#[test]
fn a_repeated_greeting_or_an_answer_to_none_is_a_breach() {
    let (mut pairings, [course, _]) = (Pairings::<(), (), ()>::default(), courses());
    pairings.take_greeting(&course).unwrap();
    assert!(pairings.take_greeting(&course).is_err());
    assert!(pairings.take_answer(&course, Ok(()), Duration::ZERO).is_err());
}
