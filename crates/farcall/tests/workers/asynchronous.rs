//! Functions, calls and joins that hold no thread.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use farcall::{BoxError, Builder, Error, Pending, RRef, Tensor, Worker};
use futures_util::FutureExt;
use tempfile::TempDir;
use tokio::runtime;
use tokio::sync::Barrier;

use crate::{
    Counter, DEADLINE, TRANSPORTS, Turnstile, assert_fails, backend, builder, in_both_kinds, in_groups, until,
};

fn on_tokio(builder: Builder) -> Builder {
    let handle = runtime::Handle::current();
    builder.spawner(move |task| _ = handle.spawn(task))
}

#[test]
fn many_more_asynchronous_functions_than_threads_wait_at_once() {
    const CALLS: usize = 2000;
    let set_up = |builder: Builder| {
        let barrier = Arc::new(Barrier::new(CALLS));
        builder.threads(1).async_function("meet", move |_, (number,): (usize,)| {
            let barrier = barrier.clone();
            async move {
                barrier.wait().await;
                Ok(number)
            }
        })
    };
    in_groups(set_up, |[_, client]| {
        let calls: Vec<_> = (0..CALLS).map(|number| client.call_async::<usize>("w0", "meet", (number,))).collect();
        assert!(calls.into_iter().map(|call| call.wait().unwrap()).eq(0..CALLS));
    });
}

