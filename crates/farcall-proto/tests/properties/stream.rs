use std::collections::VecDeque;

use farcall_proto::limits::{FIRST_ITEMS, ITEM_BYTES, MESSAGE, MOST_ITEMS};
use farcall_proto::stream::{Allowance, Grant, Intake};
use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::*;

/// The sizes among which a stream's items are chosen.
fn sizes() -> impl Strategy<Value = Vec<u64>> {
    let edges = prop::sample::select(vec![0, ITEM_BYTES / 4 - 1, ITEM_BYTES / 4, ITEM_BYTES - 1, ITEM_BYTES, MESSAGE]);
    vec(prop_oneof![4 => 0..4096u64, 2 => 0..ITEM_BYTES / 32, 1 => edges], 1..4)
}

/// An honest writer and its reader. Items arrive in order, and grants in any.
#[derive(Default)]
struct Stream {
    allowance: Allowance,
    intake: Intake,
    sent: VecDeque<u64>,
    arrived: VecDeque<u64>,
    grants: Vec<Grant>,
    /// The bytes of the items that are made and not taken.
    bytes_ahead: u64,
    has_waited: bool,
    taken: u32,
}

impl Stream {
    fn write(&mut self, size: u64) {
        if self.allowance.has_room() {
            let most = if self.has_waited { MOST_ITEMS } else { FIRST_ITEMS };
            assert!(self.sent.len() + self.arrived.len() < most as usize && self.bytes_ahead < ITEM_BYTES);
            self.allowance.spend(size);
            self.sent.push_back(size);
            self.bytes_ahead += size;
        }
    }

    fn deliver_item(&mut self) {
        if let Some(size) = self.sent.pop_front() {
            self.intake.arrive(size).expect("the writer is honest");
            self.arrived.push_back(size);
        }
    }

    fn read(&mut self) {
        let Some(size) = self.arrived.pop_front() else {
            self.has_waited = true;
            return self.intake.note_wait();
        };
        self.grants.extend(self.intake.take(size));
        self.bytes_ahead -= size;
        self.taken += 1;
    }

    fn deliver_grant(&mut self, rng: &mut Rng) {
        if let Some(index) = rng.choice(0..self.grants.len()) {
            self.allowance.refund(self.grants.swap_remove(index));
        }
    }

    /// Lets each party act in bursts, until the reader has taken `count` items.
    fn run(&mut self, count: u32, sizes: &[u64], rng: &mut Rng) {
        while self.taken < count {
            let (party, longest_burst) = (rng.u8(..4), 1 << rng.u32(..12));
            for _ in 0..rng.u32(1..=longest_burst) {
                match party {
                    0 => self.write(sizes[rng.usize(..sizes.len())]),
                    1 => self.deliver_item(),
                    2 => self.read(),
                    _ => self.deliver_grant(rng),
                }
            }
            let is_quiet = self.sent.is_empty() && self.arrived.is_empty() && self.grants.is_empty();
            assert!(!is_quiet || self.allowance.has_room(), "the writer and the reader wait for each other");
        }
    }

    /// Lets the writer use all that has been granted, and every item arrive.
    fn fill(&mut self, size: u64, rng: &mut Rng) {
        while !self.grants.is_empty() {
            self.deliver_grant(rng);
        }
        while self.allowance.has_room() {
            self.write(size);
        }
        while !self.sent.is_empty() {
            self.deliver_item();
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn an_honest_writer_is_bounded_and_never_refused_or_starved(sizes in sizes(), seed: u64) {
        let mut stream = Stream::default();
        stream.run(3000, &sizes, &mut Rng::with_seed(seed));
    }

    #[test]
    fn the_first_item_beyond_all_grants_is_refused(sizes in sizes(), count in 0..1500u32, seed: u64) {
        let (mut stream, mut rng) = (Stream::default(), Rng::with_seed(seed));
        stream.run(count, &sizes, &mut rng);
        stream.fill(sizes[0], &mut rng);
        prop_assert!(stream.intake.arrive(0).is_err());
    }

    #[test]
    fn no_grant_lifts_the_limits(grants in vec(any::<(u32, u64)>(), 1..8), sizes in sizes()) {
        let (mut allowance, size) = (Allowance::default(), sizes[0]);
        for (items, bytes) in grants {
            allowance.refund(Grant { items, bytes });
        }
        let mut made = 0;
        while allowance.has_room() {
            prop_assert!(made < u64::from(MOST_ITEMS) && made * size < ITEM_BYTES);
            allowance.spend(size);
            made += 1;
        }
    }
}

#[test]
fn the_count_grows_to_its_limit_only_for_a_reader_that_waits() {
    for (waits, expected) in [(false, FIRST_ITEMS), (true, MOST_ITEMS)] {
        let (mut stream, mut rng, mut furthest) = (Stream::default(), Rng::with_seed(0), 0);
        for _ in 0..20 {
            stream.fill(1, &mut rng);
            furthest = furthest.max(stream.arrived.len());
            for _ in 0..stream.arrived.len() + usize::from(waits) {
                stream.read();
            }
        }
        assert_eq!(furthest, expected as usize);
    }
}
