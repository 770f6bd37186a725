//! What can go wrong.

use std::fmt::{self, Write};

use farcall_agent::Error as AgentError;
use farcall_proto::envelope::{FaultKind, codes};

use crate::failure::Code;
use crate::memory::is_shortage;

/// Bytes that are kept of the text of a function's or a codec's error.
const LONGEST_TEXT: usize = 64 << 10;

/// How the account of a panic begins.
pub(crate) const PANICKED: &str = "panicked: ";

/// Any error. Functions and codecs return it, so `?` works on whatever they meet.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An operation failed. Each text names the worker and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The worker could not start or join its group.
    #[error("{0}")]
    Start(String),
    /// No worker of the group has ever had this name or rank.
    #[error("{0}")]
    UnknownWorker(String),
    /// The callee offers no function of this name.
    #[error("{0}")]
    UnknownFunction(String),
    /// The arguments do not fit the function, which did not run.
    #[error("{0}")]
    Arguments(String),
    /// The function returned an error, panicked or raised. [`code`](Self::code) tells a panic.
    #[error("{0}")]
    Function(String),
    /// The function returned a [`Failure`](crate::Failure), or raised Python's `CallFailedError`.
    #[error("{message}")]
    #[non_exhaustive]
    Failed {
        /// What it gave for programs to match on.
        code: String,
        /// What it gave for people.
        message: String,
    },
    /// The callee could not run the function, or could not send its result.
    #[error("{0}")]
    Callee(String),
    /// A value cannot be sent, or is not of the type that was asked for.
    #[error("{0}")]
    Value(String),
    /// A worker that was needed has died, has left or is leaving.
    #[error("worker {worker} is lost: {cause}")]
    #[non_exhaustive]
    Lost {
        /// Its name.
        worker: String,
        /// What was seen.
        cause: String,
        /// Whether the function is known not to have started, so that the call can safely be repeated.
        refused: bool,
    },
    /// The timeout passed. The function may still run.
    #[error("{0}")]
    Timeout(String),
    /// The call was [cancelled](crate::Pending::cancel).
    #[error("the call was cancelled")]
    Cancelled,
    /// This worker has shut down.
    #[error("this worker has shut down")]
    Stopped,
    /// This worker or the other had no memory for one message. The function may have run, and later calls can succeed.
    #[error("{0}")]
    Memory(String),
}

impl Error {
    /// The code of a call's failure, which is the same in Python: the one that the function has given, or else
    /// `"unknown_function"`, `"bad_arguments"` or `"panic"`.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Failed { code, .. } => Some(code),
            Self::UnknownFunction(_) => Some(codes::UNKNOWN_FUNCTION),
            Self::Arguments(_) => Some(codes::BAD_ARGUMENTS),
            Self::Function(text) if tells_of_panic(text) => Some(codes::PANIC),
            _ => None,
        }
    }

    /// What a codec's error means for a call.
    pub(crate) fn of_codec(error: BoxError) -> Self {
        if is_shortage(&*error) { Self::no_memory() } else { Self::Value(describe(&*error)) }
    }

    pub(crate) fn no_memory() -> Self {
        Self::Memory("there is no memory for the message".to_owned())
    }
}

/// The text of a function's fault.
pub(crate) fn fault_text(function: &str, worker: &str, what: &str) -> String {
    format!("{function:?} on {worker} {what}")
}

/// Whether this is the [text](fault_text) of a panic, which [`Error::Function`] has no field to mark. A quotation mark
/// within the function's name is escaped, and a worker's name has no space, so no user's text can pass for one.
fn tells_of_panic(text: &str) -> bool {
    let Some(name_and_rest) = text.strip_prefix('"') else { return false };
    let mut characters = name_and_rest.chars();
    while let Some(character) = characters.next().filter(|character| *character != '"') {
        if character == '\\' {
            characters.next();
        }
    }
    let worker_and_rest = characters.as_str().strip_prefix(" on ").and_then(|rest| rest.split_once(' '));
    worker_and_rest.is_some_and(|(_, what)| what.starts_with(PANICKED))
}

/// Not a `From`, which would make the agent's error part of the API.
pub(crate) fn convert(error: AgentError) -> Error {
    match error {
        AgentError::Start(text) => Error::Start(text),
        AgentError::UnknownWorker(_) => Error::UnknownWorker(error.to_string()),
        AgentError::Lost { departure, refused } => {
            Error::Lost { worker: departure.name.clone(), cause: departure.cause.clone(), refused }
        }
        AgentError::CallTimeout { .. } | AgentError::Timeout(_) => Error::Timeout(error.to_string()),
        AgentError::Cancelled | AgentError::Interrupted => Error::Cancelled,
        AgentError::Stopped => Error::Stopped,
        AgentError::Memory(text) => Error::Memory(text),
        AgentError::Fault(fault) => match fault.kind {
            FaultKind::UnknownFunction => Error::UnknownFunction(fault.message),
            FaultKind::Arguments => Error::Arguments(fault.message),
            FaultKind::Handler | FaultKind::Panic => match fault.given_code {
                Some(code) => Error::Failed { code: code.into(), message: fault.message },
                None => Error::Function(fault.message),
            },
            FaultKind::Memory => Error::Memory(fault.message),
            _ => Error::Callee(fault.message),
        },
        other => Error::Value(other.to_string()),
    }
}

/// An error's text, followed by those of its sources.
pub(crate) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    chain(error).filter(|error| !error.is::<Code>()).map(abridged).collect::<Vec<_>>().join(": ")
}

/// An error and its sources.
pub(crate) fn chain<'e>(
    error: &'e (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'e (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// A text that may be of any size, cut to [`LONGEST_TEXT`].
pub(crate) fn abridged(text: impl fmt::Display) -> String {
    struct Start(String);

    impl Write for Start {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            let mut end = piece.len().min(LONGEST_TEXT - self.0.len());
            while !piece.is_char_boundary(end) {
                end -= 1;
            }
            self.0.push_str(&piece[..end]);
            if end == piece.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut start = Start(String::new());
    if write!(start, "{text}").is_err() {
        start.0.push_str("...");
    }
    start.0
}