#[tokio::test]
async fn functions_run_within_the_users_executor_and_start_in_order() {
    let (folder, order) = (TempDir::new().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let noted = order.clone();
    let server = on_tokio(builder(0)).async_function("sleep", move |_, (number,): (u32,)| {
        noted.lock().unwrap().push(number);
        // Making this panics outside tokio.
        tokio::time::sleep(Duration::from_millis(1)).map(move |()| Ok(number))
    });
    let server = server.join_async(backend(&folder)).await.unwrap();
    let client = Worker::client().join_async(backend(&folder)).await.unwrap();

    let calls: Vec<Pending<u32>> = (0..200).map(|number| client.call_when_ready("w0", "sleep", (number,))).collect();
    for (number, call) in (0..).zip(calls) {
        assert_eq!(call.await, Ok(number));
    }
    assert!(order.lock().unwrap().iter().copied().eq(0..200));
    let kept: RRef<u32> = client.remote("w0", "sleep", (9,)).unwrap();
    assert_eq!(client.fetch_async(&kept).await, Ok(9));
    client.stop();
    server.stop();
}

#[tokio::test]
async fn a_function_that_leaves_from_a_blocking_thread_still_answers() {
    let folder = TempDir::new().unwrap();
    let server = on_tokio(builder(0)).async_function("quit", |context, ()| async move {
        Ok(tokio::task::spawn_blocking(move || context.worker().leave(DEADLINE)).await??)
    });
    let _server = server.join_async(backend(&folder)).await.unwrap();
    let client = builder(1).join_async(backend(&folder)).await.unwrap();
    assert_eq!(client.call_async("w0", "quit", ()).await, Ok(()));
    client.stop();
}

#[test]
fn an_asynchronous_function_can_fail_and_panic() {
    async fn act(panics: bool) -> Result<(), BoxError> {
        tokio::task::yield_now().await;
        if panics { panic!("oh no") } else { Err("no luck".into()) }
    }
    in_groups(
        |builder| builder.async_function("act", |_, (panics,)| act(panics)),
        |[_, client]| {
            assert_fails!(client.call::<()>("w0", "act", (true,)), Function, "panicked: oh no");
            assert_fails!(client.call::<()>("w0", "act", (false,)), Function, "failed: no luck");
            assert_fails!(client.call::<()>("w0", "act", ()), Arguments);
        },
    );
}

#[test]
fn a_future_is_dropped_when_its_call_is_cancelled_or_its_worker_stops() {
    let (started, drops) = (Counter::default(), Counter::default());
    let set_up = |builder: Builder| {
        let (started, drops) = (started.clone(), drops.clone());
        builder.async_function("hang", move |_, ()| {
            let token = drops.token();
            started.add();
            async move {
                let _token = token;
                pending::<Result<(), _>>().await
            }
        })
    };
    in_both_kinds(set_up, |[server, client]| {
        let [first, second] = [(); 2].map(|()| client.call_async::<()>("w0", "hang", ()));
        until(|| started.get() == 2);
        drop(first.cancel_on_drop());
        until(|| drops.get() == 1);
        server.stop();
        assert!(matches!(second.wait(), Err(Error::Lost { refused: false, .. })));
        assert_eq!((started.take(), drops.take()), (2, 2));
    });
}

#[test]
fn a_call_fails_if_the_executor_drops_its_function() {
    in_groups(
        |builder| builder.spawner(drop).async_function("never", |_, ()| async { Ok(()) }),
        |[_, client]| assert_fails!(client.call::<()>("w0", "never", ()), Callee, "dropped the call"),
    );
}

#[test]
fn a_client_calls_members_without_being_one() {
    let folder = TempDir::new().unwrap();
    let server = builder(0).function("add", |_, (a, b): (u8, u8)| Ok(a + b)).join(backend(&folder)).unwrap();
    let client = Worker::connect(backend(&folder)).unwrap();
    assert_eq!(client.call("w0", "add", (1, 2)), Ok(3));
    assert_eq!((client.members(), server.members()), (vec![server.me()], vec![server.me()]));
    assert_fails!(client.own(1), Value, "client");
    assert_fails!(Worker::client().function("f", |_, ()| Ok(())).join(backend(&folder)), Start, "has no functions");
    client.shutdown().unwrap();
    server.shutdown().unwrap();
}

#[test]
fn a_join_that_is_abandoned_frees_its_rank_and_its_functions() {
    let (folder, drops) = (TempDir::new().unwrap(), Counter::default());
    let token = drops.token();
    let first = builder(0).world_size(2).function("hold", move |_, ()| Ok(size_of_val(&token)));
    let mut joining = Box::pin(first.join_async(backend(&folder).start_timeout(10 * DEADLINE)));
    assert!((&mut joining).now_or_never().is_none());
    until(|| folder.path().read_dir().unwrap().next().is_some());
    drop(joining);
    until(|| drops.get() == 1);

    let [zero, one] = [0, 1].map(|rank| builder(rank).world_size(2).join_async(backend(&folder)));
    let (zero, one) = pollster::block_on(futures_util::future::try_join(zero, one)).unwrap();
    assert_eq!(zero.members(), [zero.me(), one.me()]);
    zero.stop();
    one.stop();
}

/// A server that is stalled, and a client whose queue to it holds `limit` bytes. `first` notes the first element of each tensor.
fn with_stalled_server(limit: u64, test: impl Fn(&Worker, &dyn Fn(), &Mutex<Vec<u64>>)) {
    for transport in TRANSPORTS {
        let (folder, turnstile, firsts) =
            (TempDir::new().unwrap(), Turnstile::default(), Arc::new(Mutex::new(Vec::new())));
        let noted = firsts.clone();
        let server = turnstile.offer(builder(0)).threads(1).function("first", move |_, (tensor,): (Tensor,)| {
            noted.lock().unwrap().push(tensor.view::<u64>()?[0]);
            Ok(())
        });
        let server = server.join(backend(&folder).transports([transport])).unwrap();
        let client = builder(1).join(backend(&folder).transports([transport]).queue_limit(limit)).unwrap();
        let _stall = client.call_async::<u32>("w0", "stall", ());
        turnstile.await_arrival();
        test(&client, &|| turnstile.let_go(), &firsts);
        client.shutdown_within(DEADLINE).unwrap();
        server.shutdown_within(DEADLINE).unwrap();
    }
}

/// 8 MiB, so that a few exhaust the callee's credit.
fn large(first: u64) -> Tensor {
    let mut elements = vec![0; 1 << 20];
    elements[0] = first;
    elements.into()
}

#[test]
fn a_call_waits_for_room_without_its_thread() {
    with_stalled_server(1 << 20, |client, let_go, firsts| {
        let send = |client: &Worker, number| client.call_when_ready::<()>("w0", "first", (large(number),));
        let calls: Vec<_> = (0..10).map(|number| send(client, number)).collect();
        drop(send(client, 98));
        assert_fails!(send(&client.with_timeout(Duration::from_millis(20)), 99).wait(), Timeout);
        let last = send(client, 10);
        let_go();
        for call in calls.into_iter().chain([last]) {
            pollster::block_on(call).unwrap();
        }
        assert_eq!(*firsts.lock().unwrap(), Vec::from_iter(0..=10));
    });
}

#[test]
fn a_queued_tensor_is_shared_until_it_is_written_to() {
    with_stalled_server(1 << 30, |client, let_go, firsts| {
        let mut tensor = large(1);
        let address = tensor.view::<u64>().unwrap().as_ptr();
        let calls: Vec<_> = (0..10).map(|_| client.call_async::<()>("w0", "first", (&tensor,))).collect();
        tensor.view_mut::<u64>().unwrap()[0] = 2;
        assert_ne!(tensor.view::<u64>().unwrap().as_ptr(), address, "the queue did not hold the memory");
        let_go();
        for call in calls {
            call.wait().unwrap();
        }
        assert_eq!(*firsts.lock().unwrap(), [1; 10]);
    });
}
