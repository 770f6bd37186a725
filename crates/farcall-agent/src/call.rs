//! Calls, from the caller's table to the callee's reply.

mod caller;
mod dispatch;
mod message;
mod send;
mod serve;
mod transfer;

pub(crate) use caller::Calls;
pub use caller::{Call, Invocation, Reply};
pub(crate) use dispatch::Ending;
pub use message::{Direction, Incoming, Outgoing};
pub use serve::{Request, Responder};
pub(crate) use transfer::Transfers;
