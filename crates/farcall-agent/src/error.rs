//! What can go wrong.

use std::sync::Arc;
use std::time::Duration;

use farcall_proto::WorkerId;
use farcall_proto::envelope::{Fault, FaultKind};

/// How a worker came to be gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Departure {
    /// The worker.
    pub id: WorkerId,
    /// Its name.
    pub name: String,
    /// Whether it shut down, rather than died or fell silent.
    pub orderly: bool,
    /// Whether it has said that none of the calls which it leaves unanswered has started, streams apart.
    pub has_answered_all: bool,
    /// What was seen, and the remedy if there is one.
    pub cause: String,
}

/// An operation failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No worker has ever had this name or rank.
    #[error("could not find destination {0}: no worker of this group has that name or rank")]
    UnknownWorker(String),
    /// The worker is gone.
    #[error("worker {} is lost: {}", .departure.name, .departure.cause)]
    Lost {
        /// How.
        departure: Arc<Departure>,
        /// Whether this ends a call whose function is known not to have started.
        refused: bool,
    },
    /// A call's timeout passed. The function may still run.
    #[error("RPC ran for more than its timeout of {limit:?}: {function} on {worker} has not answered")]
    CallTimeout {
        /// The callee.
        worker: String,
        /// The function.
        function: String,
        /// The timeout.
        limit: Duration,
    },
    /// Another wait's timeout passed.
    #[error("RPC ran for more than its timeout while waiting for {0}")]
    Timeout(String),
    /// The runtime asked for the wait to end.
    #[error("the wait was interrupted")]
    Interrupted,
    /// The caller cancelled the call.
    #[error("the call was cancelled")]
    Cancelled,
    /// This worker's agent has shut down.
    #[error("this worker has shut down")]
    Stopped,
    /// The callee reported a failure.
    #[error("{}", .0.message)]
    Fault(Fault),
    /// A message cannot be sent or received as it is.
    #[error("{0}")]
    Message(String),
    /// The system refused the memory for one message, here or on the peer. Nothing else is affected.
    #[error("{0}")]
    Memory(String),
    /// The worker could not start or join its group.
    #[error("{0}")]
    Start(String),
    /// No autograd context here has this number.
    #[error("Could not find autograd context with id: {0}. It has ended, or never reached this worker")]
    UnknownContext(u64),
}

impl Error {
    pub(crate) fn lost(departure: Arc<Departure>) -> Self {
        Self::Lost { departure, refused: false }
    }

    /// The same, for a call whose function cannot have started.
    pub(crate) fn before_start(self) -> Self {
        match self {
            Self::Lost { departure, .. } => Self::Lost { departure, refused: true },
            other => other,
        }
    }

    /// Says that `client` is asked for something that it `lacks`.
    pub(crate) fn of_client(client: &str, lacks: &str) -> Self {
        Self::Message(format!("{client} is a client of its group, and a client {lacks}"))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Fault(fault) => fault,
            // A refusal is not passed on: it says nothing of the call that this fault ends.
            Error::Lost { ref departure, .. } => Fault::new(FaultKind::Lost(departure.id), &departure.cause),
            Error::Memory(text) => Fault::new(FaultKind::Memory, text),
            Error::CallTimeout { .. } | Error::Timeout(_) => Fault::new(FaultKind::Timeout, error),
            other => Fault::new(FaultKind::Agent, other),
        }
    }
}
