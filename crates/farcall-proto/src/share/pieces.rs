//! Sets of a snapshot's pieces. Piece `n` is its bytes from `n` times [`limits::PIECE`] on.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::limits;

/// The bytes of one piece of a snapshot of `size` bytes.
pub fn span_of(piece: u32, size: u64) -> Range<u64> {
    let start = u64::from(piece) * limits::PIECE;
    start.min(size)..(start + limits::PIECE).min(size)
}

/// A set of pieces, as ascending runs that neither touch nor are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<u32>>")]
pub struct Pieces(Vec<Range<u32>>);

impl From<Vec<Range<u32>>> for Pieces {
    fn from(mut runs: Vec<Range<u32>>) -> Self {
        runs.retain(|run| !run.is_empty());
        runs.sort_unstable_by_key(|run| run.start);
        runs.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(runs)
    }
}

impl Pieces {
    /// The pieces in which these bytes lie.
    pub fn covering(spans: impl IntoIterator<Item = Range<u64>>) -> Self {
        let index = |piece: u64| u32::try_from(piece).unwrap_or(u32::MAX);
        let run = |span: Range<u64>| index(span.start / limits::PIECE)..index(span.end.div_ceil(limits::PIECE));
        spans.into_iter().filter(|span| !span.is_empty()).map(run).collect::<Vec<_>>().into()
    }

    /// Every piece of a snapshot of `size` bytes.
    pub fn all(size: u64) -> Self {
        Self::covering(std::iter::once(0..size))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many there are.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|run| u64::from(run.end - run.start)).sum()
    }

    /// Their bytes in a snapshot of `size` bytes, run by run.
    pub fn spans(&self, size: u64) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(move |run| span_of(run.start, size).start..span_of(run.end - 1, size).end)
    }

    /// How many bytes that is.
    pub fn bytes(&self, size: u64) -> u64 {
        self.spans(size).map(|span| span.end - span.start).sum()
    }

    /// Each index, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }

    /// Whether `piece` is one of them.
    pub fn contains(&self, piece: u32) -> bool {
        self.find(piece).is_some()
    }

    /// Those in either set.
    pub fn with(&self, other: &Self) -> Self {
        [self.0.as_slice(), &other.0].concat().into()
    }

    /// Those that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for run in &self.0 {
            let mut start = run.start;
            let first = other.0.partition_point(|gap| gap.end <= run.start);
            for gap in other.0[first..].iter().take_while(|gap| gap.start < run.end) {
                left.push(start..gap.start);
                start = gap.end;
            }
            left.push(start..run.end);
        }
        left.retain(|run| !run.is_empty());
        Self(left)
    }

    /// Those in both sets.
    pub fn common(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    pub(super) fn insert(&mut self, piece: u32) {
        let at = self.0.partition_point(|run| run.end < piece);
        match self.0.get_mut(at) {
            Some(run) if run.end == piece => run.end += 1,
            Some(run) if run.start <= piece + 1 => run.start = run.start.min(piece),
            _ => self.0.insert(at, piece..piece + 1),
        }
        if self.0.get(at + 1).is_some_and(|next| next.start == self.0[at].end) {
            self.0[at].end = self.0.remove(at + 1).end;
        }
    }

    /// Returns whether `piece` was there.
    pub(super) fn remove(&mut self, piece: u32) -> bool {
        let Some(at) = self.find(piece) else { return false };
        let Range { start, end } = self.0[at];
        self.0.splice(at..=at, [start..piece, piece + 1..end].into_iter().filter(|run| !run.is_empty()));
        true
    }

    /// Removes the lowest, at most so many, and gives them.
    pub(super) fn take_first(&mut self, most: u64) -> Self {
        let first: Vec<Range<u32>> = self.iter().take(most as usize).map(|piece| piece..piece + 1).collect();
        let first = Self::from(first);
        *self = self.without(&first);
        first
    }

    fn find(&self, piece: u32) -> Option<usize> {
        let at = self.0.partition_point(|run| run.end <= piece);
        self.0.get(at).filter(|run| run.start <= piece).map(|_| at)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The same random set, twice. Equal `Pieces` have equal runs, so comparing them checks their form too.
    fn random(rng: &mut fastrand::Rng) -> (Pieces, BTreeSet<u32>) {
        let runs: Vec<_> = (0..rng.usize(..6)).map(|_| rng.u32(..24)..rng.u32(..24)).collect();
        (runs.clone().into(), runs.into_iter().flatten().collect())
    }

    fn of(set: impl IntoIterator<Item = u32>) -> Pieces {
        set.into_iter().map(|piece| piece..piece + 1).collect::<Vec<_>>().into()
    }

    #[test]
    fn each_operation_agrees_with_a_plain_set() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let ((mut one, mut model), (other, theirs)) = (random(rng), random(rng));
            assert_eq!(one.iter().collect::<BTreeSet<_>>(), model);
            assert_eq!(one.count(), model.len() as u64);
            assert_eq!(one.with(&other), of(&model | &theirs));
            assert_eq!(one.without(&other), of(&model - &theirs));
            assert_eq!(one.common(&other), of(&model & &theirs));

            let (added, removed) = (rng.u32(..26), rng.u32(..26));
            one.insert(added);
            model.insert(added);
            assert_eq!(one, of(model.clone()));
            assert_eq!(one.remove(removed), model.remove(&removed));
            assert_eq!(one.take_first(3), of(model.iter().copied().take(3)));
            assert_eq!(one, of(model.into_iter().skip(3)));
        }
    }
}
