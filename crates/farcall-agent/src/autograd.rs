//! Distributed autograd: the contexts that this worker keeps, and the backward passes that run in them.

mod contexts;
mod pass;
mod passes;

pub use contexts::Context;
pub(crate) use contexts::ContextTable;
pub use pass::{Graph, Pass};
pub(crate) use passes::Passes;
