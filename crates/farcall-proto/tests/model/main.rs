//! Checks reference counting over every order of a bounded number of events.

mod world;

use farcall_proto::WorkerId;
use farcall_proto::refs::{Effect, Note, RefId, RefKey, Refs};
use stateright::{Checker, HasDiscoveries, Model};
use world::{Bound, Bug, NO_EARLY_FREE, NO_HANG, NO_LEAK};

fn check(workers: usize, sends: u8, faults: u8) {
    let checker = Bound { workers, sends, faults, bug: None }.checker().spawn_dfs().join();
    println!("{workers} workers, {sends} sends, {faults} faults: {} states", checker.unique_state_count());
    checker.assert_properties();
}

fn assert_found(bug: Bug, property: &'static str) {
    let bound = Bound { workers: 3, sends: 2, faults: 1, bug: Some(bug) };
    let checker = bound.checker().finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join();
    println!("{property} fails after {:?}", checker.assert_any_discovery(property).into_actions());
}

#[test]
fn no_early_free_and_no_leak_with_one_fault() {
    check(3, 3, 1);
}

#[test]
fn no_early_free_and_no_leak_with_two_faults() {
    check(3, 2, 2);
}

#[test]
#[ignore = "takes minutes"]
fn no_early_free_and_no_leak_within_larger_bounds() {
    check(3, 3, 2);
    check(4, 2, 2);
    check(3, 4, 1);
}

#[test]
fn finds_the_early_free_when_a_lost_holder_is_written_off_unswept() {
    assert_found(Bug::NoSweep, NO_EARLY_FREE);
}

#[test]
fn finds_the_early_free_when_a_forwarder_is_unpinned_too_soon() {
    assert_found(Bug::EarlyLanded, NO_EARLY_FREE);
}

#[test]
fn finds_the_early_free_when_a_doubt_is_cleared_unswept() {
    assert_found(Bug::NoDoubt, NO_EARLY_FREE);
}

#[test]
fn finds_the_leak_when_a_release_omits_what_was_sent_home() {
    assert_found(Bug::NoHoming, NO_LEAK);
}

#[test]
fn finds_the_hang_when_an_owner_does_not_watch_the_creator() {
    assert_found(Bug::NoWatch, NO_HANG);
}

#[test]
fn a_lost_holder_can_be_forgotten_only_once_it_is_written_off() {
    let [owner, holder, other] = [0, 1, 2].map(|rank| WorkerId { rank, incarnation: 1 });
    let key = RefKey { owner, id: RefId { creator: owner, serial: 0 } };
    let mut refs = Refs::<()>::new(owner);
    refs.create(key);
    assert!(refs.export(key, holder));
    refs.drop_handle(key);
    refs.lose(holder, [other]);
    assert!(!refs.forget(holder));
    refs.receive(other, Note::Swept(holder));
    assert!(refs.effects().contains(&Effect::Free(key.id, ())));
    assert!(refs.forget(holder));
    assert_eq!(refs, Refs::new(owner));
}
