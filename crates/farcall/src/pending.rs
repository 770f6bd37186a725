//! Calls in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use farcall_agent::{Agent, Call};
use serde::de::DeserializeOwned;

use crate::Error;
use crate::arrival::{Arrival, decode, receive, result_of};
use crate::codec::Codec;
use crate::error::convert;
use crate::message::Received;

/// A call that has been sent. Await it on any executor, or [`wait`](Self::wait) for it.
///
/// The call goes on if this is dropped, unless it is made to [cancel then](Self::cancel_on_drop).
///
/// ```
/// # use farcall::{Worker, backend::Native};
/// # let folder = tempfile::tempdir()?;
/// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
/// # let server = Worker::builder("server", 0).function("square", |_, (x,): (u32,)| Ok(x * x)).join(backend())?;
/// # let client = Worker::builder("client", 1).join(backend())?;
/// let first = client.call_async::<u32>("server", "square", (3,));
/// let second = client.call_async::<u32>("server", "square", (4,));
/// assert_eq!(first.wait()? + pollster::block_on(second)?, 25);
/// # Ok::<(), farcall::BoxError>(())
/// ```
#[must_use = "the call goes on, but its result and its error are lost"]
pub struct Pending<R> {
    flight: Flight,
    decode: fn(Received) -> Result<R, Error>,
}

struct Flight {
    agent: Arc<Agent>,
    stage: Stage,
    cancels_on_drop: bool,
}

enum Stage {
    Sent(Arc<Call>),
    Arriving(Arc<Arrival>),
    Failed(Error),
    Taken,
}

impl<R> Pending<R> {
    pub(crate) fn new<C: Codec>(agent: Arc<Agent>, call: Result<Arc<Call>, Error>) -> Self
    where
        R: DeserializeOwned,
    {
        let stage = call.map_or_else(Stage::Failed, Stage::Sent);
        Self { flight: Flight { agent, stage, cancels_on_drop: false }, decode: decode::<C, R> }
    }

    /// Blocks until the call ends. Inside a function, prefer this to an executor's `block_on`: it lets
    /// another function run meanwhile.
    pub fn wait(mut self) -> Result<R, Error> {
        let Flight { agent, stage, .. } = &mut self.flight;
        let received = match std::mem::replace(stage, Stage::Taken) {
            Stage::Sent(call) => {
                agent.await_call(&call, None).map_err(convert)?;
                result_of(agent, call.take().expect("the call has ended")).and_then(receive)
            }
            Stage::Arriving(arrival) => arrival.wait(agent),
            Stage::Failed(error) => Err(error),
            Stage::Taken => panic!("the call's result has been taken"),
        };
        received.and_then(self.decode)
    }

    /// Ends the call with [`Error::Cancelled`], unless it has ended. The callee drops it if the function has not
    /// started or is asynchronous, and any other [can ask](crate::Context::is_cancelled). Returns whether the call was
    /// in flight.
    pub fn cancel(&self) -> bool {
        matches!(&self.flight.stage, Stage::Sent(call) if self.flight.agent.cancel(call))
    }

    /// Makes dropping this [cancel](Self::cancel) the call, as suits the loser of a `select!` or a timeout.
    pub fn cancel_on_drop(mut self) -> Self {
        self.flight.cancels_on_drop = true;
        self
    }
}

impl<R> Future for Pending<R> {
    type Output = Result<R, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Flight { agent, stage, .. } = &mut self.flight;
        let received = loop {
            match stage {
                Stage::Sent(call) => match call.take().map(|reply| result_of(agent, reply)) {
                    Some(Ok(message)) if !message.is_whole() => {
                        *stage = Stage::Arriving(Arrival::begin(agent, message))
                    }
                    Some(message) => break message.and_then(receive),
                    None => {
                        let waker = context.waker().clone();
                        call.on_done(move || waker.wake());
                        return Poll::Pending;
                    }
                },
                Stage::Arriving(arrival) => break ready!(arrival.poll(context)),
                Stage::Failed(error) => break Err(error.clone()),
                Stage::Taken => panic!("the call's result has been taken"),
            }
        };
        *stage = Stage::Taken;
        Poll::Ready(received.and_then(self.decode))
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        // Nothing else bounds the calls that wait for room.
        if let Stage::Sent(call) = &self.stage
            && (self.cancels_on_drop || call.is_deferred())
            && !self.agent.is_stopped()
        {
            self.agent.cancel(call);
        }
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
