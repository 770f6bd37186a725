//! Random orders of gathers, timeouts, deaths and joins.

use crate::world::{ALL, Set, World, index};
use crate::{each_seed, meet_in_step};

const SETS: [Set; 3] = [ALL, &[1, 2, 3], &[0, 2]];

/// A worker that is free begins a gather. Now and then a busy one does too, as from a second thread.
fn maybe_enter(world: &mut World, at: usize, set: Set) {
    let waits = world.gathers(at, set).iter().any(|gather| !gather.given_up && gather.outcome.is_none());
    if world.members(set).contains(&at) && (!waits || world.rng.u8(..8) == 0) {
        let gives = world.rng.u8(..3) == 0;
        world.enter(at, set, gives);
    }
}

/// With no newcomers, each worker's nth gather pairs with every other's.
fn check_returns(world: &mut World) {
    for (at, set, nth) in std::mem::take(&mut world.returned) {
        let outcome = world.gathers(at, set)[nth].outcome.as_ref().unwrap();
        for (id, value) in outcome {
            let theirs = world.gathers(index(*id), set).get(nth).expect("a member is listed before it has entered");
            assert_eq!(*value, theirs.gives.then_some((index(*id), nth)));
        }
        for other in world.members(set) {
            let listed = outcome.iter().any(|(id, _)| index(*id) == other);
            assert!(listed || other == at || world.workers[at].lost.contains(&other), "{at} passed without {other}");
        }
    }
}

#[test]
fn gathers_pair_up_and_end_despite_deaths_timeouts_and_workers_that_lose_each_other() {
    each_seed(3000, |seed| {
        let mut world = World::new(seed, 0..4 + seed as u32 % 3);
        for _ in 0..world.rng.usize(..600) {
            let living = world.living();
            let (at, other) = (living[world.rng.usize(..living.len())], living[world.rng.usize(..living.len())]);
            let set = SETS[world.rng.usize(..SETS.len())];
            match world.rng.u32(..400) {
                0 if living.len() > 1 => world.kill(at),
                1 if living.len() > 1 => world.kill(living[0]),
                2 | 3 if at != other => world.lose(at, other),
                4..12 => world.time_out(at, set),
                12..80 => maybe_enter(&mut world, at, set),
                _ => drop(world.step()),
            }
            check_returns(&mut world);
        }
        for set in SETS {
            let members = world.members(set);
            let most = members.iter().map(|at| world.gathers(*at, set).len()).max().unwrap_or(0);
            for &at in &members {
                while world.gathers(at, set).len() < most {
                    world.enter(at, set, false);
                }
            }
            while world.step() {
                check_returns(&mut world);
            }
            check_returns(&mut world);
            for at in members {
                assert!(!world.is_busy(at, set), "{at} hangs");
                assert!(world.gathers(at, set).iter().all(|gather| gather.given_up || gather.outcome.is_some()));
            }
        }
    });
}

/// Those with no gather under way begin one, until none has.
fn catch_up(world: &mut World, set: Set) {
    for _ in 0..200 {
        world.settle();
        let members = world.members(set);
        let free: Vec<usize> = members.iter().copied().filter(|at| !world.is_busy(*at, set)).collect();
        if free.len() == members.len() {
            return;
        }
        assert!(!free.is_empty(), "all have entered, and all hang");
        for at in free {
            world.enter(at, set, false);
        }
    }
    panic!("the workers never fall into step");
}

#[test]
fn newcomers_wait_for_all_that_were_there_and_fall_into_step() {
    each_seed(3000, |seed| {
        let mut world = World::new(seed, 2..5);
        let set: Set = if seed % 4 == 0 { &[0, 2, 3, 5] } else { ALL };
        // For each newcomer, how many gathers each member had behind it when the newcomer started.
        let mut arrivals: Vec<(usize, Vec<(usize, usize)>)> = Vec::new();
        for _ in 0..world.rng.usize(..600) {
            let living = world.living();
            let at = living[world.rng.usize(..living.len())];
            match world.rng.u32(..300) {
                0 if living.len() > 1 => world.kill(at),
                1 if living.len() > 1 => world.kill(*living.iter().min_by_key(|at| world.ids[**at]).unwrap()),
                2..6 => {
                    let rank = world.rng.u32(..6);
                    if living.iter().all(|at| world.ids[*at].rank != rank) {
                        let behind = |at: usize| {
                            let last = world.gathers(at, set).iter().rposition(|gather| gather.outcome.is_some());
                            (at, last.map_or(0, |nth| nth + 1))
                        };
                        let there = world.members(set).into_iter().map(behind).collect();
                        arrivals.push((world.start(rank, &living), there));
                    }
                }
                6..10 => world.time_out(at, set),
                10..60 => maybe_enter(&mut world, at, set),
                _ => drop(world.step()),
            }
            for (at, _, nth) in std::mem::take(&mut world.returned) {
                let Some((_, there)) = arrivals.iter().find(|(newcomer, _)| *newcomer == at) else { continue };
                for &(other, behind) in there.iter().filter(|(other, _)| world.workers[*other].alive) {
                    assert!(world.gathers(other, set).len() > behind, "gather {nth} of {at} passed without {other}");
                }
            }
        }
        catch_up(&mut world, set);
        meet_in_step(&mut world, set);
        meet_in_step(&mut world, set);
    });
}

#[test]
fn workers_that_start_out_as_strangers_fall_into_step() {
    each_seed(1000, |seed| {
        let mut world = World::new(seed, []);
        for rank in 0..5 {
            world.start(rank, &[]);
        }
        for _ in 0..world.rng.usize(..200) {
            let at = world.rng.usize(..5);
            if world.rng.u8(..3) == 0 {
                maybe_enter(&mut world, at, ALL);
            } else {
                world.step();
            }
        }
        catch_up(&mut world, ALL);
        meet_in_step(&mut world, ALL);
    });
}
