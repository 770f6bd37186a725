//! Barriers and all-gathers in a simulated group.

mod bad_input;
mod interleavings;
mod moving_on;
mod scale;
mod scenes;
mod world;

use std::panic::{RefUnwindSafe, catch_unwind};

use farcall_proto::WorkerId;
use farcall_proto::gather::Gathers;
use world::{Set, World};

fn id(rank: u32) -> WorkerId {
    WorkerId { rank, incarnation: 7 }
}

/// Rank 1 of four.
fn machine() -> Gathers<u64> {
    let mut machine = Gathers::new(id(1));
    for rank in 0..4 {
        machine.join(id(rank), &format!("w{rank}"));
    }
    machine
}

fn each_seed(count: u64, test: impl Fn(u64) + RefUnwindSafe) {
    for seed in 0..count {
        assert!(catch_unwind(|| test(seed)).is_ok(), "with seed {seed}");
    }
}

/// The living gather once, in any order. None passes before the last has entered, and each gets what the rest gave.
fn meet_in_step(world: &mut World, set: Set) {
    let mut gathers: Vec<_> = world.members(set).into_iter().map(|at| (at, world.gathers(at, set).len())).collect();
    world.rng.shuffle(&mut gathers);
    world.returned.clear();
    for &(at, _) in &gathers {
        assert_eq!(world.returned, [], "passed before {at} had entered");
        let gives = world.rng.bool();
        world.enter(at, set, gives);
        for _ in 0..world.rng.u8(..40) {
            world.step();
        }
    }
    world.settle();
    world.check_pairing(set, &gathers);
}
