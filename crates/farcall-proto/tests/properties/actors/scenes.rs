//! Known races, each in many orders.

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Course, Ending, InstanceId, Note};

use super::for_seeds;
use super::world::{Event, Message, State, World};
use crate::worker;

const SEEDS: std::ops::Range<u64> = 0..200;
const NAME: &str = "counter";

/// An actor of w0's on w1, with or without a name, to which `follower` has a handle.
fn followed_actor(world: &mut World, follower: WorkerId, restarts: u32, candidates: &[u32]) -> ActorId {
    let name = world.rng.bool().then_some(NAME);
    let actor = world.create(worker(0), name, restarts, candidates);
    world.settle();
    world.pass_on(worker(0), follower, actor);
    world.settle();
    actor
}

#[test]
fn of_two_claims_to_one_name_exactly_one_wins() {
    for_seeds(0..1000, 4, |world| {
        let creators = [worker(0), world.join(WorkerId::CLIENT_RANK), worker(1)];
        let claims = [0, 1].map(|_| {
            let (creator, owner) = (creators[world.rng.usize(..3)], world.rng.u32(..4));
            let restarts = world.rng.u32(..2);
            world.step_some(4);
            world.create(creator, Some(NAME), restarts, &[owner])
        });
        world.settle();
        let (winners, losers): (Vec<_>, Vec<_>) = claims.iter().partition(|actor| !world.running(**actor).is_empty());
        assert_eq!(winners.len(), 1);
        assert_eq!(world.actors[winners[0]].placement, Some(Ok(())));
        assert!(matches!(world.actors[losers[0]].placement, Some(Err(Ending::NameTaken(_)))));
    });
}

#[test]
fn an_owner_that_dies_during_a_restart_is_replaced_by_the_next_candidate() {
    for_seeds(SEEDS, 4, |world| {
        let client = world.join(WorkerId::CLIENT_RANK);
        let actor = followed_actor(world, client, 2, &[1, 2, 3]);
        world.kill(worker(1));
        world.run_until(|world| world.actors[&actor].generation == 1);
        world.step_some(15);
        world.call(client, actor);
        world.kill(worker(2));
        world.settle();
        assert_eq!(world.running(actor), [(2, worker(3))]);
        assert_eq!(world.position(client, actor).owner, worker(3));
    });
}

#[test]
fn an_actor_outlives_its_creator_but_is_not_restarted() {
    for_seeds(SEEDS, 4, |world| {
        let actor = followed_actor(world, worker(3), 2, &[1, 2]);
        world.kill(worker(0));
        world.settle();
        assert_eq!(world.running(actor), [(0, worker(1))]);
        world.kill(worker(1));
        world.settle();
        assert_eq!(world.running(actor), []);
        assert!(world.workers[&worker(3)].waiting.is_empty());
    });
}

#[test]
fn no_call_waits_on_for_a_creator_that_dies_during_a_restart() {
    for_seeds(SEEDS, 4, |world| {
        let actor = followed_actor(world, worker(3), 2, &[1, 2]);
        world.kill(worker(1));
        world.step_some(12);
        world.call(worker(3), actor);
        world.kill(worker(0));
        world.settle();
        assert!(world.workers[&worker(3)].waiting.is_empty());
    });
}

#[test]
fn an_owner_that_only_the_creator_has_lost_gives_way() {
    for_seeds(SEEDS, 4, |world| {
        let actor = followed_actor(world, worker(3), 1, &[1, 2]);
        world.cut(worker(0), worker(1));
        world.settle();
        assert_eq!(world.running(actor), [(1, worker(2))]);
        assert_eq!(world.instances[&InstanceId { actor, generation: 0 }].state, State::Ended(Ending::Superseded));
        assert_eq!(world.position(worker(3), actor).owner, worker(2));
    });
}

#[test]
fn a_follower_that_has_heard_from_an_owner_which_gave_way_calls_it_no_more() {
    for_seeds(SEEDS, 4, |world| {
        let actor = followed_actor(world, worker(3), 1, &[1, 2]);
        world.cut(worker(0), worker(1));
        let is_unheard =
            |event: &Event| matches!(event, Event::Deliver { from, to, .. } if (*from, *to) == (worker(1), worker(3)));
        world.run_until(|world| world.instances[&InstanceId { actor, generation: 0 }].state != State::Running);
        world.run_until(|world| !world.pending.iter().any(is_unheard));
        assert!(matches!(world.course(worker(3), actor), Some(Course::Wait | Course::Call(1, _))));
        world.settle();
    });
}

#[test]
fn an_owner_that_has_lost_its_successor_gives_way_when_it_gets_a_handle_to_that() {
    for_seeds(SEEDS, 3, |world| {
        let actor = followed_actor(world, worker(2), 1, &[1, 0]);
        world.cut(worker(0), worker(1));
        world.run_until(|world| world.position(worker(2), actor).instance.generation == 1);
        world.pass_on(worker(2), worker(1), actor);
        world.settle();
        assert_eq!(world.running(actor), [(1, worker(0))]);
    });
}

