//! What a barrier costs in a large group.

use crate::world::{ALL, World};

/// Runs a barrier that the workers enter in any order, and returns its notes and their bytes.
fn barrier(world: &mut World) -> (usize, usize) {
    (world.notes, world.bytes) = (0, 0);
    let mut members = world.living();
    world.rng.shuffle(&mut members);
    for &at in &members {
        assert!(world.returned.is_empty());
        world.enter(at, ALL, false);
        world.step();
    }
    world.settle();
    assert_eq!(world.returned.len(), members.len());
    for (at, _, nth) in std::mem::take(&mut world.returned) {
        let outcome = world.workers[at].gathers.get_mut(ALL).unwrap()[nth].outcome.as_mut().unwrap();
        assert_eq!(std::mem::take(outcome).len(), members.len() - 1);
    }
    println!("{} workers: {} notes, {} bytes", members.len(), world.notes, world.bytes);
    (world.notes, world.bytes)
}

#[test]
fn a_barrier_takes_at_most_three_small_notes_for_each_member_and_links_only_to_the_leader() {
    for size in [100, 1000] {
        let mut world = World::new(1, 0..size as u32);
        for _ in 0..2 {
            let (notes, bytes) = barrier(&mut world);
            assert!(notes <= 3 * (size - 1));
            assert!(bytes <= 16 * notes);
        }
        assert!(world.workers[1..].iter().all(|worker| worker.watched.iter().eq(&[0])));
        assert_eq!(world.posted, 0);
    }
}

#[test]
fn a_death_or_a_newcomer_between_barriers_adds_a_few_notes_for_each_member() {
    let mut world = World::new(2, 0..100);
    barrier(&mut world);
    for victim in [50, 0] {
        world.kill(victim);
        assert!(barrier(&mut world).0 <= 500);
    }
    for rank in [50, 0] {
        world.start(rank, &world.living());
        world.settle();
        assert!(barrier(&mut world).0 <= 600);
    }
    assert!(barrier(&mut world).0 <= 300);
}
