//! Calls in flight.

use std::any::type_name;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use farcall_agent::{Agent, Call, Notify, Reply};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::codec::Codec;
use crate::error::convert;
use crate::message::Received;

/// A call that has been sent. Await it on any executor, or [`wait`](Self::wait) for it.
///
/// The call goes on if this is dropped.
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
    agent: Arc<Agent>,
    stage: Stage,
    decode: fn(Received) -> Result<R, Error>,
}

enum Stage {
    Sent(Arc<Call>),
    /// The reply has come, but not all of its tensors or confirmations.
    Arriving(Arc<Arrival>),
    Failed(Error),
    Taken,
}

#[derive(Default)]
struct Arrival {
    received: Mutex<Option<Result<Received, Error>>>,
    /// Set before `received` is looked at, and taken after that is set.
    waker: Mutex<Option<Waker>>,
    done: Notify,
}

/// Waits for whatever the reply still lacks.
pub(crate) fn receive(agent: &Agent, reply: Result<Reply, farcall_agent::Error>) -> Result<Received, Error> {
    match reply.map_err(convert)? {
        Reply { fault: Some(fault), .. } => Err(convert(agent.error_of(fault))),
        Reply { message, .. } => Received::new(message).map_err(|error| match error {
            Error::Value(why) => Error::Value(format!("the result cannot be used: {why}")),
            other => other,
        }),
    }
}

pub(crate) fn decode<C: Codec, R: DeserializeOwned>(result: Received) -> Result<R, Error> {
    result.decode::<C, R>().map_err(|error| match error {
        Error::Memory(why) => Error::Memory(format!("the caller cannot decode the result: {why}")),
        why => Error::Value(format!("the result is not {}: {why}", type_name::<R>())),
    })
}

impl<R> Pending<R> {
    pub(crate) fn new<C: Codec>(agent: Arc<Agent>, call: Result<Arc<Call>, Error>) -> Self
    where
        R: DeserializeOwned,
    {
        Self { agent, stage: call.map_or_else(Stage::Failed, Stage::Sent), decode: decode::<C, R> }
    }

    /// Blocks until the call ends. Inside a function, prefer this to an executor's `block_on`: it lets
    /// another function run meanwhile.
    pub fn wait(self) -> Result<R, Error> {
        let agent = &self.agent;
        let received = match self.stage {
            Stage::Sent(call) => {
                agent.await_call(&call, None).map_err(convert)?;
                receive(agent, call.take().expect("the call has ended"))
            }
            Stage::Arriving(arrival) => {
                agent.wait(&arrival.done, None, "a result", || arrival.received.lock().take()).map_err(convert)?
            }
            Stage::Failed(error) => Err(error),
            Stage::Taken => panic!("the call's result has been taken"),
        };
        received.and_then(self.decode)
    }

    /// Ends the call with [`Error::Cancelled`], unless it has ended. The callee drops it if the function
    /// has not started. Returns whether the call was in flight.
    pub fn cancel(&self) -> bool {
        matches!(&self.stage, Stage::Sent(call) if self.agent.cancel(call))
    }

    /// An executor's thread must not wait, so one of the agent's does.
    fn receive_elsewhere(&self, reply: Reply) -> Arc<Arrival> {
        let arrival = Arc::new(Arrival::default());
        let (agent, shared) = (self.agent.clone(), arrival.clone());
        self.agent.spawn(move || {
            let received = receive(&agent, Ok(reply));
            *shared.received.lock() = Some(received);
            let waker = shared.waker.lock().take();
            waker.into_iter().for_each(Waker::wake);
            shared.done.notify();
        });
        arrival
    }
}

impl<R> Future for Pending<R> {
    type Output = Result<R, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let received = loop {
            match &self.stage {
                Stage::Sent(call) => match call.take() {
                    Some(Ok(reply)) if !reply.message.is_whole() => {
                        self.stage = Stage::Arriving(self.receive_elsewhere(reply));
                    }
                    Some(reply) => break receive(&self.agent, reply),
                    None => {
                        let waker = context.waker().clone();
                        call.on_done(move || waker.wake());
                        return Poll::Pending;
                    }
                },
                Stage::Arriving(arrival) => {
                    *arrival.waker.lock() = Some(context.waker().clone());
                    let Some(received) = arrival.received.lock().take() else { return Poll::Pending };
                    break received;
                }
                Stage::Failed(error) => break Err(error.clone()),
                Stage::Taken => panic!("the call's result has been taken"),
            }
        };
        self.stage = Stage::Taken;
        Poll::Ready(received.and_then(self.decode))
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
