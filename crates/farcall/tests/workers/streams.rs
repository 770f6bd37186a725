//! Writing streams and reading them, with and without an executor.

use std::task::Poll;
use std::thread;
use std::time::Duration;

use farcall::{BoxError, Builder, Error, Failure, RRef, Tensor, Worker};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use crate::{Counter, DEADLINE, assert_fails, in_both_kinds, in_groups, until};

const KINDS: [&str; 2] = ["plain", "async"];

/// Offers the items that `make` gives under both names.
fn offer<T: serde::Serialize, I: Iterator<Item = Result<T, BoxError>> + Send + 'static>(
    builder: Builder,
    make: impl Fn(&Worker, u32) -> I + Clone + Send + Sync + 'static,
) -> Builder {
    let twin = make.clone();
    builder
        .stream("plain", move |context, (count,)| Ok(make(context.worker(), count)))
        .async_stream("async", move |context, (count,)| stream::iter(twin(context.worker(), count)))
}

#[test]
fn items_arrive_in_order_however_they_are_read() {
    in_groups(
        |builder| offer(builder, |_, count| (0..count).map(Ok)),
        |[server, client]| {
            for (kind, count) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 5000)]) {
                let expected: Vec<_> = (0..count).map(Ok).collect();
                assert_eq!(Vec::from_iter(client.stream::<u32>("w0", kind, (count,))), expected);
                for reader in [server, client] {
                    assert_eq!(
                        pollster::block_on(reader.stream::<u32>("w0", kind, (count,)).collect::<Vec<_>>()),
                        expected
                    );
                }
            }
        },
    );
}

#[test]
fn items_carry_tensors_and_references() {
    let make = |worker: &Worker, count| {
        let worker = worker.clone();
        (0..count).map(move |number| Ok((Tensor::from(vec![number; 1 << 18]), worker.own(number)?)))
    };
    in_groups(
        |builder| offer(builder, make),
        |[_, client]| {
            for kind in KINDS {
                let mut items = client.stream::<(Tensor, RRef<u32>)>("w0", kind, (40,));
                for number in 0..40 {
                    let (tensor, reference) = pollster::block_on(items.next()).unwrap().unwrap();
                    assert_eq!((tensor, client.fetch(&reference)), (Tensor::from(vec![number; 1 << 18]), Ok(number)));
                }
                assert!(pollster::block_on(items.next()).is_none());
            }
        },
    );
}

#[test]
fn an_error_or_a_panic_is_the_last_item() {
    let make = |_: &Worker, panics| {
        (0..).map(move |number: u32| match number {
            2 if panics == 1 => panic!("oh no"),
            2 => Err(Failure::new("dry", "there is no more").into()),
            _ => Ok(number),
        })
    };
    in_groups(
        |builder| offer(builder, make).function("once", |_, ()| Ok(1)),
        |[_, client]| {
            let read = |function, argument: u32| {
                let items = client.stream::<u32>("w0", function, (argument,)).into_iter();
                Vec::from_iter(items.map(|item| item.map_err(|error| error.code().unwrap().to_owned())))
            };
            for kind in KINDS {
                assert_eq!(read(kind, 0), [Ok(0), Ok(1), Err("dry".into())]);
                assert_eq!(read(kind, 1), [Ok(0), Ok(1), Err("panic".into())]);
                assert_fails!(client.call::<u32>("w0", kind, (0,)), UnknownFunction, "it gives a stream");
            }
            assert_eq!(read("once", 0), [Err("unknown_function".into())]);
            let unopened = Vec::from_iter(client.stream::<u32>("nobody", "plain", ()));
            assert!(matches!(unopened[..], [Err(Error::UnknownWorker(_))]));
        },
    );
}

#[test]
fn a_writer_waits_for_its_reader_and_is_dropped_with_it() {
    let (made, drops) = (Counter::default(), Counter::default());
    let counters = (made.clone(), drops.clone());
    let endless = move |_: &Worker, _| {
        let (made, token) = (counters.0.clone(), counters.1.token());
        std::iter::repeat_with(move || {
            made.add();
            Ok(Tensor::from(vec![size_of_val(&token) as u8; 1 << 20]))
        })
    };
    in_groups(
        |builder| offer(builder.threads(1), endless.clone()).function("ping", |_, ()| Ok(())),
        |[_, client]| {
            for kind in KINDS {
                let mut items = client.stream::<Tensor>("w0", kind, (0,));
                pollster::block_on(items.next()).unwrap().unwrap();
                for _ in 0..200 {
                    client.call::<()>("w0", "ping", ()).unwrap();
                }
                drop(items);
                until(|| drops.take() == 1);
                assert!(made.take() < 100);
            }
        },
    );
}

#[test]
fn a_stream_goes_on_after_an_item_has_timed_out() {
    let gate = watch::Sender::new(false);
    let set_up = |builder: Builder| {
        let gate = gate.clone();
        builder.async_stream("gated", move |_, ()| {
            let mut gate = gate.subscribe();
            stream::once(async move { Ok(*gate.wait_for(|is_open| *is_open).await?) })
        })
    };
    in_groups(set_up, |[_, client]| {
        gate.send_replace(false);
        let mut items = client.with_timeout(Duration::from_millis(10)).stream::<bool>("w0", "gated", ());
        assert_fails!(pollster::block_on(items.next()).unwrap(), Timeout, "gated");
        let mut items = items.into_iter();
        assert_fails!(items.next().unwrap(), Timeout, "gated");
        gate.send_replace(true);
        assert_eq!(Vec::from_iter(items.filter(|item| !matches!(item, Err(Error::Timeout(_))))), [Ok(true)]);
    });
}

#[test]
fn a_stream_that_never_ends_holds_up_no_shutdown_and_is_not_taken_for_whole() {
    let drops = Counter::default();
    let set_up = |builder: Builder| {
        let drops = drops.clone();
        builder.async_stream("restless", move |_, ()| {
            let token = drops.token();
            let restless = stream::poll_fn(move |context| {
                let _token = &token;
                context.waker().wake_by_ref();
                Poll::Pending
            });
            stream::iter([Ok(1u32)]).chain(restless)
        })
    };
    in_both_kinds(set_up, |[server, reader]| {
        let mut items = reader.stream::<u32>("w0", "restless", ());
        assert_eq!(pollster::block_on(items.next()), Some(Ok(1)));
        server.stop();
        until(|| drops.take() == 1);
        assert!(matches!(Vec::from_iter(items)[..], [Err(Error::Lost { refused: false, .. })]));
    });
    in_groups(set_up, |[_, reader]| {
        let mut items = reader.stream::<u32>("w0", "restless", ());
        assert_eq!(pollster::block_on(items.next()), Some(Ok(1)));
        std::mem::forget(items);
    });
}

#[test]
fn a_worker_that_leaves_lets_a_stream_end() {
    in_both_kinds(
        |builder| offer(builder, |_, count| (0..count).map(Ok)).function("ping", |_, ()| Ok(())),
        |[server, reader]| {
            let mut items = reader.stream::<u32>("w0", "plain", (20_000,)).into_iter();
            assert_eq!(items.next(), Some(Ok(0)));
            thread::scope(|scope| {
                scope.spawn(|| server.leave(DEADLINE).unwrap());
                until(|| reader.call::<()>("w0", "ping", ()).is_err());
                assert!(items.eq((1..20_000).map(Ok)));
            });
        },
    );
}
