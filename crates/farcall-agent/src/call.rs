//! Calls, from the caller's table to the callee's reply. A stream is a call whose reply follows any number of items.

mod callee;
mod caller;
mod door;
mod excused;
mod line;
mod pending;
mod reader;
mod responder;
mod served;
mod writer;

pub use callee::Request;
pub(crate) use callee::{Callee, Heading};
pub use caller::Invocation;
pub(crate) use caller::{Caller, window_before_creation};
pub(crate) use door::Stage;
pub(crate) use line::Lines;
pub use pending::{Call, Reply};
pub use reader::{Next, StreamReader};
pub use responder::Responder;
pub use served::Served;
pub(crate) use writer::Writers;
pub use writer::{Generator, Step, pause};
