use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use farcall::codec::{Codec, MessagePack};
use farcall::{Builder, Pending};
use serde::{Deserialize, Serialize, Serializer};

use crate::{TRANSPORTS, Turnstile, assert_fails, group, in_groups, together};

fn adding(builder: Builder) -> Builder {
    builder.function("add", |_, (a, b): (i64, i64)| Ok(a + b))
}

/// Offers `note`, which keeps its argument, and `notes`, which returns all that were kept.
fn noting(builder: Builder) -> Builder {
    let notes = std::sync::Arc::new(Mutex::new(Vec::new()));
    let kept = notes.clone();
    builder
        .function("note", move |_, (note, _padding): (u32, String)| {
            notes.lock().unwrap().push(note);
            Ok(())
        })
        .function("notes", move |_, ()| Ok(kept.lock().unwrap().clone()))
}

#[test]
fn a_callee_is_named_by_name_rank_or_member() {
    in_groups(adding, |[w0, w1]| {
        assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
        assert_eq!(w1.call(0, "add", (3, 4)), Ok(7));
        assert_eq!(w0.call(&w1.me(), "add", (5, 6)), Ok(11));
        assert_eq!(w0.call("w0", "add", (7, 8)), Ok(15));
        assert_fails!(w0.call::<i64>("w2", "add", (1, 2)), UnknownWorker, "w2");
        assert_fails!(w0.call_async::<i64>(2, "add", (1, 2)).wait(), UnknownWorker, "rank 2");
    });
}

#[test]
fn the_chosen_transport_carries_the_calls() {
    for transport in TRANSPORTS {
        let [w0, w1] = group(transport, adding);
        assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
        assert_eq!(w0.transport("w1").unwrap().as_deref(), Some(transport));
        together([w0, w1], |worker| worker.stop());
    }
}

#[test]
fn structs_travel_as_maps() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Point {
        x: i64,
        y: i64,
    }
    let set_up = |builder: Builder| builder.function("echo", |_, (map,): (BTreeMap<String, i64>,)| Ok(map));
    in_groups(set_up, |[w0, _]| assert_eq!(w0.call("w1", "echo", (Point { x: 1, y: 2 },)), Ok(Point { x: 1, y: 2 })));
}

#[test]
fn bad_calls_get_clear_errors_and_the_worker_serves_on() {
    struct Unsendable;
    impl Serialize for Unsendable {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(serde::ser::Error::custom("it is tied down"))
        }
    }
    let set_up = |builder| {
        adding(builder)
            .threads(1)
            .function("parse", |_, (text,): (String,)| Ok(text.parse::<u8>()?))
            .function::<_, ()>("panic", |_, (number,): (u8,)| panic!("at {number}"))
            .function("unsendable", |_, ()| Ok(Unsendable))
    };
    in_groups(set_up, |[w0, _]| {
        assert_fails!(w0.call::<()>("w1", "subtract", ()), UnknownFunction, "\"subtract\" on w1", "\"add\"");
        assert_fails!(w0.call::<i64>("w1", "add", (1,)), Arguments, "takes 2 arguments and was given 1");
        assert_fails!(w0.call::<i64>("w1", "add", (1, 2, 3)), Arguments, "takes 2 arguments and was given 3");
        assert_fails!(w0.call::<i64>("w1", "add", (1, "2")), Arguments, "\"add\" on w1", "argument 2 must be i64");
        assert_fails!(w0.call::<u8>("w1", "parse", ("x",)), Function, "\"parse\" on w1", "invalid digit");
        assert_fails!(w0.call::<()>("w1", "panic", (9,)), Function, "\"panic\" on w1 panicked: at 9");
        assert_fails!(w0.call::<()>("w1", "unsendable", ()), Callee, "cannot send its result", "tied down");
        assert_fails!(w0.call::<i64>("w1", "add", (1, Unsendable)), Value, "arguments of \"add\"", "tied down");
        assert_fails!(w0.call::<bool>("w1", "add", (1, 2)), Value, "the result is not bool");
        assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
    });
}

#[test]
fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
    #[derive(Debug, Deserialize)]
    enum Chain {
        End,
        Link(#[expect(dead_code)] Box<Chain>),
    }
    let chain =
        |links: usize| MessagePack::decode::<Chain>(&[b"\x81\xa4Link".repeat(links), b"\xa3End".into()].concat());
    assert!(chain(128).is_ok());
    assert!(chain(129).is_err());
    assert!(chain(1_000_000).unwrap_err().to_string().contains("depth"));
}

