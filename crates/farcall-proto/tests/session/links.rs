//! How two ends agree on a link, and when one gives the other up.

use std::time::Duration;

use farcall_proto::Violation;
use farcall_proto::frame::Fate;
use farcall_proto::limits::FRAME;
use farcall_proto::session::{Bookmark, Declined, Due, Phase, Reach, Terms};

use crate::for_seeds;
use crate::message::{Note, Topic};
use crate::pair::{PATIENCE, Side, TERMS, linked, unlinked};

const TICK: Duration = Duration::from_millis(100);

/// How long it takes until something is due, and what. Each tick is followed by `after_tick`.
fn wait(side: &mut Side, afar: bool, after_tick: impl Fn(&mut Side) -> Due) -> Option<(Duration, Due)> {
    (1..1000).find_map(|ticks| {
        let due = match side.session.tick(TICK, afar) {
            Due::Nothing => after_tick(side),
            due => due,
        };
        (due != Due::Nothing).then_some((ticks * TICK, due))
    })
}

fn idle(_: &mut Side) -> Due {
    Due::Nothing
}

fn refused(side: &mut Side) -> Due {
    side.session.dial_failed(true)
}

#[test]
fn when_offers_cross_the_one_that_wins_ties_is_taken() {
    let (mut a, mut b) = unlinked();
    let (from_a, from_b) = (a.session.offer(0).unwrap(), b.session.offer(0).unwrap());
    assert_eq!(a.session.accept(&from_b, 0, true), Ok(Err(Declined::Crossed)));
    let (link, answer) = b.session.accept(&from_a, 0, true).unwrap().unwrap();
    b.session.retract(&from_b);
    assert_eq!(b.link(), link);
    assert_eq!(a.session.conclude(&from_a, &answer, true), Ok(Some(a.link())));
}

#[test]
fn an_offer_that_its_sender_has_dropped_does_not_replace_the_link() {
    let (mut a, mut b) = unlinked();
    let dropped = b.session.offer(0).unwrap();
    a.dial(&mut b, true);
    assert_eq!(a.session.accept(&dropped, 0, true), Ok(Err(Declined::Crossed)));
}

#[test]
fn news_of_an_old_link_or_an_old_offer_changes_nothing() {
    let (mut a, mut b) = linked();
    let old_link = a.link();
    a.lose_link();
    let old_offer = a.session.offer(0).unwrap();
    let (_, old_answer) = b.session.accept(&old_offer, 0, true).unwrap().unwrap();
    a.session.retract(&old_offer);
    let offer = a.session.offer(0).unwrap();
    a.session.retract(&old_offer);
    assert_eq!(a.session.conclude(&old_offer, &old_answer, true), Ok(None));
    let (_, answer) = b.session.accept(&offer, 0, true).unwrap().unwrap();
    let link = a.session.conclude(&offer, &answer, true).unwrap().unwrap();
    assert_eq!((a.session.link_ended(old_link), refused(&mut a), a.link()), (Due::Nothing, Due::Nothing, link));
}

#[test]
fn a_link_that_cannot_be_resumed_is_the_only_one() {
    let (mut a, mut b) = unlinked();
    a.dial(&mut b, false);
    let offer = Bookmark { serial: 9, read: 0, patience: PATIENCE };
    assert_eq!(b.session.accept(&offer, 0, true), Ok(Err(Declined::Crossed)));
    assert_eq!(wait(&mut a, true, idle), Some((PATIENCE, Due::GiveUp)));
    assert_eq!(b.lose_link(), Due::GiveUp);
    drop(b.session.end());
    assert_eq!(b.session.accept(&offer, 0, true), Ok(Err(Declined::Ended)));
}

#[test]
fn an_end_that_has_started_afresh_cannot_resume() {
    let (mut a, mut b) = linked();
    a.push(Note::new(0, 10, 0));
    a.send_all(&mut b);
    b.push(Note::new(0, 10, 0));
    b.send_all(&mut a);
    a.lose_link();
    let offer = a.session.offer(a.assembler.position()).unwrap();
    let never_sent = Violation::Malformed("acknowledgement: it covers bytes that were never sent");
    assert_eq!(Side::new(false, TERMS).session.accept(&offer, 0, true), Err(never_sent));
    let too_early = Violation::Malformed("bookmark: it lies before bytes that were acknowledged");
    assert_eq!(a.session.conclude(&offer, &Bookmark { read: 0, ..offer }, true), Err(too_early));
}

#[test]
fn silence_ends_a_link_after_a_quarter_of_the_patience_and_the_session_after_all_of_it() {
    let (mut a, mut b) = linked();
    let mut silence = Duration::ZERO;
    // Handshakes succeed, and nothing else gets through.
    for _ in 0..3 {
        let (waited, due) = wait(&mut a, true, idle).unwrap();
        assert!(due == Due::Redial && waited.abs_diff(PATIENCE / 4) <= TICK);
        silence += waited;
        a.dial(&mut b, true);
    }
    assert_eq!(wait(&mut a, true, idle), Some((PATIENCE - silence, Due::GiveUp)));
}

