//! Setting a worker up.

use std::sync::Arc;
use std::time::Duration;

use farcall_agent::{Config, Settings, Variables};
use farcall_link::channel::{AnyChannel, Channel, PeerChannel};
use serde::Serialize;

use crate::backend::{Backend, Startup};
use crate::codec::{Codec, MessagePack};
use crate::error::convert;
use crate::handlers::Handlers;
use crate::{BoxError, Context, Error, Parameters, Worker};

/// A worker that has not joined its group. Mistakes in it are reported by [`join`](Self::join).
///
/// Options that concern only one backend belong to that [`Backend`].
#[must_use]
pub struct Builder<C = MessagePack> {
    config: Result<Config, Error>,
    channel_order: Option<Vec<String>>,
    handlers: Handlers<C>,
}

impl<C: Codec> Builder<C> {
    /// As [`Worker::builder`], for any codec: `Builder::<Json>::new("w0", 0)`.
    pub fn new(name: impl Into<String>, rank: u32) -> Self {
        let config = Settings::from_env().map(|settings| Config::new(name.into(), rank, None, settings));
        Self { config: config.map_err(convert), channel_order: None, handlers: Handlers::new() }
    }

    /// A worker with the `RANK` and `WORLD_SIZE` that a launcher such as torchrun has set. `name` gives
    /// the name of a rank.
    ///
    /// ```no_run
    /// use farcall::backend::Native;
    /// use farcall::{Builder, Worker};
    ///
    /// let worker: Worker = Builder::from_env(|rank| format!("w{rank}"))?.join(Native::from_env()?)?;
    /// worker.shutdown()?;
    /// # Ok::<(), farcall::Error>(())
    /// ```
    pub fn from_env(name: impl FnOnce(u32) -> String) -> Result<Self, Error> {
        let (rank, size) = Variables::of_process().rank_and_world_size().map_err(convert)?;
        let Some(size) = size else {
            let advice = "For a dynamic group, give the rank to Worker::builder";
            return Err(Error::Start(format!("RANK is set, but WORLD_SIZE is empty or not set. {advice}")));
        };
        Ok(Self::new(name(rank), rank).world_size(size))
    }

    /// Fixes the size of the group, so that `join` waits for every rank. Without it the group is
    /// dynamic, and workers come and go.
    pub fn world_size(self, size: u32) -> Self {
        self.set(|config| config.size = Some(size))
    }

    /// How many functions may run at once: 16 unless set. One that waits inside farcall does not count.
    pub fn threads(self, count: usize) -> Self {
        self.set(|config| config.threads = count)
    }

    /// The timeout of calls, fetches and barriers: 60 s unless set. `None` or zero waits for ever.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        self.set(|config| config.timeout = timeout.into())
    }

    /// Offers a function. It takes its arguments as a tuple, and runs on one of farcall's threads, where
    /// it may block. An error that it returns, or a panic, reaches the caller as [`Error::Function`].
    pub fn function<P: Parameters, R: Serialize + Send + Sync + 'static>(
        mut self,
        name: &str,
        function: impl Fn(&Context<C>, P) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> Self {
        if !self.handlers.add(name, function) {
            self.config = self.config.and(Err(Error::Start(format!("two functions are named {name:?}"))));
        }
        self
    }

    /// Offers a channel for tensor memory. Two workers use the best that both have.
    pub fn channel(self, channel: impl Channel) -> Self {
        self.offer(AnyChannel::plain(channel))
    }

    /// As [`channel`](Self::channel), for one that keeps state for each peer.
    pub fn peer_channel(self, channel: impl PeerChannel) -> Self {
        self.offer(AnyChannel::peer(channel))
    }

    fn offer(mut self, channel: Arc<AnyChannel>) -> Self {
        self.config = self.config.and_then(|mut config| {
            config.channels.register(channel).map_err(|error| Error::Start(format!("channel {error}")))?;
            Ok(config)
        });
        self
    }

    /// Offers only the channels named, and prefers them in that order.
    pub fn channels(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.channel_order = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Starts the worker, and blocks until it has joined its group.
    pub fn join(self, backend: impl Backend) -> Result<Worker<C>, Error> {
        let mut config = self.config?;
        if let Some(names) = &self.channel_order {
            config.channels.select(names).map_err(|error| Error::Start(format!("cannot choose channels: {error}")))?;
        }
        let agent = backend.start(Startup { config, runtime: Arc::new(self.handlers) })?.0;
        agent.serve();
        Ok(Worker::new(agent))
    }

    fn set(mut self, change: impl FnOnce(&mut Config)) -> Self {
        if let Ok(config) = &mut self.config {
            change(config);
        }
        self
    }
}
