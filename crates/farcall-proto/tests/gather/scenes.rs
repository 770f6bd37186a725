//! Particular histories, each in many orders of delivery.

use farcall_proto::gather::Progress;

use crate::world::{ALL, World};
use crate::{each_seed, meet_in_step};

#[test]
fn a_newcomer_of_any_rank_pairs_with_the_gather_that_waits() {
    each_seed(300, |seed| {
        let mut world = World::new(seed, [1, 3, 5]);
        let earlier = seed as usize % 3;
        for _ in 0..earlier {
            meet_in_step(&mut world, ALL);
        }
        world.enter(0, ALL, true);
        world.enter(1, ALL, seed % 2 == 0);
        world.settle();
        let rank = 2 * world.rng.u32(..4);
        let newcomer = world.start(rank, &[0, 1, 2]);
        world.settle();
        world.enter(2, ALL, true);
        world.settle();
        assert!((0..3).all(|at| world.is_busy(at, ALL)));
        world.enter(newcomer, ALL, seed % 5 < 2);
        world.settle();
        world.check_pairing(ALL, &[(0, earlier), (1, earlier), (2, earlier), (newcomer, 0)]);
    });
}

#[test]
fn a_value_reaches_a_newcomer_that_enters_at_once() {
    each_seed(300, |seed| {
        let mut world = World::new(seed, 0..3);
        world.enter(0, ALL, false);
        world.enter(1, ALL, true);
        let newcomer = world.start(3, &[0, 1, 2]);
        world.enter(newcomer, ALL, false);
        while !world.workers[..2].iter().all(|worker| worker.known.contains(&newcomer)) {
            world.step();
        }
        world.enter(2, ALL, false);
        world.settle();
        let outcome = world.gathers(newcomer, ALL)[0].outcome.as_ref().unwrap();
        assert!(outcome.contains(&(world.ids[1], Some((1, 0)))));
    });
}

#[test]
fn a_restarted_leader_that_first_gathers_alone_pairs_with_the_survivors_next() {
    each_seed(100, |seed| {
        let mut world = World::new(seed, 0..3);
        for _ in 0..seed % 4 {
            meet_in_step(&mut world, ALL);
        }
        world.kill(0);
        let successor = world.start(0, &[]);
        for _ in 0..seed % 5 {
            world.enter(successor, ALL, true);
        }
        world.settle();
        meet_in_step(&mut world, ALL);
    });
}

#[test]
fn those_that_leave_as_soon_as_they_return_are_in_every_outcome() {
    each_seed(300, |seed| {
        let mut world = World::new(seed, 0..4);
        for at in 0..4 {
            let gives = world.rng.bool();
            world.enter(at, ALL, gives);
        }
        while world.step() {
            while let Some((at, ..)) = world.returned.pop() {
                world.leave(at);
            }
        }
        world.check_pairing(ALL, &[(0, 0), (1, 0), (2, 0), (3, 0)]);
    });
}

#[test]
fn a_member_that_never_watched_the_dead_leaves_them_out() {
    each_seed(100, |seed| {
        let mut world = World::new(seed, 0..4);
        meet_in_step(&mut world, ALL);
        world.kill(2);
        meet_in_step(&mut world, ALL);
        assert!(world.living().iter().all(|at| world.workers[*at].lost.contains(&2)));
    });
}

#[test]
fn values_that_nobody_takes_are_handed_back() {
    each_seed(100, |seed| {
        let mut world = World::new(seed, 0..3);
        for at in 0..3 {
            world.enter(at, ALL, true);
            world.time_out(at, ALL);
        }
        world.settle();
        world.enter(2, ALL, true);
        world.settle();
        world.leave(2);
        assert_eq!((world.posted, world.freed), (8, 8));
    });
}

#[test]
fn a_gather_whose_first_deposit_cannot_start_does_not_count() {
    each_seed(50, |seed| {
        let mut world = World::new(seed, 0..3);
        let at = seed as usize % 3;
        world.enter((at + 1) % 3, ALL, true);
        world.settle();
        let machine = &mut world.workers[at].machine;
        let ticket = machine.enter(None, true).unwrap();
        assert!(matches!(machine.poll(ticket), Progress::Deposit(_)));
        machine.withdraw(ticket);
        world.enter(at, ALL, true);
        world.enter((at + 2) % 3, ALL, false);
        world.settle();
        world.check_pairing(ALL, &[(0, 0), (1, 0), (2, 0)]);
    });
}

#[test]
fn a_member_whose_deposits_fail_is_left_out_and_holds_nobody_up() {
    let mut world = World::new(0, 0..3);
    let machine = &mut world.workers[1].machine;
    let ticket = machine.enter(None, true).unwrap();
    assert_eq!(machine.poll(ticket), Progress::Deposit(world.ids[0]));
    assert_eq!(machine.poll(ticket), Progress::Deposit(world.ids[2]));
    machine.withdraw(ticket);
    machine.deposited(ticket);
    world.enter(0, ALL, true);
    world.enter(2, ALL, true);
    world.settle();
    world.check_pairing(ALL, &[(0, 0), (2, 0)]);
    meet_in_step(&mut world, ALL);
}
