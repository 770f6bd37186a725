use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use farcall::{Builder, Event, Member, Worker};
use tempfile::TempDir;

use crate::{DEADLINE, TRANSPORTS, Turnstile, assert_fails, backend, builder, group, in_groups, together, until};

fn naming(builder: Builder) -> Builder {
    builder.function("name", |context, ()| Ok(context.worker().me().name().to_owned()))
}

#[test]
fn every_worker_knows_the_members_by_rank() {
    in_groups(naming, |workers: &[_; 4]| {
        for worker in workers {
            assert_eq!(worker.members(), workers.each_ref().map(Worker::me));
            assert_eq!(worker.members().iter().map(Member::rank).collect::<Vec<_>>(), [0, 1, 2, 3]);
            (0..4).for_each(|rank| assert_eq!(worker.call(rank, "name", ()), Ok(format!("w{rank}"))));
        }
    });
}

#[test]
fn nobody_leaves_a_barrier_before_all_have_entered() {
    in_groups(naming, |workers: &[_; 3]| {
        let entered = AtomicU32::new(0);
        together(workers, |worker| {
            for round in 1..=50 {
                entered.fetch_add(1, SeqCst);
                worker.barrier().unwrap();
                assert!(entered.load(SeqCst) >= 3 * round);
            }
        });
        assert_fails!(workers[0].with_timeout(Duration::from_millis(20)).barrier(), Timeout);
    });
}

#[test]
fn a_graceful_shutdown_serves_until_all_work_is_done() {
    for transport in TRANSPORTS {
        let (turnstile, done) = (Turnstile::default(), Arc::new(AtomicU32::new(0)));
        let [w0, w1, w2] = group(transport, |builder| {
            let done = done.clone();
            turnstile.offer(naming(builder)).function("relay", move |context, ()| {
                done.fetch_add(context.worker().call("w2", "stall", ())?, SeqCst);
                Ok(())
            })
        });
        thread::scope(|scope| {
            let early = [&w1, &w2].map(|worker| scope.spawn(|| worker.shutdown_within(DEADLINE)));
            drop(w0.call_async::<()>("w1", "relay", ()));
            turnstile.await_arrival();
            assert_eq!(w0.call("w1", "name", ()), Ok("w1".to_owned()));
            scope.spawn(|| turnstile.let_go());
            w0.shutdown_within(DEADLINE).unwrap();
            assert_eq!(done.load(SeqCst), 7);
            early.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
        });
        assert_fails!(w0.call::<String>("w1", "name", ()), Stopped);
        assert_eq!(w0.shutdown(), Ok(()));
    }
}

#[test]
fn a_shutdown_that_times_out_names_the_straggler_and_still_stops() {
    let [w0, w1] = group("shm", naming);
    assert_fails!(w0.shutdown_within(Duration::from_millis(50)), Timeout, "w1");
    assert_fails!(w0.call::<String>("w0", "name", ()), Stopped);
    w1.shutdown_within(DEADLINE).unwrap();
}

#[test]
fn a_stop_fails_calls_in_flight_on_both_sides_and_the_rest_go_on() {
    for transport in TRANSPORTS {
        let turnstile = Turnstile::default();
        let [w0, w1, w2] = group(transport, |builder| turnstile.offer(naming(builder)));
        let (incoming, outgoing) = (w1.call_async::<u8>("w0", "stall", ()), w0.call_async::<u8>("w2", "stall", ()));
        turnstile.await_arrival();
        w0.stop();
        assert_fails!(incoming.wait(), Lost, "w0");
        assert_fails!(pollster::block_on(outgoing), Stopped);
        (0..2).for_each(|_| turnstile.let_go());
        assert_eq!(w1.call("w2", "name", ()), Ok("w2".to_owned()));
        together([w1, w2], |worker| worker.barrier().and_then(|()| worker.shutdown_within(DEADLINE)).unwrap());
    }
}

#[test]
fn a_restarted_worker_takes_the_name_but_is_another_member() {
    for transport in TRANSPORTS {
        let folder = TempDir::new().unwrap();
        let join = |rank| naming(builder(rank)).join(backend(&folder).transports([transport])).unwrap();
        let (w0, (sender, events)) = (join(0), mpsc::channel());
        w0.watch(move |event| sender.send(event).unwrap()).unwrap();
        let next = || events.recv_timeout(DEADLINE).unwrap();

        let first = join(1);
        assert_eq!(next(), Event::Joined(first.me()));
        first.shutdown_within(DEADLINE).unwrap();
        assert_eq!(next(), Event::Left(first.me()));
        assert_eq!(w0.members(), [w0.me()]);

        let second = join(1);
        assert_eq!(next(), Event::Joined(second.me()));
        assert_eq!(w0.call("w1", "name", ()), Ok("w1".to_owned()));
        assert_fails!(w0.call::<String>(&first.me(), "name", ()), Lost, "w1");
        second.shutdown_within(DEADLINE).unwrap();
        assert_eq!(next(), Event::Left(second.me()));
        w0.shutdown_within(DEADLINE).unwrap();
    }
}

