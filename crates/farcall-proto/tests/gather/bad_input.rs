//! Notes and values that no correct peer sends, and the limits on what is kept.

use farcall_proto::gather::{Ask, Body, Entry, MOST_AHEAD, Note, Progress, Ticket};
use farcall_proto::limits::RANKS;
use farcall_proto::{Violation, decode, encode};

use crate::{each_seed, id, machine};

fn number(rng: &mut fastrand::Rng) -> u64 {
    [0, 0, 1, 2, 3, u64::MAX - 1, u64::MAX][rng.usize(..7)]
}

fn any_body(rng: &mut fastrand::Rng) -> Body {
    let gift = |rng: &mut fastrand::Rng| rng.bool().then(|| number(rng));
    match rng.u8(..3) {
        0 => {
            let ask = [Ask::Nothing, Ask::Entry, Ask::Release][rng.usize(..3)];
            Body::Enter(Entry { ask, view: number(rng), gift: gift(rng) })
        }
        1 => {
            let members = (0..rng.u8(..6)).map(|_| (id(rng.u32(..6)), gift(rng))).collect();
            Body::Release { agreed: rng.bool(), members }
        }
        _ => Body::Past { next: number(rng), finished: rng.bool() },
    }
}

#[test]
fn after_any_notes_gathers_end_once_their_senders_are_lost_and_no_value_is_kept() {
    each_seed(1000, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut machine, mut tickets, mut kept) = (machine(), Vec::new(), 0);
        for _ in 0..100 {
            let (from, key) = (id(rng.u32(..5)), rng.u64(..8) / 7);
            match rng.u8(..10) {
                0 => tickets.push(machine.enter(None, false).unwrap()),
                1 => {
                    machine.post(from, Ticket { key, number: number(&mut rng) }, 0).unwrap();
                    kept += 1;
                }
                _ => machine.receive(from, Note { key, round: number(&mut rng), body: any_body(&mut rng) }).unwrap(),
            }
        }
        for rank in [0, 2, 3] {
            machine.lose(id(rank));
        }
        for ticket in tickets {
            let Progress::Done(outcome) = machine.poll(ticket) else { panic!("a gather hangs") };
            kept -= outcome.iter().filter(|(_, value)| value.is_some()).count();
        }
        assert_eq!(machine.take_effects().dropped.len(), kept);
    });
}

#[test]
fn a_peer_may_be_only_so_far_ahead() {
    let mut machine = machine();
    let entry = |key| Note { key, round: 0, body: Body::Enter(Entry { ask: Ask::Entry, view: 0, gift: None }) };
    for key in 0..MOST_AHEAD {
        machine.receive(id(0), entry(key)).unwrap();
        machine.post(id(0), Ticket { key, number: 0 }, key).unwrap();
    }
    let over = Ticket { key: 0, number: 1 };
    assert!(matches!(machine.receive(id(0), entry(MOST_AHEAD)), Err(Violation::Limit { .. })));
    assert!(matches!(machine.post(id(0), over, MOST_AHEAD), Err(Violation::Limit { .. })));
    assert_eq!(machine.take_effects().dropped, [MOST_AHEAD]);
    machine.receive(id(2), entry(MOST_AHEAD)).unwrap();
    machine.post(id(2), over, 0).unwrap();
}

#[test]
fn only_so_many_gathers_may_be_unfinished() {
    let mut machine = machine();
    for _ in 0..MOST_AHEAD {
        let ticket = machine.enter(None, false).unwrap();
        machine.give_up(ticket);
    }
    assert!(matches!(machine.enter(None, false), Err(Violation::Limit { .. })));
}

#[test]
fn a_release_of_more_members_than_there_are_ranks_does_not_decode() {
    let release = |count| {
        let body = Body::Release { agreed: false, members: (0..count).map(|rank| (id(rank), None)).collect() };
        decode::<Note>(&encode(&Note { key: 0, round: 0, body }), "note")
    };
    assert!(release(RANKS).is_ok());
    assert_eq!(release(RANKS + 1), Err(Violation::Malformed("note")));
}
