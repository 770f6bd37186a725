//! Setting a worker up.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use farcall_agent::{Agent, Config, Settings, Variables};
use farcall_link::channel::{AnyChannel, Channel, PeerChannel};
use futures_core::Stream;
use serde::Serialize;

use crate::backend::{Backend, Startup};
use crate::codec::{Codec, MessagePack};
use crate::error::convert;
use crate::serving::{Function, Functions, Server, Spawner};
use crate::{BoxError, Context, Error, Parameters, Worker, joining};

/// A worker that has not joined its group. Mistakes in it are reported by [`join`](Self::join).
///
/// Options that concern only one backend belong to that [`Backend`].
#[must_use]
pub struct Builder<C = MessagePack> {
    config: Result<Config, Error>,
    channel_order: Option<Vec<String>>,
    functions: Functions,
    spawner: Option<Spawner>,
    codec: PhantomData<fn() -> C>,
}

impl<C: Codec> Builder<C> {
    /// As [`Worker::builder`], for any codec: `Builder::<Json>::new("w0", 0)`.
    pub fn new(name: impl Into<String>, rank: u32) -> Self {
        Self::with(|settings| Config::new(name.into(), rank, None, settings))
    }

    /// A client, which uses a group without being a member: it makes calls, but serves none and owns no values. No
    /// barrier or shutdown waits for it, and it needs no name, rank or open port.
    pub fn client() -> Self {
        Self::with(Config::of_client)
    }

    fn with(config: impl FnOnce(Settings) -> Config) -> Self {
        let config = Settings::from_env().map(config).map_err(convert);
        Self { config, channel_order: None, functions: Functions::default(), spawner: None, codec: PhantomData }
    }

    /// A worker with the `RANK` and `WORLD_SIZE` that a launcher such as torchrun has set. `name` gives
    /// the name of a rank. This needs the codec to be named somewhere, and [`Worker::from_env`] does not.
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

    /// Drops the queued calls that have timed out, or whose caller is gone. Otherwise they run.
    pub fn drop_abandoned_calls(self, drops: bool) -> Self {
        self.set(|config| config.drops_abandoned_calls = drops)
    }

