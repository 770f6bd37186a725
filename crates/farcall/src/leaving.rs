//! The ways in which a worker goes.

use std::thread;
use std::time::Duration;

use farcall_agent::{Manner, Served};

use crate::codec::Codec;
use crate::error::convert;
use crate::{Error, Worker};

/// Each of these blocks, and the worker has gone when it returns, even with an error. The worker's functions have then
/// been dropped, with all that they captured, except for one that still runs.
///
/// One of the worker's own functions may call them too. The worker then goes once that has answered.
impl<C: Codec> Worker<C> {
    /// Refuses the calls that have not started, finishes the others, and goes, in a group of either kind. After
    /// `limit` it goes anyway, with [`Error::Timeout`]. A stream that it writes may go on for half of that.
    ///
    /// A refused call fails with an [`Error::Lost`] whose `refused` is set, and can safely be repeated.
    ///
    /// ```
    /// # use farcall::{Error, Worker, backend::Native};
    /// # use std::time::Duration;
    /// # let folder = tempfile::tempdir()?;
    /// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
    /// let server = Worker::builder("server", 0).function("ping", |_, ()| Ok(())).join(backend())?;
    /// let client = Worker::builder("client", 1).join(backend())?;
    /// client.call::<()>("server", "ping", ())?;
    ///
    /// server.leave(Duration::from_secs(20))?;
    /// assert!(matches!(client.call::<()>("server", "ping", ()), Err(Error::Lost { refused: true, .. })));
    /// # Ok::<(), farcall::BoxError>(())
    /// ```
    pub fn leave(&self, limit: Duration) -> Result<(), Error> {
        self.exit(Manner::Leave, Some(limit))
    }

    /// Leaves the group gracefully, however long that takes, and serves calls meanwhile.
    ///
    /// In a group of fixed size it waits until every live member has called this and no work is left
    /// anywhere, so a server needs no other loop. In a dynamic group it waits for this worker's own work.
    pub fn shutdown(&self) -> Result<(), Error> {
        self.exit(Manner::Shutdown, None)
    }

    /// As [`shutdown`](Self::shutdown), but after `limit` the worker stops anyway, with [`Error::Timeout`].
    pub fn shutdown_within(&self, limit: Duration) -> Result<(), Error> {
        self.exit(Manner::Shutdown, Some(limit))
    }

    /// Leaves the group now. Calls in flight fail, here and on their callers.
    pub fn stop(&self) {
        let _it_has_stopped_anyway = self.exit(Manner::Stop, None);
    }

    fn exit(&self, manner: Manner, limit: Option<Duration>) -> Result<(), Error> {
        let exit = self.agent.exit(manner, limit, Served::current().or_else(|| self.origin.clone()));
        if !exit.is_deferred() {
            return exit.finish().map_err(convert);
        }
        let prepared = exit.prepare().map_err(convert);
        let name = self.agent.card().name.clone();
        let finish = move || {
            if let Err(error) = exit.finish() {
                tracing::warn!("{name} has stopped before its work was done: {error}");
            }
        };
        if thread::Builder::new().name("farcall-exit".into()).spawn(finish).is_err() {
            // With no thread to wait for the function's answer, the worker goes without it.
            return self.agent.exit(Manner::Stop, None, None).finish().map_err(convert).and(prepared);
        }
        prepared
    }
}
