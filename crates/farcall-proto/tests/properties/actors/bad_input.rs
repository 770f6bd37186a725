//! Notes that no correct worker would send.

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Actors, Charter, Effect, InstanceId, Note};
use fastrand::Rng;

use super::world::name_of;
use crate::worker;

const WORKERS: [u32; 4] = [0, 1, 2, WorkerId::CLIENT_RANK];

fn any_worker(rng: &mut Rng) -> WorkerId {
    worker(WORKERS[rng.usize(..WORKERS.len())])
}

/// One of so few that notes often concern one that the machine knows.
fn any_instance(rng: &mut Rng) -> InstanceId {
    let actor = ActorId { creator: worker(rng.u32(..2)), serial: rng.u64(..2) };
    InstanceId { actor, generation: [0, 0, 1, 2, u32::MAX][rng.usize(..5)] }
}

fn any_name(rng: &mut Rng) -> String {
    ["", "a"][rng.usize(..2)].into()
}

fn any_note(rng: &mut Rng) -> Note {
    let (instance, name) = (any_instance(rng), any_name(rng));
    let verdict = if rng.bool() { Ok(()) } else { Err(any_worker(rng)) };
    match rng.u32(..12) {
        0 => Note::Claim(instance, name),
        1 => Note::Verdict(instance, verdict),
        2 => Note::Placed(instance, verdict),
        3 => Note::Announce(instance, rng.bool().then_some(name)),
        4 => Note::Withdraw(instance),
        5 => Note::Ask(instance, rng.bool().then_some(0)),
        6 => Note::Await(instance.actor),
        7 => Note::Dismiss(instance.actor),
        8 => Note::Over(instance.actor),
        9 => Note::Stop(instance),
        10 => Note::Superseded(instance),
        _ => Note::Stopped(instance),
    }
}

#[test]
fn any_notes_leave_nothing_behind_once_their_senders_are_lost() {
    for seed in 0..1000 {
        let (mut rng, me) = (Rng::with_seed(seed), worker(0));
        let mut machine = Actors::new(me);
        for rank in WORKERS {
            machine.join(worker(rank), &name_of(rank));
        }
        let mut used = Vec::new();
        for number in 0..200 {
            let (instance, name) = (any_instance(&mut rng), any_name(&mut rng));
            let peer = worker(WORKERS[rng.usize(1..WORKERS.len())]);
            used.push(instance);
            match rng.u32(..16) {
                0 | 1 => drop(machine.own(instance, rng.bool().then_some(name))),
                2 => machine.follow(instance, peer, (), rng.bool(), 2),
                3 => machine.look_up(0, name),
                4 => machine.stop(number, instance, peer, rng.u32(..2)),
                5 if instance.actor.creator == me => {
                    let (name, class) = (Some(name), String::new());
                    let charter = Charter { instance, name, class, concurrency: 1, restarts: 2, own_thread: false };
                    machine.abandon(instance.actor);
                    machine.create(&charter, peer, vec![name_of(1), name_of(2)]);
                }
                _ => machine.receive(peer, any_note(&mut rng)),
            }
            assert!(!machine.effects().iter().any(|effect| matches!(effect, Effect::Send(to, _) if *to == me)));
        }
        for rank in &WORKERS[1..] {
            machine.lose(worker(*rank));
        }
        machine.end_lookup(0);
        for instance in used {
            machine.disown(instance);
            machine.unfollow(instance.actor);
            machine.abandon(instance.actor);
        }
        machine.effects();
        assert!(machine.is_empty(), "seed {seed}");
    }
}
