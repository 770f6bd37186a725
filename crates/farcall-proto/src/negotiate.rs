//! How two workers choose among the transports or channels that they have.
//!
//! Each computes the choice from the two cards. It is symmetric, so no message is spent on it.

use std::cmp::Reverse;

use crate::card::Offer;

/// The sum of the two priorities, if both workers offer `name`. One that is repeated counts at its highest.
pub fn score(ours: &[Offer], theirs: &[Offer], name: &str) -> Option<i64> {
    let priority = |offers: &[Offer]| {
        offers.iter().filter(|offer| offer.name == name).map(|offer| i64::from(offer.priority)).max()
    };
    Some(priority(ours)? + priority(theirs)?)
}

/// The names that both workers offer, best first: by [`score`], then by name.
pub fn common<'a>(ours: &'a [Offer], theirs: &[Offer]) -> Vec<&'a str> {
    let mut shared: Vec<(Reverse<i64>, &str)> = ours
        .iter()
        .filter_map(|offer| {
            let name = offer.name.as_str();
            Some((Reverse(score(ours, theirs, name)?), name))
        })
        .collect();
    shared.sort_unstable();
    shared.dedup();
    shared.into_iter().map(|(_, name)| name).collect()
}