#[test]
fn a_session_that_has_rested_goes_on_without_only_what_was_expendable() {
    for_seeds(0..100, |seed| {
        let ((mut a, mut b), mut rng) = (linked(), fastrand::Rng::with_seed(seed));
        let topics: Vec<Topic> = (0..8).map(|_| if rng.bool() { Topic::Expendable } else { Topic::Other }).collect();
        for (number, topic) in (0..).zip(&topics) {
            a.push(Note::new(number, FRAME, 1).about(*topic));
        }
        // Some arrives, and some is written and lost.
        a.send_some(&mut b, rng.usize(1..4 * FRAME));
        crate::message::write(&mut a.session, rng.usize(1..4 * FRAME));
        let arrived = b.arrived.len();
        a.session.rest();
        if rng.bool() {
            b.session.rest();
        }
        assert_eq!((a.session.phase(), wait(&mut a, true, idle)), (Phase::Idle, None));

        assert!(a.session.seek());
        a.dial(&mut b, true);
        a.send_all(&mut b);
        let is_dropped = |number: u64| number >= arrived as u64 && topics[number as usize] == Topic::Expendable;
        let fate = |number| (number, if is_dropped(number) { Fate::Withdrawn } else { Fate::Whole });
        assert_eq!(b.arrived, (0..8).map(fate).collect::<Vec<_>>());
    });
}

#[test]
fn silence_on_one_host_or_in_a_shortage_does_not_count() {
    let (mut a, mut b) = linked();
    assert_eq!(wait(&mut a, false, idle), None);
    let excuse = |side: &mut Side| {
        side.session.excuse_silence();
        Due::Nothing
    };
    assert_eq!(wait(&mut b, true, excuse), None);
}

#[test]
fn a_first_dial_is_waited_for_until_one_has_failed() {
    let (mut a, _) = unlinked();
    assert!(a.session.seek() && !a.session.seek());
    assert_eq!(wait(&mut a, true, idle), None);
    assert_eq!(a.session.dial_failed(false), Due::Nothing);
    assert_eq!(wait(&mut a, true, idle), Some((TICK, Due::GiveUp)));
}

#[test]
fn a_refusal_is_a_death_before_any_link_and_at_an_address_that_has_been_reached() {
    let (mut fresh, _) = unlinked();
    fresh.session.seek();
    assert_eq!(refused(&mut fresh), Due::GiveUp);
    let (mut a, _) = linked();
    assert_eq!((a.lose_link(), a.session.phase(), a.session.is_cut_off()), (Due::Redial, Phase::Seeking, false));
    assert_eq!((a.session.dial_failed(false), a.session.is_cut_off()), (Due::Nothing, true));
    assert_eq!(refused(&mut a), Due::GiveUp);
}

#[test]
fn an_end_that_cannot_dial_waits_to_be_dialed() {
    let (_, mut b) = linked();
    b.session.learn_reach(Reach::Barred);
    b.lose_link();
    assert_eq!(wait(&mut b, true, refused), Some((PATIENCE, Due::GiveUp)));
}

#[test]
fn the_more_patient_end_dials_in_time_for_the_other() {
    let (mut a, mut b) = (Side::new(true, Terms { patience: 10 * PATIENCE, ..TERMS }), Side::new(false, TERMS));
    a.dial(&mut b, true);
    assert_eq!(a.session.heartbeat_interval(), b.session.heartbeat_interval());
    assert_eq!(wait(&mut a, true, idle), wait(&mut b, true, idle));
}

#[test]
fn a_refusal_at_an_untried_address_is_doubted_for_a_moment_on_any_host() {
    for afar in [true, false] {
        let (_, mut b) = linked();
        b.lose_link();
        let (waited, due) = wait(&mut b, afar, refused).unwrap();
        assert!(due == Due::GiveUp && (14 * TICK..=15 * TICK).contains(&waited));
    }
}

#[test]
fn time_that_passed_before_a_link_ended_does_not_use_up_the_doubt() {
    let (_, mut b) = linked();
    b.lose_link();
    b.session.tick(b.session.heartbeat_interval(), true);
    assert_eq!(refused(&mut b), Due::Nothing);
}

#[test]
fn after_silence_a_refusal_at_an_untried_address_proves_nothing() {
    let (_, mut b) = linked();
    let (silence, _) = wait(&mut b, true, idle).unwrap();
    assert_eq!(wait(&mut b, true, refused), Some((PATIENCE - silence, Due::GiveUp)));
}
