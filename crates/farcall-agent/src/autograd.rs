//! Distributed autograd: the contexts that this worker keeps, and the backward passes that run in them.

mod contexts;
mod leading;
mod pass;
mod passes;
mod supervision;

pub use contexts::Context;
pub(crate) use contexts::ContextTable;
pub(crate) use pass::Gradients;
pub use pass::{Graph, Orders, Pass};
pub(crate) use passes::Passes;
