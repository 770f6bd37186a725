//! A join that can be awaited and abandoned. It blocks a thread of its own, whose waits end when the future is dropped.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::thread;

use farcall_agent::{Agent, Manner};
use parking_lot::{Condvar, Mutex};

use crate::Error;

type Outcome = Result<Arc<Agent>, Error>;

#[derive(Default)]
struct Join {
    state: Mutex<State>,
    dropped: Condvar,
}

#[derive(Default)]
struct State {
    /// A backend's panic is passed on to the task.
    outcome: Option<thread::Result<Outcome>>,
    waker: Option<Waker>,
    is_dropped: bool,
}

/// The future's side.
struct Awaited(Arc<Join>);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.state.lock().is_dropped = true;
        self.0.dropped.notify_one();
    }
}

thread_local!(static JOIN: OnceCell<Arc<Join>> = const { OnceCell::new() });

/// Whether the calling thread joins for a future.
pub(crate) fn can_be_abandoned() -> bool {
    JOIN.try_with(|join| join.get().is_some()).unwrap_or(false)
}

/// Whether that future has been dropped.
pub(crate) fn is_abandoned() -> bool {
    JOIN.with(|join| join.get().is_some_and(|join| join.state.lock().is_dropped))
}

pub(crate) async fn on_own_thread(start: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
    let awaited = Awaited(Arc::default());
    let join = awaited.0.clone();
    let spawned = thread::Builder::new().name("farcall-join".into()).spawn(move || run(&join, start));
    spawned.map_err(|error| Error::Start(format!("there is no thread to join on: {error}")))?;
    let outcome = poll_fn(|context| {
        let mut state = awaited.0.state.lock();
        state.waker = Some(context.waker().clone());
        state.outcome.take().map_or(Poll::Pending, Poll::Ready)
    });
    outcome.await.unwrap_or_else(|payload| resume_unwind(payload))
}

fn run(join: &Arc<Join>, start: impl FnOnce() -> Outcome) {
    JOIN.with(|own| _ = own.set(join.clone()));
    let outcome = catch_unwind(AssertUnwindSafe(start));

    let mut state = join.state.lock();
    state.outcome = Some(outcome);
    let waker = state.waker.take();
    drop(state);
    if let Some(waker) = waker {
        waker.wake();
    }

    // A worker that nobody has taken must not stay in its group.
    let mut state = join.state.lock();
    join.dropped.wait_while(&mut state, |state| !state.is_dropped);
    let untaken = state.outcome.take();
    drop(state);
    if let Some(Ok(Ok(agent))) = untaken {
        let _only_waiting_can_fail = agent.exit(Manner::Stop, None, None).finish();
    }
}
