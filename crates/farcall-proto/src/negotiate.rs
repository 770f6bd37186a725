//! How two workers choose among the transports or channels that they have.
//!
//! Each computes the choice from the two cards. It is symmetric, so no message is spent on it.

use std::cmp::Reverse;

use crate::card::Offer;

/// The names that both workers offer, best first: by the sum of the two priorities, then by name.
pub fn common<'a>(ours: &'a [Offer], theirs: &[Offer]) -> Vec<&'a str> {
    let mut shared: Vec<(Reverse<i64>, &str)> = ours
        .iter()
        .filter_map(|offer| {
            let other = theirs.iter().find(|other| other.name == offer.name)?;
            Some((Reverse(i64::from(offer.priority) + i64::from(other.priority)), offer.name.as_str()))
        })
        .collect();
    shared.sort_unstable();
    shared.into_iter().map(|(_, name)| name).collect()
}
