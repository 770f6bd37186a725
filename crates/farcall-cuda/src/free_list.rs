//! The parts of one buffer that hold no block.

use std::collections::BTreeMap;
use std::ops::Range;

/// Runs of bytes, of which no two touch.
pub struct FreeList {
    /// Each run's end, by its start.
    runs: BTreeMap<u64, u64>,
}

impl FreeList {
    pub fn new(all: Range<u64>) -> Self {
        Self { runs: BTreeMap::from([(all.start, all.end)]) }
    }

    /// The first `length` bytes of the first run that has as many.
    pub fn take(&mut self, length: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.runs.iter().find(|(start, end)| *end - *start >= length)?;
        self.runs.remove(&start);
        if start + length < end {
            self.runs.insert(start + length, end);
        }
        Some(start..start + length)
    }

    /// The length of the longest run.
    pub fn longest(&self) -> u64 {
        self.runs.iter().map(|(start, end)| end - start).max().unwrap_or(0)
    }

    /// Takes back what [`take`](Self::take) gave.
    pub fn give_back(&mut self, run: Range<u64>) {
        let before = self.runs.range(..run.start).next_back().filter(|(_, end)| **end == run.start);
        let start = before.map_or(run.start, |(start, _)| *start);
        let end = self.runs.remove(&run.end).unwrap_or(run.end);
        self.runs.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_byte_is_given_twice_or_lost(steps in prop::collection::vec((1..30u64, any::<Option<Index>>()), 0..80)) {
            let (mut list, mut taken) = (FreeList::new(10..110), Vec::<Range<u64>>::new());
            for (length, returned) in steps {
                let is_free = |byte: &u64| !taken.iter().any(|run| run.contains(byte));
                let fits = (10..=110 - length).any(|start| (start..start + length).all(|byte| is_free(&byte)));
                prop_assert_eq!(list.longest() >= length, fits);
                let run = list.take(length);
                prop_assert_eq!(run.is_some(), fits);
                if let Some(run) = run {
                    prop_assert!(run.start >= 10 && run.end <= 110 && run.end - run.start == length);
                    prop_assert!(run.clone().all(|byte| is_free(&byte)));
                    taken.push(run);
                }
                if let Some(returned) = returned.filter(|_| !taken.is_empty()) {
                    list.give_back(taken.swap_remove(returned.index(taken.len())));
                }
            }
            for run in taken {
                list.give_back(run);
            }
            prop_assert_eq!(list.take(100), Some(10..110));
        }
    }
}
