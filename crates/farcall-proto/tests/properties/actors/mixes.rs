//! Programs and failures at random.

use farcall_proto::WorkerId;
use farcall_proto::actors::ActorId;

use super::for_seeds;
use super::world::World;

const RANKS: u32 = 5;
const NAMES: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Failures {
    None,
    Deaths,
    DeathsAndPartitions,
}

fn play(world: &mut World, failures: Failures) {
    // Few steps between the actions leave much in flight, and many let actors grow old.
    let pace = 1 << world.rng.u32(..6);
    for _ in 0..world.rng.u32(..50) {
        let Some(id) = world.rng.choice(world.workers.keys().copied()) else { return };
        match world.rng.u32(..20) {
            0..3 => create(world, id),
            3..5 => {
                let name = NAMES[world.rng.usize(..NAMES.len())];
                world.look_up(id, name);
            }
            5 => world.give_up_lookups(id),
            6..8 => join(world),
            8..10 if failures >= Failures::Deaths => world.kill(id),
            10..12 if failures == Failures::DeathsAndPartitions => {
                if let Some(peer) = any_peer(world, id) {
                    world.cut(id, peer);
                }
            }
            _ => use_a_handle(world, id),
        }
        world.step_some(pace);
    }
}

fn any_peer(world: &mut World, id: WorkerId) -> Option<WorkerId> {
    world.rng.choice(world.workers[&id].peers.iter().copied()).filter(|peer| *peer != id)
}

fn create(world: &mut World, id: WorkerId) {
    let mut candidates: Vec<u32> = (0..RANKS).collect();
    world.rng.shuffle(&mut candidates);
    candidates.truncate(world.rng.usize(1..=4));
    let (name, restarts) = (NAMES.get(world.rng.usize(..=NAMES.len())), world.rng.u32(..4));
    if world.first_live(id, &candidates[..1]).is_some() {
        world.create(id, name.copied(), restarts, &candidates);
    }
}

fn join(world: &mut World) {
    let rank = world.rng.u32(..RANKS);
    if world.workers.keys().all(|id| id.rank != rank) {
        world.join(rank);
    } else if world.workers.keys().filter(|id| id.is_client()).count() < 2 {
        world.join(WorkerId::CLIENT_RANK);
    }
}

fn use_a_handle(world: &mut World, id: WorkerId) {
    let Some(actor) = world.rng.choice(world.workers[&id].handles.keys().copied()) else { return };
    match world.rng.u32(..8) {
        0 => world.stop(id, actor),
        1 if !is_stopping(world, id, actor) => world.drop_handle(id, actor),
        2 | 3 => world.call(id, actor),
        _ => {
            // A program gets a named actor's handle only once that has its name.
            let record = &world.actors[&actor];
            let has_handle = record.charter.name.is_none() || record.placement == Some(Ok(()));
            if let Some(peer) = any_peer(world, id).filter(|_| has_handle) {
                world.pass_on(id, peer, actor);
            }
        }
    }
}

/// A stop keeps its handle until it has finished.
fn is_stopping(world: &World, id: WorkerId, actor: ActorId) -> bool {
    world.workers[&id].stops.values().any(|stop| stop.actor == actor)
}

#[test]
fn any_program_keeps_the_rules() {
    for_seeds(0..500, 3, |world| play(world, Failures::None));
}

#[test]
fn any_program_keeps_the_rules_while_workers_die() {
    for_seeds(0..2000, 4, |world| play(world, Failures::Deaths));
}

#[test]
fn any_program_keeps_the_rules_while_workers_die_and_lose_each_other() {
    for_seeds(0..2000, 4, |world| play(world, Failures::DeathsAndPartitions));
}

#[test]
#[ignore = "takes about a minute"]
fn many_more_programs_keep_the_rules() {
    for failures in [Failures::None, Failures::Deaths, Failures::DeathsAndPartitions] {
        for_seeds(2000..42_000, 4, |world| play(world, failures));
    }
}
