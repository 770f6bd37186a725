use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::handshake::Refusal;
use farcall_proto::handshake::Standing::{Joining, Member};
use farcall_proto::roster::Roster;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::common::card;
use crate::worker;

const SIZE: Option<u32> = Some(4);

fn roster(rank: u32, size: Option<u32>) -> Roster {
    Roster::new(Arc::new(card(worker(rank), size)), None)
}

fn formed() -> Roster {
    let mut roster = roster(0, SIZE);
    (1..4).for_each(|rank| assert_eq!(roster.admit(&card(worker(rank), SIZE), Joining(None)), Ok(true)));
    roster.form().unwrap().unwrap();
    roster
}

/// Few enough ranks and names that they often clash.
fn candidate(rank: u32, incarnation: u64, size: Option<u32>) -> Card {
    Card { name: format!("w{}", (u64::from(rank) + incarnation - 1) % 5), ..card(WorkerId { rank, incarnation }, size) }
}

/// Workers that come (`true`) or go.
fn churn() -> impl Strategy<Value = Vec<(bool, u32, u64)>> {
    vec((any::<bool>(), 1..4u32, 1..5u64), 0..60)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_place_has_one_live_holder_and_the_gone_stay_gone(events in churn()) {
        let mut roster = roster(0, None);
        let (mut seated, mut gone) = (vec![card(worker(0), None)], BTreeSet::new());
        for (comes, rank, incarnation) in events {
            let card = candidate(rank, incarnation, None);
            let mut live = seated.iter().filter(|other| !gone.contains(&other.id));
            let rival = live.find(|other| other.id.rank == rank || other.name == card.name).map(|other| other.id);
            if !comes {
                prop_assert_eq!(roster.remove(card.id), rival == Some(card.id));
                gone.insert(card.id);
                continue;
            }
            match roster.admit(&card, Joining(None)) {
                outcome if gone.contains(&card.id) => prop_assert_eq!(outcome, Err(Refusal::Lost)),
                Err(Refusal::Taken(holder)) => prop_assert!(rival.is_some() && holder.id != card.id),
                outcome => prop_assert_eq!((outcome, rival), (Ok(rival.is_none()), rival.and(Some(card.id)))),
            }
            seated.extend((rival.is_none() && !gone.contains(&card.id)).then_some(card));
        }
        let live: BTreeSet<_> = seated.iter().map(|card| card.id).filter(|id| !gone.contains(id)).collect();
        prop_assert_eq!(roster.live(), &live);
        for (name, card) in BTreeMap::from_iter(seated.iter().map(|card| (&card.name, card))) {
            prop_assert_eq!(&**roster.by_name(name).unwrap(), card);
        }
        for (rank, card) in BTreeMap::from_iter(seated.iter().map(|card| (card.id.rank, card))) {
            prop_assert_eq!(&**roster.by_rank(rank).unwrap(), card);
        }
    }

    #[test]
    fn a_group_forms_when_its_last_rank_comes(order in Just((1..8).collect::<Vec<u32>>()).prop_shuffle()) {
        let mut first = roster(0, Some(8));
        for (count, &rank) in order.iter().enumerate() {
            prop_assert_eq!(first.form(), None);
            prop_assert_eq!(BTreeSet::from_iter(first.missing()), order[count..].iter().copied().collect());
            prop_assert_eq!(first.admit(&card(worker(rank), Some(8)), Joining(None)), Ok(true));
        }
        let mut other = roster(order[0], Some(8));
        prop_assert_eq!(other.adopt(first.form().unwrap().unwrap()).len(), 7);
        prop_assert_eq!((other.live(), other.standing(), other.is_forming()), (first.live(), Member(1), false));
    }

    #[test]
    fn a_late_worker_learns_the_last_holder_of_every_rank(events in churn()) {
        let mut member = formed();
        for (comes, rank, incarnation) in events {
            let card = candidate(rank, incarnation, SIZE);
            if comes { _ = member.admit(&card, Joining(None)) } else { _ = member.remove(card.id) }
        }
        member.remove(member.by_rank(3).unwrap().id);
        let card = Card { name: "late".into(), ..candidate(3, 9, SIZE) };
        prop_assert_eq!(member.admit(&card, Joining(None)), Ok(true));
        let mut late = Roster::new(Arc::new(card), None);
        late.adopt(member.listing(true).unwrap());
        prop_assert_eq!(late.live(), member.live());
        for rank in 0..4 {
            let holder = member.by_rank(rank).unwrap();
            prop_assert_eq!(late.by_rank(rank), Some(holder));
            if member.live().contains(&holder.id) {
                prop_assert_eq!(late.by_name(&holder.name), Some(holder));
            } else {
                prop_assert_eq!(late.add(holder), Err(Refusal::Lost));
            }
        }
    }
}

#[test]
fn a_repeated_name_stops_a_group_from_forming() {
    let mut first = roster(0, Some(2));
    assert_eq!(first.admit(&Card { name: "w0".into(), ..card(worker(1), Some(2)) }, Joining(None)), Ok(true));
    assert_eq!(first.form(), Some(Err("the name \"w0\" is not unique: ranks 0 and 1 both use it".into())));
}

#[test]
fn each_refusal_names_its_cause() {
    let (mut group, member) = (formed(), card(worker(1), SIZE));
    assert_eq!(group.admit(&card(worker(1), None), Joining(None)), Err(Refusal::Size(SIZE)));
    assert_eq!(group.admit(&member, Member(2)), Err(Refusal::OtherGroup));
    assert_eq!(group.admit(&member, Joining(Some(1))), Err(Refusal::OtherGroup));
    assert_eq!(roster(2, SIZE).admit(&member, Joining(None)), Err(Refusal::NotReady));
    for invalid in [card(worker(4), SIZE), Card { name: "a b".into(), ..member.clone() }] {
        assert!(matches!(group.admit(&invalid, Member(1)), Err(Refusal::Invalid(_))));
    }
    assert_eq!(group.admit(&member, Member(1)), Ok(false));
    group.close();
    let restarted = card(WorkerId { rank: 1, incarnation: 2 }, SIZE);
    assert_eq!(group.admit(&restarted, Joining(None)), Err(Refusal::OtherGroup));
    // A member may still resume its session.
    assert_eq!(group.admit(&member, Member(1)), Ok(false));
}

#[test]
fn a_client_is_let_into_a_running_group_once_and_has_no_place_in_any_roster() {
    let client = card(WorkerId { rank: WorkerId::CLIENT_RANK, incarnation: 1 }, None);
    assert_eq!(roster(0, SIZE).admit_client(&client, Joining(None)), Err(Refusal::NotReady));
    for mut running in [formed(), roster(0, None)] {
        assert_eq!(running.admit_client(&client, Joining(None)), Ok(()));
        assert_eq!(running.admit_client(&client, Member(0)), Err(Refusal::Lost));
        assert!(matches!(running.add(&client), Err(Refusal::Invalid(_))));
        running.close();
        assert_eq!(running.admit_client(&client, Joining(None)), Err(Refusal::OtherGroup));
    }
    assert!(Roster::new(Arc::new(client), None).live().is_empty());
}
