//! Calls, from the caller's table to the callee's reply.

mod callee;
mod caller;
mod pending;
mod responder;

pub use callee::Request;
pub(crate) use callee::{Callee, Heading};
pub(crate) use caller::Caller;
pub use caller::Invocation;
pub use pending::{Call, Reply};
pub use responder::Responder;
