//! When a worker moves to a later round, in histories that random orders seldom give.

use farcall_proto::gather::{Body, Gathers, Note, Progress};

use crate::{id, machine};

/// Hands the machine a note, and returns the rank and the round of each that it sends.
fn tell(machine: &mut Gathers<u64>, from: u32, round: u64, body: Body) -> Vec<(u32, u64)> {
    machine.take_effects();
    machine.receive(id(from), Note { key: 0, round, body }).unwrap();
    machine.take_effects().notes.iter().map(|(to, note)| (to.rank, note.round)).collect()
}

#[test]
fn a_newcomer_does_not_pass_on_entries_that_may_be_older_than_itself() {
    let mut machine = machine();
    let ticket = machine.enter(None, false).unwrap();
    let members = (0..4).map(|rank| (id(rank), None)).collect();
    assert_eq!(tell(&mut machine, 0, 0, Body::Release { agreed: false, members }), [(2, 0), (3, 0)]);
    assert_eq!(tell(&mut machine, 2, 0, Body::Past { next: 1, finished: true }), [(0, 1)]);
    assert_eq!(machine.poll(ticket), Progress::Waiting);
}

#[test]
fn an_old_member_moves_on_only_for_one_that_has_finished_a_later_round() {
    let mut machine = machine();
    machine.enter(None, false).unwrap();
    tell(&mut machine, 0, 0, Body::Release { agreed: true, members: Vec::new() });
    machine.enter(None, false).unwrap();
    assert_eq!(tell(&mut machine, 0, 1, Body::Past { next: 2, finished: true }), [(2, 1), (3, 1)]);
    assert_eq!(tell(&mut machine, 2, 1, Body::Past { next: 9, finished: false }), []);
    assert_eq!(tell(&mut machine, 3, 1, Body::Past { next: 9, finished: true }), [(0, 9)]);
}
