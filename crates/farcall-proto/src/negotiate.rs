//! How two workers choose among the transports or channels that they have.
//!
//! Each computes the choice from the two cards. It is symmetric, so no message is spent on it.

use std::cmp::Reverse;

use crate::card::Offer;

/// The names that both workers offer, best first: by the sum of the two priorities, then by name.
/// A name that a worker repeats counts once, at its highest priority.
pub fn common<'a>(ours: &'a [Offer], theirs: &[Offer]) -> Vec<&'a str> {
    let priority = |offers: &[Offer], name: &str| {
        offers.iter().filter(|offer| offer.name == name).map(|offer| i64::from(offer.priority)).max()
    };
    let mut shared: Vec<(Reverse<i64>, &str)> = ours
        .iter()
        .filter_map(|offer| {
            let name = offer.name.as_str();
            Some((Reverse(priority(ours, name)? + priority(theirs, name)?), name))
        })
        .collect();
    shared.sort_unstable();
    shared.dedup();
    shared.into_iter().map(|(_, name)| name).collect()
}
