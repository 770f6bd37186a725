//! Snapshots in simulated groups. The world checks every read's bytes as it ends.

mod host;
mod world;

use std::time::Duration;

use farcall_proto::limits;
use farcall_proto::share::{Failure, LINGER, Note, Pieces, STALL, Sharing};
use host::SimulatedHost;
use world::{Event, KEY, LATENCY, PIECE_TIME, World, id};

const MINUTE: Duration = Duration::from_secs(60);
const MILLISECOND: Duration = Duration::from_millis(1);
const FOR_EVER: Duration = Duration::from_secs(1 << 20);

fn run_of(pieces: std::ops::Range<u32>) -> Pieces {
    vec![pieces].into()
}

/// A world in which the first worker of each other host begins to read all, in the order of their ranks.
fn fan_out(hosts: u32, workers_per_host: u32, pieces: u32) -> World {
    let mut world = World::new(hosts, workers_per_host, pieces, 0);
    for host in 1..hosts {
        world.plan(Duration::from_micros(host.into()), Event::Read(host * workers_per_host, world.all()));
    }
    world
}

/// When the last live reader had its bytes. Each must have.
fn end_of(world: &mut World) -> Duration {
    world.run_for(MINUTE);
    let live = world.reads.iter().filter(|read| !world.is_dead(read.reader));
    let end = |read: &world::Read| match &read.outcome {
        Some((when, Ok(()))) => *when,
        other => panic!("worker {} has {other:?}", read.reader),
    };
    live.map(end).max().unwrap()
}

#[test]
fn a_few_hosts_form_a_chain_and_take_little_more_than_one() {
    let mut world = fan_out(8, 1, 128);
    assert!(end_of(&mut world) <= 128 * PIECE_TIME + 8 * (PIECE_TIME + 2 * LATENCY));
    assert!(world.sent.values().all(|&pieces| pieces == 128) && world.sent.len() == 7);
}

#[test]
fn no_source_is_left_to_keep_its_last_pieces() {
    let mut world = fan_out(100, 1, 32);
    end_of(&mut world);
    assert_eq!(world.unacknowledged, [].into());
}

#[test]
fn any_number_of_hosts_take_two_transfers_and_a_delay_that_grows_with_its_logarithm() {
    for (hosts, pieces) in [(100_u32, 1), (1000, 1), (1000, 4), (1000, 32), (100, 128), (1000, 128), (1000, 512)] {
        let time = end_of(&mut fan_out(hosts, 1, pieces));
        // A chain may be a quarter as long as its order has pieces, and only some of its hosts have two others to serve.
        let most = 2 * pieces * PIECE_TIME * 9 / 8 + 2 * hosts.ilog2() * (PIECE_TIME + 4 * LATENCY);
        assert!(time <= most, "{hosts} hosts take {time:?} for {pieces} pieces, and may take {most:?}");
    }
}

#[test]
fn of_a_thousand_hosts_each_that_lives_gets_the_bytes() {
    for seed in 0..3 {
        let (mut world, mut rng) = (fan_out(1000, 1, 64), fastrand::Rng::with_seed(seed));
        for _ in 0..200 {
            // Some deaths are seen at once, and some only after a peer timeout.
            let noticed = if rng.bool() { MILLISECOND } else { MINUTE / 2 };
            world.plan(MILLISECOND * rng.u32(..2500), Event::Die(rng.u32(1..1000), noticed));
        }
        assert!(end_of(&mut world) < MINUTE / 2);
    }
}

#[test]
fn only_the_next_host_turns_away_from_one_that_stalls() {
    let mut world = fan_out(6, 1, 128);
    world.plan(50 * PIECE_TIME, Event::Stall(2, FOR_EVER));
    world.run_for(STALL * 2);
    let ended: Vec<u32> = world.reads.iter().filter(|read| read.outcome.is_some()).map(|read| read.reader).collect();
    assert_eq!(ended, [1, 3, 4, 5]);
    assert_eq!([3, 4].map(|rank| world.sent[&rank]), [128, 128]);
    assert!([3, 4, 5].iter().all(|rank| world.received[rank].len() == 128));
}

#[test]
fn a_host_that_is_cut_off_from_the_owner_does_not_hold_up_those_behind_it() {
    let mut world = fan_out(5, 1, 128);
    world.run_for(50 * PIECE_TIME);
    world.cut_off.insert(1);
    world.run_for(STALL * 4);
    let ended: Vec<u32> = world.reads.iter().filter(|read| read.outcome.is_some()).map(|read| read.reader).collect();
    assert_eq!((ended, world.sent[&2], world.sent[&3]), (vec![2, 3, 4], 128, 128));
}

#[test]
fn hosts_that_cannot_reach_each_other_are_served_by_the_owner() {
    let mut world = fan_out(8, 1, 16);
    world.walled.extend(1..8);
    assert!(end_of(&mut world) < 8 * 16 * PIECE_TIME);
    assert_eq!(world.sent, [(0, 7 * 16)].into());
}

#[test]
fn a_host_gets_each_piece_that_its_workers_want_once_and_no_other() {
    let mut world = World::new(4, 2, 100, 0);
    for host in 1..4 {
        world.plan(MILLISECOND * host, Event::Read(2 * host, run_of(10..50)));
        world.plan(MILLISECOND * (host + 10), Event::Read(2 * host + 1, run_of(40..60)));
    }
    end_of(&mut world);
    assert_eq!(world.keepers(), [0, 2, 4, 6]);
    for keeper in [2, 4, 6] {
        let mut pieces = world.received[&keeper].clone();
        pieces.sort_unstable();
        assert_eq!(pieces, (10..60).collect::<Vec<_>>());
    }
    assert_eq!(world.sent[&0], 50);
}

