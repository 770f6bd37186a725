//! A function's view of its call.

use std::fmt;
use std::time::Instant;

use farcall_agent::{Responder, Served};

use crate::codec::{Codec, MessagePack};
use crate::{Member, Worker};

/// What a function knows of the call that it serves.
///
/// ```
/// # use farcall::{Worker, backend::Native};
/// # let folder = tempfile::tempdir()?;
/// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
/// let server = Worker::builder("server", 0)
///     .function("greet", |context, ()| {
///         let title: String = context.worker().call(&context.caller(), "title", ())?;
///         Ok(format!("hello, {title} {}", context.caller().name()))
///     })
///     .join(backend())?;
/// let client = Worker::builder("client", 1).function("title", |_, ()| Ok("dear")).join(backend())?;
///
/// assert_eq!(client.call::<String>("server", "greet", ())?, "hello, dear client");
/// # Ok::<(), farcall::BoxError>(())
/// ```
pub struct Context<C = MessagePack> {
    worker: Worker<C>,
    call: Served,
}

impl<C: Codec> Context<C> {
    pub(crate) fn new(responder: &Responder) -> Self {
        Self { worker: Worker::new(responder.agent().clone()), call: responder.served() }
    }

    /// The same, for a function that has no thread of its own.
    pub(crate) fn for_task(mut self) -> Self {
        self.worker.origin = Some(self.call.clone());
        self
    }

    /// The worker that runs the function. While a function waits for a call of its own, another may run.
    pub fn worker(&self) -> &Worker<C> {
        &self.worker
    }

    /// The worker that made the call.
    pub fn caller(&self) -> Member {
        Member(self.call.caller().clone())
    }

    /// When the caller stops waiting: its timeout, counted from the request's arrival. A stream has none.
    pub fn deadline(&self) -> Option<Instant> {
        self.call.deadline()
    }

    /// Whether the caller has cancelled the call, or can get no answer since either worker has gone.
    pub fn is_cancelled(&self) -> bool {
        self.call.is_cancelled()
    }
}

impl<C> Clone for Context<C> {
    fn clone(&self) -> Self {
        Self { worker: self.worker.clone(), call: self.call.clone() }
    }
}

impl<C> fmt::Debug for Context<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("worker", &self.worker).field("caller", &self.call.caller().name).finish()
    }
}