    /// Has an executor run the asynchronous functions and streams. Otherwise farcall's threads poll them, which does
    /// not suit the futures that need their runtime around them, as tokio's timers and sockets do.
    ///
    /// ```
    /// # use farcall::Worker;
    /// let runtime = tokio::runtime::Runtime::new()?;
    /// let handle = runtime.handle().clone();
    /// let builder = Worker::builder("server", 0).spawner(move |task| _ = handle.spawn(task));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn spawner(self, spawn: impl Fn(Pin<Box<dyn Future<Output = ()> + Send>>) + Send + Sync + 'static) -> Self {
        Self { spawner: Some(Box::new(spawn)), ..self }
    }

    /// Offers a function. It takes its arguments as a tuple, and runs on one of farcall's threads, where
    /// it may block. An error that it returns, or a panic, reaches the caller as [`Error::Function`].
    pub fn function<P: Parameters, R: Serialize + Send + Sync + 'static>(
        self,
        name: &str,
        function: impl Fn(&Context<C>, P) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.try_function(name, function)
    }

    /// As [`function`](Self::function), for one with an error type of its own, such as `anyhow::Error` or a
    /// [`Failure`](crate::Failure).
    pub fn try_function<P: Parameters, R: Serialize + Send + Sync + 'static, E: Into<BoxError>>(
        self,
        name: &str,
        function: impl Fn(&Context<C>, P) -> Result<R, E> + Send + Sync + 'static,
    ) -> Self {
        self.add(name, Function::plain(function))
    }

    /// Offers an asynchronous function, which holds no thread while it waits. It runs on the
    /// [executor](Self::spawner), and its future is dropped if the caller cancels the call.
    ///
    /// ```
    /// # use farcall::{Worker, backend::Native};
    /// # let folder = tempfile::tempdir()?;
    /// let worker = Worker::builder("w0", 0)
    ///     .function("square", |_, (x,): (u32,)| Ok(x * x))
    ///     .async_function("fourth", |context, (x,): (u32,)| async move {
    ///         let square: u32 = context.worker().call_when_ready("w0", "square", (x,)).await?;
    ///         Ok(square * square)
    ///     })
    ///     .join(Native::directory(folder.path()).listen("127.0.0.1"))?;
    ///
    /// assert_eq!(worker.call::<u32>("w0", "fourth", (3,))?, 81);
    /// # Ok::<(), farcall::BoxError>(())
    /// ```
    pub fn async_function<P, R, F>(
        self,
        name: &str,
        function: impl Fn(Context<C>, P) -> F + Send + Sync + 'static,
    ) -> Self
    where
        P: Parameters + Send + 'static,
        R: Serialize + Send + Sync + 'static,
        F: Future<Output = Result<R, BoxError>> + Send + 'static,
    {
        self.try_async_function(name, function)
    }

    /// As [`async_function`](Self::async_function), for one with an error type of its own.
    pub fn try_async_function<P, R, E, F>(
        self,
        name: &str,
        function: impl Fn(Context<C>, P) -> F + Send + Sync + 'static,
    ) -> Self
    where
        P: Parameters + Send + 'static,
        R: Serialize + Send + Sync + 'static,
        E: Into<BoxError>,
        F: Future<Output = Result<R, E>> + Send + 'static,
    {
        self.add(name, Function::asynchronous(function))
    }

    /// Offers a function whose [items](crate::Items) are read as they are made. The iterator may block. It is asked
    /// only while its reader has room, and is dropped at its first error or when the stream closes.
    pub fn stream<P, T, I>(
        self,
        name: &str,
        function: impl Fn(&Context<C>, P) -> Result<I, BoxError> + Send + Sync + 'static,
    ) -> Self
    where
        P: Parameters,
        T: Serialize,
        I: IntoIterator<Item = Result<T, BoxError>, IntoIter: Send + 'static>,
    {
        self.add(name, Function::stream(function))
    }

    /// As [`stream`](Self::stream), for a `futures` stream. It runs on the [executor](Self::spawner).
    pub fn async_stream<P, T, S>(
        self,
        name: &str,
        function: impl Fn(Context<C>, P) -> S + Send + Sync + 'static,
    ) -> Self
    where
        P: Parameters + Send + 'static,
        T: Serialize,
        S: Stream<Item = Result<T, BoxError>> + Send + 'static,
    {
        self.add(name, Function::async_stream(function))
    }

    fn add(mut self, name: &str, function: Function) -> Self {
        if self.functions.insert(name.to_owned(), Arc::new(function)).is_some() {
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
        self.start(backend).map(Self::serve)
    }

    /// As [`join`](Self::join), on any executor. Dropping the future gives up the join, and the worker serves no call.
    pub async fn join_async(self, backend: impl Backend + Send + 'static) -> Result<Worker<C>, Error> {
        joining::on_own_thread(move || self.start(backend)).await.map(Self::serve)
    }

    fn start(self, backend: impl Backend) -> Result<Arc<Agent>, Error> {
        let mut config = self.config?;
        if let Some(names) = &self.channel_order {
            config.channels.select(names).map_err(|error| Error::Start(format!("cannot choose channels: {error}")))?;
        }
        if config.is_client() && (config.size.is_some() || !self.functions.is_empty()) {
            return Err(Error::Start("a client has no functions and no world size. Join as a member".into()));
        }
        let runtime = Arc::new(Server::new(self.functions, self.spawner));
        Ok(backend.start(Startup { config, runtime })?.0)
    }

    fn serve(agent: Arc<Agent>) -> Worker<C> {
        agent.serve();
        Worker::new(agent)
    }

    fn set(mut self, change: impl FnOnce(&mut Config)) -> Self {
        if let Ok(config) = &mut self.config {
            change(config);
        }
        self
    }
}

impl<C> fmt::Debug for Builder<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.config.as_ref().map(|config| &config.name);
        f.debug_struct("Builder")
            .field("name", &name)
            .field("functions", &self.functions.keys())
            .finish_non_exhaustive()
    }
}
