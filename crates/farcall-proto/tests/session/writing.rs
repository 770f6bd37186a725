//! What a session keeps in case a link ends, and what that costs.

use std::ops::ControlFlow;

use farcall_proto::Violation;
use farcall_proto::frame::{Fate, HEADER, Progress};
use farcall_proto::limits::{FRAME, SMALL, UNACKNOWLEDGED};
use farcall_proto::session::{Phase, Pushed};

use crate::message::{LONGEST, Note, write};
use crate::pair::{Side, linked, unlinked};

/// Writes all that is ready into a link that loses it.
fn write_to_nowhere(side: &mut Side) {
    while side.session.wants_to_write() {
        let mut count = 0;
        side.session.to_write(|run| {
            count += run.len();
            ControlFlow::Continue(())
        });
        side.session.wrote(count);
    }
}

#[test]
fn a_link_may_end_at_every_byte() {
    let (mut a, mut b) = linked();
    a.push(Note::new(0, 10, 1));
    let (id, loan) = a.lend(Note::new(1, SMALL as usize, 1));
    a.push(Note::new(2, 0, 1));
    while b.arrived.len() < 3 {
        b.read(&write(&mut a.session, 50)[..1]);
        a.redial(&mut b);
        if b.assembler.position() == 5000 {
            loan.recall(&mut a.session, id);
        }
    }
    assert_eq!(b.arrived, [(0, Fate::Whole), (1, Fate::Whole), (2, Fate::Whole)]);
}

#[test]
fn a_message_of_any_size_near_a_boundary_arrives() {
    let (mut a, mut b) = linked();
    let lengths = [SMALL as usize, FRAME].into_iter().flat_map(|boundary| boundary - 40..boundary);
    for (number, length) in (0..).zip(lengths) {
        a.push(Note::new(number, length, 0));
        a.send_all(&mut b);
        assert_eq!(b.arrived.pop(), Some((number, Fate::Whole)));
    }
}

#[test]
fn only_the_unacknowledged_tail_of_a_large_message_is_copied() {
    let (mut a, mut b) = linked();
    let (id, loan) = a.lend(Note::new(0, LONGEST, 0));
    assert!(a.session.unwritten_of(id) > LONGEST as u64);
    while a.session.unwritten_of(id) > 0 {
        a.send_some(&mut b, 100_000);
        b.send_all(&mut a);
    }
    assert!(b.assembler.position() > LONGEST as u64 && a.assembler.position() <= 4 * HEADER as u64);
    assert!((1..1 << 20).contains(&loan.recall(&mut a.session, id)));
}

#[test]
fn a_reply_acknowledges_its_request() {
    let (mut a, mut b) = linked();
    let (id, loan) = a.lend(Note::new(0, FRAME, 0));
    a.send_all(&mut b);
    assert!(!b.session.wants_to_write() && a.session.borrowed_tail(id).is_some());
    b.push(Note::new(0, 10, 0));
    b.send_all(&mut a);
    assert_eq!((a.session.retained(), loan.live_parts()), (0, 0));
}

#[test]
fn on_one_host_a_tick_acknowledges_messages_and_nothing_else() {
    let (mut a, mut b) = linked();
    a.push(Note::new(0, 10, 0));
    a.send_all(&mut b);
    b.session.tick(b.session.heartbeat_interval(), false);
    b.send_all(&mut a);
    a.session.tick(a.session.heartbeat_interval(), false);
    assert!(a.session.retained() == 0 && !a.session.wants_to_write());
}

#[test]
fn a_link_that_cannot_be_resumed_keeps_nothing() {
    let (mut a, mut b) = unlinked();
    a.dial(&mut b, false);
    let (_, loan) = a.lend(Note::new(0, LONGEST, 0));
    a.send_all(&mut b);
    assert_eq!((a.session.retained(), loan.live_parts(), b.session.wants_to_write()), (0, 0, false));
}

#[test]
fn a_message_that_is_withdrawn_after_its_last_byte_is_lost_only_if_it_must_be_sent_again() {
    for (lost, fate) in [(0, Fate::Whole), (1, Fate::Withdrawn), (FRAME, Fate::Withdrawn)] {
        let (mut a, mut b) = linked();
        let (id, loan) = a.lend(Note::new(0, FRAME, 0));
        let bytes = write(&mut a.session, usize::MAX);
        assert!(!a.session.withdraw(id));
        loan.scribble();
        b.read(&bytes[..bytes.len() - lost]);
        a.redial(&mut b);
        a.send_all(&mut b);
        assert_eq!(b.arrived, [(0, fate)]);
    }
}

#[test]
fn no_more_than_the_limit_goes_unacknowledged_and_acknowledgements_still_pass() {
    let (mut a, _) = linked();
    for number in 0..=UNACKNOWLEDGED / LONGEST as u64 + 1 {
        a.push(Note::new(number, LONGEST, 1));
    }
    write_to_nowhere(&mut a);
    let retained = a.session.retained();
    assert!((UNACKNOWLEDGED..UNACKNOWLEDGED + 2 * FRAME as u64).contains(&retained));
    a.push(Note::new(0, 10, 0));
    assert!(!a.session.wants_to_write());

    let progress = Progress { read: 1 << 20, read_of_messages: 1 << 20, acknowledged: 0 };
    a.session.note_progress(progress).unwrap();
    assert_eq!(write(&mut a.session, usize::MAX).len(), HEADER);
    a.session.note_progress(Progress { acknowledged: retained, ..progress }).unwrap();
    write_to_nowhere(&mut a);
    assert_eq!(a.session.backlog(), 0);
}

#[test]
fn heartbeats_do_not_pile_up_behind_a_peer_that_does_not_read() {
    let (mut a, _) = linked();
    for _ in 0..20_000 {
        a.session.excuse_silence();
        a.session.tick(a.session.heartbeat_interval(), true);
        a.session.to_write(|_| ControlFlow::Break(()));
    }
    assert!(a.session.backlog() <= 64 << 10);
}

#[test]
fn acknowledging_what_was_never_sent_is_a_breach() {
    let (mut a, _) = linked();
    a.push(Note::new(0, 10, 0));
    write(&mut a.session, 5);
    let outcome = a.session.note_progress(Progress { acknowledged: 6, ..Progress::default() });
    assert_eq!(outcome, Err(Violation::Malformed("acknowledgement: it covers bytes that were never sent")));
}

#[test]
fn an_ended_session_lets_go_of_everything() {
    let (mut a, mut b) = linked();
    let (id, loan) = a.lend(Note::new(0, 2 * FRAME, 1));
    a.send_some(&mut b, 100);
    drop(a.session.end());
    assert_eq!((a.session.phase(), loan.live_parts(), a.session.unwritten_of(id)), (Phase::Ended, 0, 0));
    assert_eq!(a.push(Note::new(1, 2 * FRAME, 1)), Pushed::Copied);
    assert!(a.session.backlog() == 0 && !a.session.wants_to_write() && a.session.offer(0).is_none());
}