#[test]
fn a_name_is_kept_and_calls_wait_until_the_only_candidate_comes_back() {
    for_seeds(SEEDS, 3, |world| {
        let actor = world.create(worker(0), Some(NAME), 1, &[1]);
        world.look_up(worker(2), NAME);
        world.settle();
        world.kill(worker(1));
        let rival = world.create(worker(2), Some(NAME), 0, &[2]);
        world.settle();
        assert!(matches!(world.actors[&rival].placement, Some(Err(Ending::NameTaken(_)))));
        assert!(world.workers[&worker(2)].waiting.contains(&actor));
        let second_life = world.join(1);
        world.settle();
        assert_eq!(world.running(actor), [(1, second_life)]);
    });
}

#[test]
fn a_restart_wins_against_a_new_claim_to_its_name() {
    for_seeds(SEEDS, 4, |world| {
        let actor = world.create(worker(3), Some(NAME), 1, &[0, 2]);
        world.settle();
        world.kill(worker(0));
        world.step_some(6);
        // Its creator's lower rank would let the rival win between two new claims.
        let rival = world.create(worker(1), Some(NAME), 0, &[1]);
        world.settle();
        assert_eq!((world.running(actor), world.running(rival)), (vec![(1, worker(2))], vec![]));
    });
}

#[test]
fn a_name_is_free_as_soon_as_a_stop_has_finished() {
    for_seeds(0..1000, 4, |world| {
        let (stopper, restarts) = (world.join(WorkerId::CLIENT_RANK), world.rng.u32(..3));
        let actor = world.create(worker(0), Some(NAME), restarts, &[1, 2]);
        world.look_up(stopper, NAME);
        world.run_until(|world| world.workers[&stopper].handles.contains_key(&actor));
        if world.rng.bool() {
            world.kill(worker(1));
        }
        world.step_some(12);
        world.stop(stopper, actor);
        world.run_until(|world| world.workers[&stopper].stops.is_empty());
        let heir = world.create(stopper, Some(NAME), 0, &[3]);
        world.settle();
        assert_eq!((world.running(actor), world.running(heir)), (vec![], vec![(0, worker(3))]));
    });
}

#[test]
fn a_stop_does_not_overtake_the_request_that_makes_its_actor() {
    for_seeds(SEEDS, 3, |world| {
        let actor = world.create(worker(0), None, 0, &[1]);
        world.pass_on(worker(0), worker(2), actor);
        world.run_until(|world| world.workers[&worker(2)].handles.contains_key(&actor));
        world.stop(worker(2), actor);
        world.settle();
        assert_eq!(world.running(actor), []);
    });
}

#[test]
fn a_handle_from_a_worker_that_has_lost_the_owner_still_leads_to_it() {
    for_seeds(SEEDS, 4, |world| {
        let actor = world.create(worker(0), Some(NAME), 1, &[1]);
        world.look_up(worker(2), NAME);
        world.settle();
        world.cut(worker(2), worker(1));
        world.pass_on(worker(2), worker(3), actor);
        world.settle();
        assert!(world.position(worker(3), actor).count.is_some());
    });
}

#[test]
fn a_handle_may_arrive_before_the_news_of_its_owner() {
    for_seeds(SEEDS, 2, |world| {
        let owner = world.join(2);
        world.learn(worker(0), owner);
        let actor = world.create(worker(0), None, 1, &[2]);
        world.pass_on(worker(0), worker(1), actor);
        world.settle();
        assert!(world.workers[&worker(1)].waiting.is_empty());
    });
}

#[test]
fn a_request_that_arrives_after_the_news_of_its_successor_makes_nothing() {
    for_seeds(SEEDS, 3, |world| {
        let actor = world.create(worker(0), None, 1, &[1, 2]);
        let request = world.pending.pop().unwrap();
        world.cut(worker(0), worker(1));
        world.pending.retain(|event| !matches!(event, Event::Notice { .. }));
        world.run_until(|world| world.pending.is_empty());
        world.pending.push(request);
        world.step();
        assert_eq!(world.running(actor), [(1, worker(2))]);
        world.cut(worker(1), worker(0));
    });
}

#[test]
fn a_creator_repeats_another_clients_stop_that_has_overtaken_its_request() {
    for_seeds(SEEDS, 2, |world| {
        let [creator, stopper] = [0, 1].map(|_| world.join(WorkerId::CLIENT_RANK));
        world.settle();
        let actor = world.create(creator, None, 0, &[1]);
        let request = world.pending.pop().unwrap();
        for (from, to) in [(creator, worker(0)), (worker(0), stopper)] {
            world.pass_on(from, to, actor);
            world.step();
        }
        world.stop(stopper, actor);
        world.run_until(|world| world.pending.is_empty());
        world.pending.push(request);
        world.settle();
        assert_eq!(world.running(actor), []);
    });
}

#[test]
fn without_the_creator_a_stop_goes_to_the_latest_instance_that_was_announced() {
    for_seeds(SEEDS, 4, |world| {
        let actor = followed_actor(world, worker(3), 1, &[1, 2]);
        let is_its_question = |event: &Event| match event {
            Event::Deliver { from, message: Message::Note(Note::Ask(..)), .. } => *from == worker(3),
            _ => false,
        };
        world.kill(worker(1));
        world.run_until(|world| world.pending.iter().any(is_its_question));
        world.kill(worker(0));
        world.stop(worker(3), actor);
        world.settle();
        assert_eq!(world.running(actor), []);
    });
}
