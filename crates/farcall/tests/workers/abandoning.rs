//! Calls that nobody waits for any more.

use std::time::{Duration, Instant};

use farcall::{Builder, Worker};

use crate::{
    Counter, DEADLINE, Turnstile, assert_fails, await_delivery, in_both_kinds, in_groups, marker, until, with_marker,
};

/// How often a queued call runs after `abandon` has been done to it, on a worker that `drops` such calls or does not.
fn check_runs(drops: bool, expected: usize, abandon: impl Fn(&Worker, &Worker)) {
    let (turnstile, counter) = (Turnstile::default(), Counter::default());
    let set_up = |builder| with_marker(counter.offer(turnstile.offer(builder))).threads(1).drop_abandoned_calls(drops);
    in_both_kinds(set_up, |[server, client]| {
        let marker = marker(client, "w0");
        let running = server.call_async::<u32>("w0", "stall", ());
        turnstile.await_arrival();
        abandon(server, client);
        if server.members().len() == 2 {
            await_delivery(client, &marker);
        }
        turnstile.let_go();
        running.wait().unwrap();
        // With one thread, this runs after whatever was queued.
        server.call::<()>("w0", "marker", ()).unwrap();
        assert_eq!(counter.take(), expected);
    });
}

#[test]
fn a_call_that_has_timed_out_runs_unless_its_callee_has_chosen_otherwise() {
    for (drops, runs) in [(false, 1), (true, 0)] {
        check_runs(drops, runs, |_, client| {
            assert_fails!(client.with_timeout(Duration::from_millis(20)).call::<()>("w0", "count", ()), Timeout);
        });
    }
}

#[test]
fn a_call_whose_caller_is_gone_runs_unless_its_callee_has_chosen_otherwise() {
    for (drops, runs) in [(false, 1), (true, 0)] {
        check_runs(drops, runs, |server, client| {
            let _call = client.call_async::<()>("w0", "count", ());
            client.stop();
            until(|| server.members().len() == 1);
        });
    }
}

#[test]
fn a_dropped_call_runs_unless_it_was_made_to_cancel() {
    check_runs(true, 1, |_, client| drop(client.call_async::<()>("w0", "count", ())));
    check_runs(false, 0, |_, client| drop(client.call_async::<()>("w0", "count", ()).cancel_on_drop()));
}

#[test]
fn a_function_knows_its_deadline() {
    let time_left = |deadline: Instant| deadline - Instant::now();
    in_groups(
        |builder| builder.function("time_left", move |context, ()| Ok(context.deadline().map(time_left))),
        |[_, client]| {
            let ask = |timeout| client.with_timeout(timeout).call::<Option<Duration>>("w0", "time_left", ()).unwrap();
            assert!((99 * DEADLINE..=100 * DEADLINE).contains(&ask(Some(100 * DEADLINE)).unwrap()));
            assert_eq!(ask(None), None);
        },
    );
}

#[test]
fn a_running_function_sees_a_cancellation_and_its_callers_end() {
    let steps = Counter::default();
    let set_up = |builder: Builder| {
        let steps = steps.clone();
        builder.function("work", move |context, ()| {
            assert!(!context.is_cancelled());
            steps.add();
            until(|| context.is_cancelled());
            steps.add();
            Ok(())
        })
    };
    in_both_kinds(set_up, |[_, client]| {
        let call = client.call_async::<()>("w0", "work", ());
        until(|| steps.get() == 1);
        assert!(call.cancel());
        until(|| steps.get() == 2);

        let _call = client.call_async::<()>("w0", "work", ());
        until(|| steps.get() == 3);
        client.stop();
        until(|| steps.get() == 4);
        steps.take();
    });
}