#[test]
fn a_small_order_does_not_make_a_host_look_busy_to_a_large_one() {
    let mut world = World::new(8, 1, 128, 0);
    for host in 1..8 {
        world.plan(MILLISECOND * host, Event::Read(host, run_of(0..1)));
        world.plan(MILLISECOND * (host + 1), Event::Read(host, world.all()));
    }
    assert!(end_of(&mut world) <= 128 * PIECE_TIME * 5 / 4);
}

#[test]
fn the_readers_of_a_keeper_that_fails_share_one_new_copy() {
    for fault in [Event::Die(4, MILLISECOND), Event::Stall(4, FOR_EVER)] {
        let mut world = fan_out(2, 4, 64);
        (5..8).for_each(|reader| world.plan(MILLISECOND, Event::Read(reader, world.all())));
        world.plan(10 * PIECE_TIME, fault);
        world.run_for(MINUTE);
        assert!(world.reads[1..].iter().all(|read| matches!(read.outcome, Some((_, Ok(()))))));
        assert_eq!(world.keepers().iter().filter(|rank| **rank > 4).count(), 1);
    }
}

#[test]
fn a_copy_stays_while_it_is_mapped_and_is_made_again_when_it_is_wanted() {
    let mut world = fan_out(2, 2, 8);
    end_of(&mut world);
    assert_eq!(world.keepers(), [0, 2]);
    world.reads[0].mapped = None;
    world.run_for(2 * LINGER);
    assert_eq!(world.keepers(), [0]);
    world.plan(MILLISECOND, Event::Read(3, world.all()));
    end_of(&mut world);
    assert_eq!((world.keepers(), world.sent[&0]), (vec![0, 2], 16));
}

#[test]
fn the_owners_death_ends_every_read_and_frees_every_copy() {
    let mut world = fan_out(5, 2, 64);
    world.plan(MILLISECOND, Event::Read(3, world.all()));
    world.plan(20 * PIECE_TIME, Event::Die(0, MILLISECOND));
    world.run_for(MINUTE);
    assert!(world.reads.iter().all(|read| matches!(read.outcome, Some((_, Err(Failure::Gone))))));
    assert_eq!(world.keepers(), [0_u32; 0]);
}

#[test]
fn whatever_befalls_the_others_each_read_ends_rightly_and_nothing_is_left() {
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (hosts, per_host, pieces) = (rng.u32(1..8), rng.u32(2..4), [1, 7, 40, 300][rng.usize(..4)]);
        let (mut world, workers) = (World::new(hosts, per_host, pieces, seed), hosts * per_host);
        world.jitter = [Duration::ZERO, 5 * MILLISECOND, 3 * STALL][rng.usize(..3)];
        let spell = [20, 600, 8000][rng.usize(..3)];
        for _ in 0..rng.u32(1..30) {
            let runs: Vec<_> = (0..rng.u32(..3)).map(|_| rng.u32(..pieces)..rng.u32(..=pieces)).collect();
            let wanted = if runs.is_empty() { world.all() } else { runs.into() };
            world.plan(MILLISECOND * rng.u32(..spell), Event::Read(rng.u32(..workers), wanted));
        }
        let mut full = Vec::new();
        for _ in 0..rng.u32(..6) {
            let (when, victim, time) = (MILLISECOND * rng.u32(..spell), rng.u32(1..workers), rng.u32(..8000));
            match rng.u32(..5) {
                0 => world.plan(when, Event::Die(victim, MILLISECOND * time)),
                1 => world.plan(when, Event::Stall(victim, MILLISECOND * time)),
                2 => drop(world.walled.insert(victim)),
                3 => drop(world.sandboxed.insert(victim)),
                _ => {
                    full.push(victim);
                    world.plan(when, Event::Fill(victim));
                }
            }
        }
        // Readers let go of what they have mapped, so that copies come and go.
        for _ in 0..240 {
            world.run_for(Duration::from_secs(1));
            for read in &mut world.reads {
                read.mapped.take_if(|_| rng.u32(..3) == 0);
            }
        }
        for read in world.reads.iter().filter(|read| !world.is_dead(read.reader)) {
            match &read.outcome {
                Some((_, Ok(()))) => {}
                Some((_, Err(Failure::Memory(_)))) => assert!(full.contains(&read.reader), "seed {seed}"),
                other => panic!("with seed {seed}, worker {} has {other:?}", read.reader),
            }
        }
        assert_eq!(world.keepers(), [0], "seed {seed}");
        world.withdraw();
        assert_eq!(world.keepers(), [0_u32; 0], "seed {seed}");
    }
}

#[test]
fn a_note_or_a_piece_that_no_peer_would_send_is_a_violation() {
    let host = SimulatedHost { me: id(1), workers_per_host: 1, files: Default::default(), is_full: Default::default() };
    let (mut machine, size) = (Sharing::new(id(1), host), 2 * limits::PIECE);
    machine.read(0, KEY, size, &Pieces::all(size), id(1));
    machine.effects();

    let beyond = Note::Fill { read: 0, key: KEY, size, pieces: run_of(0..3) };
    assert!(machine.receive(id(2), beyond).unwrap_err().to_string().contains("list of pieces"));
    let greedy = Note::Ask { key: KEY, copy: 1, pieces: run_of(0..u32::MAX) };
    assert!(machine.receive(id(2), greedy).unwrap_err().to_string().contains("pieces asked for"));
    assert!(machine.take_piece(id(0), KEY, 0, Ok(&[0; 8])).unwrap_err().to_string().contains("wrong size"));
    assert_eq!(machine.take_piece(id(0), KEY, u32::MAX, Ok(&[0; 8])), Ok(()));
    assert_eq!(machine.kept().next().unwrap().held, 0);
}
