//! Which message goes next: lanes, the limit on open messages, and credit.

use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::limits::{BUDGET, FRAME, OPEN_MESSAGES};

use crate::message::{Note, Topic};
use crate::pair::{Side, linked, unlinked};
use crate::weather::any_amount;

#[test]
fn a_small_message_waits_for_at_most_two_frames_of_a_large_one() {
    crate::for_seeds(0..40, |seed| {
        let (mut rng, (mut a, mut b)) = (fastrand::Rng::with_seed(seed), linked());
        a.push(Note::new(0, 8 * FRAME, 2));
        a.send_some(&mut b, any_amount(&mut rng));
        a.push(Note::new(1, 10, rng.u32(..2)));
        a.push(Note::new(2, 10, 2));
        a.send_some(&mut b, 2 * FRAME + 100);
        assert_eq!(b.numbers(), [1]);
        a.send_all(&mut b);
        assert_eq!(b.numbers(), [1, 0, 2]);
    });
}

#[test]
fn no_more_messages_are_open_than_the_peer_allows_and_small_ones_still_pass() {
    let ((mut a, mut b), count) = (linked(), OPEN_MESSAGES as u64 + 8);
    for number in 1..=count {
        a.push(Note::new(number, 2 * FRAME, number as u32));
    }
    a.send_some(&mut b, OPEN_MESSAGES * FRAME);
    a.push(Note::new(0, 10, 0));
    a.send_all(&mut b);
    assert_eq!((b.numbers()[0], b.arrived.len() as u64), (0, count + 1));
}

#[test]
fn a_withdrawn_message_stops_counting_as_open() {
    let (mut a, mut b) = linked();
    for number in 0..=OPEN_MESSAGES as u64 {
        let (id, _) = a.lend(Note::new(number, 2 * FRAME, 0));
        a.send_some(&mut b, 1000);
        assert!(a.session.withdraw(id));
        a.send_all(&mut b);
    }
    assert_eq!(b.arrived.len(), OPEN_MESSAGES + 1);
}

#[test]
fn a_flood_of_small_messages_does_not_starve_a_large_one() {
    let (mut a, mut b) = linked();
    for number in 1..100 {
        a.push(Note::new(number, 1000, 1));
    }
    a.push(Note::new(0, 2 * FRAME, 2));
    // Each write is smaller than what has been pushed since the last.
    for number in 100..3000 {
        a.push(Note::new(number, 1000, 0));
        a.send_some(&mut b, 1000);
    }
    assert!(b.numbers().contains(&0));
}

#[test]
fn messages_wait_for_the_first_link() {
    let (mut a, mut b) = unlinked();
    a.push(Note::new(0, 10, 1));
    a.push(Note::new(1, 2 * FRAME, 1));
    assert!(!a.session.wants_to_write() && a.session.backlog() > 2 * FRAME as u64);
    b.dial(&mut a, true);
    a.send_all(&mut b);
    assert_eq!((b.numbers(), a.session.backlog()), (vec![0, 1], 0));
}

#[test]
fn a_request_without_credit_holds_up_only_its_own_lane() {
    let ((mut a, mut b), half, oversized) = (linked(), Credit::cost(BUDGET / 2), Credit::cost(BUDGET));
    let costs = [Some(half), Some(half), Some(half), None, None, Some(oversized), Some(oversized)];
    for (number, (cost, lane)) in (0..).zip(costs.into_iter().zip([1, 1, 1, 1, 0, 2, 3])) {
        a.push(Note::new(number, 10, lane).about(Topic::Request(cost)));
    }
    a.send_all(&mut b);
    assert_eq!(b.numbers(), [0, 1, 4, 5]);
    assert!(a.session.backlog() > 0 && !a.session.wants_to_write());
    a.session.refund(WindowId::PEER, half);
    a.send_all(&mut b);
    assert_eq!(b.numbers()[4..], [2, 3]);
    a.session.refund(WindowId::PEER, oversized);
    a.send_all(&mut b);
    assert_eq!(b.numbers()[6..], [6]);
}

#[test]
fn a_full_window_holds_up_only_its_own_requests() {
    let ((mut a, mut b), oversized) = (linked(), Credit::cost(BUDGET));
    for (number, window) in (0..).zip([7, 7, 0, 8]) {
        a.push(Note { window: WindowId(window), ..Note::new(number, 10, 1).about(Topic::Request(Some(oversized))) });
    }
    a.session.refund(WindowId(8), oversized);
    a.send_all(&mut b);
    assert_eq!(b.numbers(), [0, 2, 3]);
    a.session.refund(WindowId(7), oversized);
    a.send_all(&mut b);
    assert_eq!(b.numbers()[3..], [1]);
}

#[test]
fn each_window_has_its_own_part_of_the_backlog() {
    let ((mut a, mut b), oversized) = (linked(), Credit::cost(BUDGET));
    let windows = [WindowId::PEER, WindowId(7), WindowId(8)];
    let request =
        |number, size, window| Note { window, ..Note::new(number, size, 1).about(Topic::Request(Some(oversized))) };
    for (number, window) in (0..).zip(windows) {
        a.push(request(number, 10, window));
    }
    a.send_all(&mut b);
    let parts = |a: &Side| windows.map(|window| a.session.backlog_of(window));
    assert_eq!(parts(&a), [0; 3]);

    // Each window is full now, so these stay.
    a.push(request(3, 1000, windows[0]));
    a.push(request(4, 2000, windows[1]));
    let (lent, _loan) = a.lend(request(5, 2 * FRAME, windows[2]));
    a.send_all(&mut b);
    let [peers, sevens, eights] = parts(&a);
    assert!((1000..2000).contains(&peers) && (2000..3000).contains(&sevens) && eights > 2 * FRAME as u64);
    assert_eq!((peers + sevens + eights, a.session.backlog_of(WindowId(9))), (a.session.backlog(), 0));

    a.push(Note::new(6, 5000, 0));
    assert!(parts(&a)[0] >= peers + 5000 && parts(&a)[1..] == [sevens, eights]);
    a.session.refund(windows[1], oversized);
    a.send_all(&mut b);
    assert_eq!(parts(&a), [peers, 0, eights]);

    assert!(a.session.withdraw(lent));
    assert!(parts(&a)[2] < 1000);
    a.session.refund(windows[0], oversized);
    a.session.refund(windows[2], oversized);
    a.send_all(&mut b);
    assert_eq!(parts(&a), [0; 3]);
}
