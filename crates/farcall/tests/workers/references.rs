use std::sync::{Arc, Mutex};
use std::time::Duration;

use farcall::{Builder, RRef};
use serde::Serialize;

use crate::{DEADLINE, TRANSPORTS, Turnstile, assert_fails, group, in_groups, together, until};

/// A number whose life shows in the count of an `Arc`.
#[derive(Serialize)]
#[serde(transparent)]
struct Tracked {
    number: u32,
    #[serde(skip)]
    _token: Arc<()>,
}

/// Offers `make`, and a shelf for one reference: `put`, `take` and `read`.
fn shelving(builder: Builder, token: &Arc<()>) -> Builder {
    let (token, shelf) = (Arc::downgrade(token), Arc::new(Mutex::new(None::<RRef<u32>>)));
    let (taken, read) = (shelf.clone(), shelf.clone());
    builder
        .function("make", move |_, (number,)| Ok(Tracked { number, _token: token.upgrade().unwrap() }))
        .function("put", move |_, (reference,)| Ok(shelf.lock().unwrap().replace(reference).is_some()))
        .function("take", move |_, ()| Ok(taken.lock().unwrap().take()))
        .function("read", move |context, ()| Ok(context.worker().fetch(read.lock().unwrap().as_ref().unwrap())?))
}

#[test]
fn a_value_lives_while_any_worker_holds_a_reference() {
    let token = Arc::new(());
    in_groups(
        |builder| shelving(builder, &token),
        |[w0, w1, _]| {
            let reference: RRef<u32> = w0.remote("w1", "make", (5,)).unwrap();
            assert_eq!(reference.owner(), Some(w1.me()));
            assert_eq!(w0.call("w2", "put", (reference,)), Ok(false));
            assert_eq!(w0.call("w2", "read", ()), Ok(5));
            assert_eq!(Arc::strong_count(&token), 2);

            // Awaiting a reference from a third worker involves its owner's confirmation.
            let reference: RRef<u32> = pollster::block_on(w0.call_async("w2", "take", ())).unwrap();
            assert_eq!(pollster::block_on(w0.fetch_async(&reference)), Ok(5));
            drop(reference);
            until(|| Arc::strong_count(&token) == 1);
        },
    );
}

#[test]
fn many_references_passed_around_are_all_freed() {
    let token = Arc::new(());
    in_groups(
        |builder| shelving(builder, &token),
        |workers: &[_; 3]| {
            together(workers, |worker| {
                for turn in 0..300 {
                    let reference: RRef<u32> = worker.remote(turn % 3, "make", (turn,)).unwrap();
                    let put = worker.call_async::<bool>(turn / 3 % 3, "put", (&reference,));
                    assert_eq!(worker.fetch(&reference), Ok(turn));
                    put.wait().unwrap();
                }
            });
            (0..3).for_each(|rank| drop(workers[0].call::<Option<RRef<u32>>>(rank, "take", ()).unwrap()));
            until(|| Arc::strong_count(&token) == 1);
        },
    );
}

#[test]
fn only_the_owner_has_the_value_itself() {
    let set_up = |builder: Builder| {
        builder
            .function("push", |_, (list, item): (RRef<Mutex<Vec<u8>>>, u8)| {
                list.local()?.lock().unwrap().push(item);
                Ok(())
            })
            .function("misread", |_, (list,): (RRef<String>,)| Ok(list.local()?.len()))
    };
    in_groups(set_up, |[w0, w1]| {
        let list = w0.own(Mutex::new(vec![1u8])).unwrap();
        assert_eq!(w0.call("w0", "push", (&list, 2)), Ok(()));
        assert_eq!(*list.local().unwrap().lock().unwrap(), [1, 2]);
        assert_eq!(w0.fetch(&list).unwrap().into_inner().unwrap(), [1, 2]);
        assert_fails!(w0.call::<()>("w1", "push", (&list, 3)), Function, "another worker");
        assert_fails!(w0.call::<usize>("w0", "misread", (&list,)), Function, "Mutex", "not alloc::string::String");
        assert_fails!(w0.call::<usize>("w0", "misread", (1,)), Arguments, "argument 1 must be", "RRef");
        assert_fails!(w1.fetch(&list), Value);
    });
}

#[test]
fn a_fetch_waits_for_the_value_within_its_timeout() {
    let turnstile = Turnstile::default();
    in_groups(
        |builder| turnstile.offer(builder),
        |[w0, _]| {
            let reference: RRef<u8> = w0.remote("w1", "stall", ()).unwrap();
            let patient = w0.fetch_async(&reference);
            assert_fails!(w0.with_timeout(Duration::from_millis(20)).fetch(&reference), Timeout);
            turnstile.let_go();
            assert_eq!(patient.wait(), Ok(7));
        },
    );
}

#[test]
fn a_failed_creation_fails_each_use() {
    let set_up = |builder: Builder| builder.function::<_, u8>("fail", |_, ()| Err("no luck".into()));
    in_groups(set_up, |[w0, _]| {
        let failed: RRef<u8> = w0.remote("w1", "fail", ()).unwrap();
        assert_fails!(w0.fetch(&failed), Function, "\"fail\" on w1", "no luck");
        assert_fails!(w0.fetch_async(&failed).wait(), Function, "no luck");
        assert_fails!(w0.remote::<u8>("w0", "fail", ()).unwrap().local(), Function, "no luck");
        assert_fails!(w0.fetch(&w0.remote::<u8>("w1", "missing", ()).unwrap()), UnknownFunction, "missing");
    });
}

#[test]
fn a_holders_end_frees_the_value_and_an_owners_end_fails_the_reference() {
    for transport in TRANSPORTS {
        let token = Arc::new(());
        let [w0, w1, w2] = group(transport, |builder| shelving(builder, &token));
        let (held, orphaned) = (w2.remote::<u32>("w1", "make", (1,)).unwrap(), w0.remote("w1", "make", (2,)).unwrap());
        assert_eq!((w2.fetch(&held), w0.fetch(&orphaned)), (Ok(1), Ok(2u32)));

        w2.stop();
        until(|| Arc::strong_count(&token) == 2);
        assert_fails!(w2.fetch(&held), Stopped);

        w1.stop();
        assert_fails!(w0.fetch(&orphaned), Lost, "w1");
        until(|| Arc::strong_count(&token) == 1);
        w0.shutdown_within(DEADLINE).unwrap();
    }
}