#[test]
fn calls_from_one_thread_start_in_order_whatever_their_size() {
    in_groups(
        |builder| noting(builder.threads(1)),
        |[w0, _]| {
            let padding = |note| "x".repeat(if note % 50 == 0 { 3 << 20 } else { 0 });
            let calls: Vec<Pending<()>> =
                (0..500).map(|note| w0.call_async(1, "note", (note, padding(note)))).collect();
            calls.into_iter().for_each(|call| call.wait().unwrap());
            assert_eq!(w0.call(1, "notes", ()), Ok((0..500).collect::<Vec<u32>>()));
        },
    );
}

#[test]
fn threads_that_call_at_once_each_get_their_own_results() {
    in_groups(adding, |workers: &[_; 3]| {
        together(0..9, |thread: u32| {
            for turn in 0..200 {
                let sum = workers[thread as usize % 3].call(turn % 3, "add", (1000 * thread, turn));
                assert_eq!(sum, Ok(1000 * thread + turn));
            }
        });
    });
}

#[test]
fn calls_can_be_awaited() {
    fn sendable<T: Send + 'static>(future: T) -> T {
        future
    }
    in_groups(adding, |[w0, _]| {
        let calls: Vec<Pending<i64>> = (0..100).map(|number| w0.call_async("w1", "add", (number, 1))).collect();
        let w0 = w0.clone();
        pollster::block_on(sendable(async move {
            for (number, call) in (0..).zip(calls) {
                assert_eq!(call.await, Ok(number + 1));
                assert_eq!(w0.call_async("w1", "add", (number, 2)).await, Ok(number + 2));
            }
            assert_fails!(w0.call_async::<()>("w1", "subtract", ()).await, UnknownFunction);
        }));
    });
}

#[test]
fn nested_calls_need_only_one_thread() {
    let set_up = |builder: Builder| {
        builder.threads(1).function("bounce", |context, (left,): (u32,)| match left {
            0 => Ok(0),
            _ if left % 2 == 0 => Ok(1 + context.worker().call::<u32>(&context.caller(), "bounce", (left - 1,))?),
            _ => Ok(1 + context.worker().call_async::<u32>(&context.caller(), "bounce", (left - 1,)).wait()?),
        })
    };
    in_groups(set_up, |[w0, _]| {
        assert_eq!(w0.call("w1", "bounce", (40,)), Ok(40));
        assert_eq!(w0.call("w0", "bounce", (40,)), Ok(40));
    });
}

#[test]
fn a_blocked_function_does_not_hold_up_others() {
    let turnstile = Turnstile::default();
    in_groups(
        |builder| turnstile.offer(adding(builder)),
        |[w0, _]| {
            let stalled = w0.call_async("w1", "stall", ());
            turnstile.await_arrival();
            assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
            turnstile.let_go();
            assert_eq!(stalled.wait(), Ok(7));
        },
    );
}

#[test]
fn a_call_that_timed_out_still_runs() {
    let turnstile = Turnstile::default();
    in_groups(
        |builder| turnstile.offer(noting(builder.threads(1))),
        |[w0, _]| {
            let hasty = w0.with_timeout(Duration::from_millis(20));
            assert_fails!(hasty.call::<u8>("w1", "stall", ()), Timeout, "stall", "w1");
            assert_fails!(hasty.call_async::<()>("w1", "note", (1, "")).wait(), Timeout, "note");
            assert_fails!(pollster::block_on(hasty.call_async::<()>("w1", "note", (2, ""))), Timeout, "note");
            turnstile.let_go();
            assert_eq!(w0.call("w1", "notes", ()), Ok([1, 2]));
        },
    );
}

#[test]
fn a_cancelled_call_that_has_not_started_never_runs() {
    let turnstile = Turnstile::default();
    in_groups(
        |builder| turnstile.offer(noting(builder.threads(1))),
        |[w0, w1]| {
            let stalled = w0.call_async("w1", "stall", ());
            let unwanted = w0.call_async::<()>("w1", "note", (1, ""));
            assert!(unwanted.cancel());
            assert_fails!(unwanted.wait(), Cancelled);
            // The barrier follows the cancellation on the link, and needs no thread of w1's functions.
            together([w0, w1], |worker| worker.barrier().unwrap());
            turnstile.let_go();
            assert_eq!(stalled.wait(), Ok(7));
            assert_eq!(w0.call("w1", "notes", ()), Ok(Vec::<u32>::new()));
        },
    );
}
