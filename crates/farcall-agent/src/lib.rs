//! One worker's agent: its threads, links, calls, references and autograd contexts.
//!
//! The agent moves bodies and tensors without understanding them. A [`Runtime`], which is the Python
//! package or the `farcall` crate, encodes values and runs functions. This crate is internal to those two.
//!
//! No lock of the agent is held while it calls its runtime or drops one of the runtime's values, so a runtime
//! may hold a lock of its own, such as Python's, across any method that does not say that it waits.

mod actors;
mod agent;
mod autograd;
mod call;
mod config;
mod error;
mod group;
mod local;
mod message;
mod net;
mod parallel;
mod refs;
mod runtime;
mod scheduler;
mod share;
pub mod status;
pub mod survey;
#[cfg(test)]
mod testing;
mod throttle;
mod timers;
mod trace;

pub use actors::{Actor, Blueprint, Stored};
pub use agent::{Agent, Carrier, Exit, Inlet, Manner};
pub use autograd::{Context, Graph, Orders, Pass};
pub use call::{Call, Generator, Invocation, Next, Reply, Request, Responder, Served, Step, StreamReader, pause};
pub use config::{Config, Overrides, Settings, Variables, check_rank, parse_host};
pub use error::{Departure, Error};
pub use group::{Change, Deposit, Event, Gathered, Store, Target};
pub use local::deadline;
pub use message::{Direction, Incoming, Outgoing};
pub use refs::Ref;
pub use runtime::{Runtime, Value};
pub use scheduler::Notify;
pub use share::{Download, Snapshot};
pub use timers::Timer;