#[test]
fn workers_that_join_a_dynamic_group_at_once_all_meet() {
    let folder = TempDir::new().unwrap();
    let workers = together(0..5, |rank| naming(builder(rank)).join(backend(&folder)).unwrap());
    until(|| workers.iter().all(|worker| worker.members().len() == 5));
    together(&workers, |worker| {
        (0..5).for_each(|rank| assert_eq!(worker.call(rank, "name", ()), Ok(format!("w{rank}"))));
    });
    together(workers, |worker| worker.shutdown_within(DEADLINE).unwrap());
}

#[test]
fn one_directory_serves_one_group_after_another() {
    let folder = TempDir::new().unwrap();
    for _ in 0..3 {
        together(0..2, |rank| {
            let worker = naming(builder(rank)).world_size(2).join(backend(&folder)).unwrap();
            assert_eq!(worker.call(1 - rank, "name", ()), Ok(format!("w{}", 1 - rank)));
            worker.shutdown_within(DEADLINE).unwrap();
        });
    }
}

#[test]
fn mistakes_in_the_set_up_are_reported_by_join() {
    let folder = TempDir::new().unwrap();
    let join = |builder: Builder| builder.join(backend(&folder));
    assert_fails!(join(Worker::builder("no spaces", 0)), Start, "no spaces");
    assert_fails!(join(builder(2).world_size(2)), Start, "rank 2");
    assert_fails!(join(builder(0).threads(0)), Start, "at least 1");
    assert_fails!(join(naming(naming(builder(0)))), Start, "two functions", "name");
    assert_fails!(join(builder(0).channels(["pigeon"])), Start, "pigeon", "basic");
    assert_fails!(builder(0).join(backend(&folder).transports(["pigeon"])), Start, "pigeon", "shm");
    assert_fails!(builder(0).join(backend(&folder).secret(" ")), Start, "blank");
    assert_fails!(builder(0).join(backend(&folder).peer_timeout(Duration::ZERO)), Start, "peer_timeout");
    let hasty = backend(&folder).start_timeout(Duration::from_millis(50));
    assert_fails!(builder(0).world_size(2).join(hasty), Start, "rank 1");
}

#[test]
fn only_a_worker_with_the_secret_joins() {
    let folder = TempDir::new().unwrap();
    let w0 = builder(0).join(backend(&folder).secret("one")).unwrap();
    // A process that has just left a group, as other tests make this one, waits for a stranger to go.
    let stranger = backend(&folder).secret("another").start_timeout(Duration::from_secs(1));
    assert_fails!(builder(1).join(stranger), Start, "secret");
    let w1 = builder(1).join(backend(&folder).secret("one\n")).unwrap();
    assert_eq!(w1.members(), [w0.me(), w1.me()]);
    together([w0, w1], |worker| worker.stop());
}

#[test]
fn workers_with_certificates_link_by_tls_and_one_without_cannot() {
    let folder = TempDir::new().unwrap();
    let mut parameters = rcgen::CertificateParams::default();
    parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = rcgen::CertifiedIssuer::self_signed(parameters, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority);
    let paths = ["worker.pem", "worker.key", "ca.pem"].map(|name| folder.path().join(name));
    let plain = || backend(&folder).transports(["tcp"]);
    let secure = || plain().tls(&paths[0], &paths[1], &paths[2]);
    assert_fails!(builder(0).join(secure()), Start, ".pem");
    for (path, pem) in paths.iter().zip([certificate.unwrap().pem(), key.serialize_pem(), authority.pem()]) {
        std::fs::write(path, pem).unwrap();
    }

    let workers = together(0..2, |rank| naming(builder(rank)).world_size(2).join(secure()).unwrap());
    assert_eq!(workers[0].call(1, "name", ()), Ok("w1".to_owned()));
    workers[1].stop();
    assert_fails!(builder(1).world_size(2).join(plain().start_timeout(Duration::from_secs(1))), Start, "TLS");
    workers[0].stop();
}
