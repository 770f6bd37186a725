//! The peer's calls: the credit that they return, cancellation, and the limit on unsent replies.

use farcall_proto::Violation;
use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::frame::Fate;
use farcall_proto::limits::{BUDGET, FRAME};
use farcall_proto::session::Start;

use crate::message::{Note, Topic};
use crate::pair::{TERMS, linked};

#[test]
fn only_the_peers_window_keeps_credit_back_once_it_has_drained() {
    let ((mut a, _), cost) = (linked(), Credit::cost(10));
    a.session.open_call(0, Some((WindowId::PEER, cost))).unwrap();
    a.session.open_call(1, Some((WindowId(7), cost))).unwrap();
    assert_eq!(a.session.release_credit(0), None);
    assert_eq!(a.session.release_credit(1), Some((WindowId(7), cost)));
    assert_eq!(a.session.release_credit(1), None);
}

#[test]
fn a_caller_that_overdraws_a_window_or_reuses_a_number_is_in_breach() {
    let ((mut a, _), oversized) = (linked(), Credit::cost(BUDGET));
    a.session.open_call(0, Some((WindowId(1), oversized))).unwrap();
    a.session.open_call(1, Some((WindowId(2), oversized))).unwrap();
    assert!(matches!(a.session.open_call(2, Some((WindowId(1), oversized))), Err(Violation::Limit { .. })));
    assert_eq!(a.session.open_call(1, None), Err(Violation::Malformed("request: its number is in use")));
}

#[test]
fn any_number_of_open_calls_may_be_cancelled_and_no_other_is_remembered() {
    let ((mut a, _), calls) = (linked(), 0..100_000);
    for call in calls.clone() {
        a.session.open_call(call, None).unwrap();
        assert!(a.session.cancel_call(call));
    }
    for call in calls {
        assert_eq!(a.session.may_start(call), Start::Never);
        a.session.close_call(call);
        assert!(!a.session.cancel_call(call) && !a.session.is_cancelled(call));
    }
}

#[test]
fn a_cancelled_request_that_has_not_gone_sends_only_its_head() {
    let (mut a, mut b) = linked();
    a.push(Note::new(0, 10, 1).about(Topic::Request(None)));
    let (_, loan) = a.lend(Note::new(1, 8 * FRAME, 1).about(Topic::Request(None)));
    a.push(Note::new(2, 10_000, 1).about(Topic::Request(None)));
    assert_eq!([0, 1, 2].map(|call| a.session.withdraw_request(call)), [false, true, true]);
    assert!(loan.live_parts() == 0 && a.session.backlog() < 1000);
    a.send_all(&mut b);
    assert_eq!(b.arrived, [(0, Fate::Whole), (1, Fate::Withdrawn), (2, Fate::Withdrawn)]);
    assert!(b.assembler.position() < 200);
}

#[test]
fn no_call_starts_while_unsent_replies_exceed_the_limit() {
    let ((mut a, mut b), limit) = (linked(), TERMS.reply_limit as usize);
    a.session.open_call(0, None).unwrap();
    a.push(Note::new(0, 2 * limit, 0));
    a.push(Note::new(1, limit / 2, 0).about(Topic::Reply));
    assert_eq!(a.session.may_start(0), Start::Now);
    a.push(Note::new(2, limit / 2, 0).about(Topic::Reply));
    assert_eq!(a.session.may_start(0), Start::Later);
    assert!(!a.session.take_room());
    a.send_all(&mut b);
    assert!(a.session.take_room() && !a.session.take_room());
    assert_eq!(a.session.may_start(0), Start::Now);
}
