//! From a reply or an item to the caller's value.

use std::any::type_name;
use std::sync::Arc;
use std::task::{Context, Poll};

use farcall_agent::{Agent, Incoming, Notify, Reply};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::codec::Codec;
use crate::error::convert;
use crate::message::{Located, Received};
use crate::waking::Sleeper;

/// The message of a call that has succeeded.
pub(crate) fn result_of(agent: &Agent, reply: Result<Reply, farcall_agent::Error>) -> Result<Incoming, Error> {
    match reply.map_err(convert)? {
        Reply { fault: Some(fault), .. } => Err(convert(agent.error_of(fault))),
        Reply { message, .. } => Ok(message),
    }
}

/// Waits for whatever the message still lacks.
pub(crate) fn receive(message: Incoming) -> Result<Received, Error> {
    Received::new(message).map_err(|error| match error {
        Error::Value(why) => Error::Value(format!("the result cannot be used: {why}")),
        other => other,
    })
}

pub(crate) fn decode<C: Codec, R: DeserializeOwned>(result: Received) -> Result<R, Error> {
    result.decode::<C, R, Located<R>>().map_err(|error| match error {
        Error::Memory(why) => Error::Memory(format!("the caller cannot decode the result: {why}")),
        why => Error::Value(format!("the result is not {}: {why}", type_name::<R>())),
    })
}

/// A message that has come without all of its tensors or confirmations. An executor's thread must not wait for those,
/// so one of the agent's does.
#[derive(Default)]
pub(crate) struct Arrival {
    received: Mutex<Option<Result<Received, Error>>>,
    sleeper: Sleeper,
    done: Notify,
}

impl Arrival {
    pub fn begin(agent: &Agent, message: Incoming) -> Arc<Self> {
        let arrival = Arc::new(Self::default());
        let shared = arrival.clone();
        agent.spawn(move || {
            let received = receive(message);
            *shared.received.lock() = Some(received);
            shared.sleeper.wake();
            shared.done.notify();
        });
        arrival
    }

    pub fn wait(&self, agent: &Agent) -> Result<Received, Error> {
        agent.wait(&self.done, None, "a result", || self.received.lock().take()).map_err(convert)?
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<Received, Error>> {
        self.sleeper.note(context);
        self.received.lock().take().map_or(Poll::Pending, Poll::Ready)
    }
}
