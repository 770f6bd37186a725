//! Actors in simulated groups. A failure prints its seed and the steps that led to it.

mod agent;
mod bad_input;
mod checks;
mod mixes;
mod program;
mod scenes;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use world::World;

/// Plays `scene` in a new world for each seed. Then checks the world at rest, and that it can be emptied.
fn for_seeds(seeds: Range<u64>, members: u32, scene: impl Fn(&mut World)) {
    for seed in seeds {
        let mut world = World::new(seed, members);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            scene(&mut world);
            world.settle();
            world.wind_up();
        }));
        assert!(outcome.is_ok(), "seed {seed} fails after these steps: {:#?}", world.steps());
    }
}
