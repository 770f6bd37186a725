use std::collections::{BTreeMap, BTreeSet};

use farcall_proto::card::Offer;
use farcall_proto::negotiate::common;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

fn priority() -> impl Strategy<Value = i32> {
    prop_oneof![-2..3, any::<i32>(), Just(i32::MIN), Just(i32::MAX)]
}

fn offers(pairs: impl IntoIterator<Item = (char, i32)>) -> Vec<Offer> {
    pairs.into_iter().map(|(name, priority)| Offer { name: name.into(), priority }).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn both_ends_make_the_same_choice(
        ours in vec((prop::char::range('a', 'e'), priority()), 0..7).prop_map(offers),
        theirs in vec((prop::char::range('a', 'e'), priority()), 0..7).prop_map(offers),
    ) {
        prop_assert_eq!(common(&ours, &theirs), common(&theirs, &ours));
    }

    #[test]
    fn every_common_name_is_listed_best_first(
        ours in btree_map(prop::char::range('a', 'e'), priority(), 0..5),
        theirs in btree_map(prop::char::range('a', 'e'), priority(), 0..5),
    ) {
        let chosen: Vec<char> = common(&offers(ours.clone()), &offers(theirs.clone())).concat().chars().collect();
        let names = |map: &BTreeMap<char, i32>| map.keys().copied().collect::<BTreeSet<_>>();
        prop_assert_eq!(BTreeSet::from_iter(chosen.clone()), &names(&ours) & &names(&theirs));
        let place = |name: &char| (-i64::from(ours[name]) - i64::from(theirs[name]), *name);
        prop_assert!(chosen.is_sorted_by(|a, b| place(a) < place(b)));
    }
}
