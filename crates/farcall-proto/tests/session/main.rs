//! Two ends of a session, each a real `Session` and `Assembler`. `world` drives them through random work and
//! faults in virtual time, and the other tests pin one rule each.

mod calls;
mod end;
mod links;
mod message;
mod pair;
mod shortage;
mod turns;
mod weather;
mod world;
mod writing;

use std::ops::Range;

use weather::{Access, Death};
use world::World;

/// Runs `test` for each seed, and names the one that fails.
fn for_seeds(seeds: Range<u64>, test: impl Fn(u64) + std::panic::RefUnwindSafe) {
    for seed in seeds {
        assert!(std::panic::catch_unwind(|| test(seed)).is_ok(), "seed {seed} failed");
    }
}

fn survives(seed: u64, access: Access) {
    let mut world = World::new(seed, access);
    world.work();
    world.settle();
}

fn dies(seed: u64) {
    let access = [Access::Open, Access::Dropped, Access::Refused][seed as usize % 3];
    let death = [Death::Killed, Death::Rebooted, Death::SwitchedOff][seed as usize / 3 % 3];
    let mut world = World::new(seed, access);
    world.work();
    world.bury(death);
}

#[test]
fn a_session_survives_its_links_when_both_ends_can_dial() {
    for_seeds(0..200, |seed| survives(seed, Access::Open));
}

#[test]
fn a_session_survives_its_links_when_one_end_dials_in_vain() {
    for_seeds(200..300, |seed| survives(seed, Access::Dropped));
}

#[test]
fn a_session_survives_its_links_when_one_end_is_refused() {
    for_seeds(300..400, |seed| survives(seed, Access::Refused));
}

#[test]
fn a_death_shows_in_time() {
    for_seeds(400..580, dies);
}

#[test]
#[ignore = "takes a minute"]
fn many_more_seeds() {
    for_seeds(1000..6000, |seed| {
        survives(seed, Access::Open);
        survives(seed, Access::Dropped);
        survives(seed, Access::Refused);
        dies(seed);
    });
}
