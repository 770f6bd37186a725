//! Two workers choose the same channel for each pair of devices, whatever each has registered.

use std::collections::BTreeMap;
use std::io;

use farcall_link::channel::{self, AnyChannel, Arrival, Block, Channel, Route, Shipment};
use farcall_link::{Buffer, Plugin, Pool, Registry};
use farcall_proto::tensor::Device;
use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const KINDS: [&str; 3] = ["cpu", "cuda", "xpu"];
const NAMES: [&str; 4] = ["a", "c", "e", "g"];

/// A channel that is only ever chosen.
#[derive(Clone, Debug)]
struct Declared {
    name: &'static str,
    priority: i32,
    /// By source and target, as `KINDS` orders them.
    pairs: [[bool; 3]; 3],
    same_host_only: bool,
}

impl Plugin for Declared {
    fn name(&self) -> &str {
        self.name
    }

    fn priority(&self) -> i32 {
        self.priority
    }

    fn same_host_only(&self) -> bool {
        self.same_host_only
    }
}

impl Channel for Declared {
    fn serves(&self, source: &str, target: &str) -> bool {
        let index = |kind| KINDS.iter().position(|known| *known == kind).unwrap();
        self.pairs[index(source)][index(target)]
    }

    fn send<'a>(&self, _: Block<'a>, _: &Route, _: &Pool) -> io::Result<Shipment<'a>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn receive(
        &self,
        _: Buffer,
        _: &mut (dyn Iterator<Item = io::Result<Buffer>> + Send),
        _: &Route,
        _: &Pool,
    ) -> io::Result<Arrival> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The priority of each channel that one worker registers, by its place in `NAMES`.
fn priorities() -> impl Strategy<Value = BTreeMap<usize, i32>> {
    btree_map(0..NAMES.len(), prop_oneof![-2..3, any::<i32>(), Just(i32::MIN), Just(i32::MAX)], 0..=NAMES.len())
}

fn choice(ours: &Registry<AnyChannel>, theirs: &Registry<AnyChannel>, near: bool, pair: [&str; 2]) -> Option<String> {
    let shared = ours.shared_with(&theirs.offers(), near);
    let [source, target] = pair.map(|kind| Device { kind: kind.into(), index: 0 });
    shared.iter().find(|channel| channel.serves(&source, &target)).map(|channel| channel.name().to_owned())
}

proptest! {
    #![proptest_config(Config { failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

    #[test]
    fn both_ends_choose_the_best_channel_for_each_pair_of_devices(
        abilities: [([[bool; 3]; 3], bool); NAMES.len()],
        ends in [priorities(), priorities()],
        near: bool,
    ) {
        let declare = |index: usize, priority| {
            let (pairs, same_host_only) = abilities[index];
            Declared { name: NAMES[index], priority, pairs, same_host_only }
        };
        let [one, other] = ends.each_ref().map(|priorities| {
            let mut registry = channel::registry();
            for (&index, &priority) in priorities {
                registry.register(AnyChannel::plain(declare(index, priority))).unwrap();
            }
            registry
        });
        for pair in KINDS.into_iter().flat_map(|source| KINDS.map(|target| [source, target])) {
            let usable = |channel: &Declared| channel.serves(pair[0], pair[1]) && (near || !channel.same_host_only);
            let rank = |index| Some((-i64::from(*ends[0].get(&index)?) - i64::from(*ends[1].get(&index)?), NAMES[index]));
            let ranked = (0..NAMES.len()).filter(|&index| usable(&declare(index, 0))).filter_map(rank);
            let best = ranked.chain((pair == ["cpu", "cpu"]).then_some((0, "basic"))).min().map(|best| best.1.to_owned());
            prop_assert_eq!(&choice(&one, &other, near, pair), &best);
            prop_assert_eq!(&choice(&other, &one, near, pair), &best);
        }
    }
}
