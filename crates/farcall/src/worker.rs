//! The caller's side: a handle to a running worker.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use farcall_agent::{Agent, Invocation, Outgoing, Served, deadline};
use farcall_proto::envelope::{Format, Op};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::arguments::List;
use crate::arrival::{decode, receive, result_of};
use crate::backend::Backend;
use crate::codec::{Codec, MessagePack};
use crate::error::convert;
use crate::message::Encoded;
use crate::rref::Kept;
use crate::{Arguments, Builder, Error, Event, Items, Member, Pending, RRef, Target};

/// How long [`Worker::watch`] waits for links. Dialing goes on after it.
const LINKING: Duration = Duration::from_secs(10);

/// A member of a group, or a client of one. Clones are cheap, and are the same worker.
///
/// It serves until it is [shut down](Self::shutdown) or its process ends, whether or not it is dropped.
/// A function runs at most once, and calls from one thread to one worker start in the order issued.
pub struct Worker<C = MessagePack> {
    pub(crate) agent: Arc<Agent>,
    /// The call of the asynchronous function that was given this handle. No thread tells of that in `spawn_blocking`.
    pub(crate) origin: Option<Served>,
    timeout: Option<Duration>,
    codec: PhantomData<fn() -> C>,
}

impl Worker {
    /// Starts building a worker. Its name and its rank must each be unique in the group.
    pub fn builder(name: impl Into<String>, rank: u32) -> Builder {
        Builder::new(name, rank)
    }

    /// As [`Builder::from_env`] with the default codec, which needs no type to be named.
    ///
    /// ```no_run
    /// use farcall::Worker;
    /// use farcall::backend::Native;
    ///
    /// Worker::from_env(|rank| format!("w{rank}"))?.join(Native::from_env()?)?.shutdown()?;
    /// # Ok::<(), farcall::Error>(())
    /// ```
    pub fn from_env(name: impl FnOnce(u32) -> String) -> Result<Builder, Error> {
        Builder::from_env(name)
    }

    /// Starts building a [client](Builder::client) with the default codec.
    pub fn client() -> Builder {
        Builder::client()
    }

    /// Blocks until this is a [client](Builder::client) of a group. `Worker::client().join_async(backend)` can be awaited.
    pub fn connect(backend: impl Backend) -> Result<Self, Error> {
        Self::client().join(backend)
    }
}

impl<C: Codec> Worker<C> {
    pub(crate) fn new(agent: Arc<Agent>) -> Self {
        Self { timeout: agent.timeout(), agent, origin: None, codec: PhantomData }
    }

    /// A handle to the same worker whose calls, fetches and barriers have another timeout. `None` waits for ever.
    ///
    /// ```
    /// # use farcall::{Error, Worker, backend::Native};
    /// # use std::{thread, time::Duration};
    /// # let folder = tempfile::tempdir()?;
    /// let worker = Worker::builder("w0", 0)
    ///     .function("sleep", |_, ()| Ok(thread::sleep(Duration::from_secs(60))))
    ///     .join(Native::directory(folder.path()).listen("127.0.0.1"))?;
    ///
    /// let outcome = worker.with_timeout(Duration::from_millis(10)).call::<()>("w0", "sleep", ());
    /// assert!(matches!(outcome, Err(Error::Timeout(_))));
    /// # Ok::<(), farcall::BoxError>(())
    /// ```
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self.clone() }
    }

    /// Runs `function` on another worker, or on this one, and blocks until it has the result.
    pub fn call<'t, R: DeserializeOwned>(
        &self,
        to: impl Into<Target<'t>>,
        function: &str,
        arguments: impl Arguments,
    ) -> Result<R, Error> {
        let reply = self.send(to.into(), Op::Call, function, arguments, |call| Ok(self.agent.call(call)))?;
        decode::<C, R>(receive(result_of(&self.agent, reply)?)?)
    }

    /// Sends a call, and returns without its result. It blocks only while the
    /// [queue](crate::backend::Native::queue_limit) to the callee is full. Its tensors are shared with the queue, not copied.
    pub fn call_async<'t, R: DeserializeOwned>(
        &self,
        to: impl Into<Target<'t>>,
        function: &str,
        arguments: impl Arguments,
    ) -> Pending<R> {
        let call = self.send(to.into(), Op::Call, function, arguments, |call| self.agent.start(call));
        Pending::new::<C>(self.agent.clone(), call)
    }

    /// As [`call_async`](Self::call_async), but while the queue is full the call waits in place of this thread, within
    /// its timeout. Such calls to one worker are sent in order, and one that is dropped while it waits is never sent.
    pub fn call_when_ready<'t, R: DeserializeOwned>(
        &self,
        to: impl Into<Target<'t>>,
        function: &str,
        arguments: impl Arguments,
    ) -> Pending<R> {
        let call = self.send(to.into(), Op::Call, function, arguments, |call| self.agent.start_when_ready(call));
        Pending::new::<C>(self.agent.clone(), call)
    }

    /// Opens a stream: of a Rust function that was offered as one, or of a Python generator. It does not block.
    pub fn stream<'t, T: DeserializeOwned>(
        &self,
        to: impl Into<Target<'t>>,
        function: &str,
        arguments: impl Arguments,
    ) -> Items<T> {
        let call = self.send(to.into(), Op::Stream, function, arguments, |call| self.agent.start_when_ready(call));
        let timeout = self.timeout.filter(|timeout| !timeout.is_zero());
        Items::new::<C>(call.map(|call| self.agent.read(call, timeout)))
    }

    /// Sends a call whose result stays on the callee, and returns a reference to it at once. If the
    /// function fails, so does each use of the reference.
    pub fn remote<'t, R>(
        &self,
        to: impl Into<Target<'t>>,
        function: &str,
        arguments: impl Arguments,
    ) -> Result<RRef<R>, Error> {
        let (_, handle) = self.send(to.into(), Op::Create, function, arguments, |call| self.agent.create(call))?;
        Ok(RRef::new(handle))
    }

    /// Makes this worker the owner of `value`, so that others can hold references to it.
    pub fn own<T: Serialize + Send + Sync + 'static>(&self, value: T) -> Result<RRef<T>, Error> {
        self.agent.own(Kept::value::<C, T>(value)).map(RRef::new).map_err(convert)
    }

    /// As [`own`](Self::own), for a value that never travels, such as an open file. Its references do, and this worker's
    /// functions reach it by [`RRef::local`]. A fetch of it fails.
    pub fn own_local<T: Send + Sync + 'static>(&self, value: T) -> Result<RRef<T>, Error> {
        self.agent.own(Kept::local(value)).map(RRef::new).map_err(convert)
    }

    /// Takes a snapshot of `value`, which each host holds once however many of its workers [`fetch`](Self::fetch) it.
    /// Their tensors map that copy, and hosts pass it on to each other. It lives while any worker holds a reference.
    ///
    /// ```
    /// # use farcall::{RRef, Tensor, Worker, backend::Native, ndarray::Array1};
    /// # let folder = tempfile::tempdir()?;
    /// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
    /// let learner = Worker::builder("learner", 0)
    ///     .function("weights", |context, ()| Ok(context.worker().share(&Tensor::from(Array1::from_elem(1 << 20, 0.5f32)))?))
    ///     .join(backend())?;
    /// let actor = Worker::builder("actor", 1).join(backend())?;
    ///
    /// let version: RRef<Tensor> = actor.call("learner", "weights", ())?;
    /// assert_eq!(actor.fetch(&version)?.view::<f32>()?[7], 0.5);
    /// # Ok::<(), farcall::BoxError>(())
    /// ```
    pub fn share<T: Serialize>(&self, value: &T) -> Result<RRef<T>, Error> {
        let value = Encoded::new::<C>(value).map_err(|why| unsendable("share the value", why))?;
        let shared = self.agent.share(value.outgoing(), true, &mut |_, _| unreachable!("its tensors lie on the host"));
        shared.map(RRef::new).map_err(convert)
    }

    /// Blocks until it has a copy of a reference's value.
    pub fn fetch<T: DeserializeOwned>(&self, reference: &RRef<T>) -> Result<T, Error> {
        let reply = self.agent.call(self.fetching(reference)?);
        decode::<C, T>(receive(result_of(&self.agent, reply)?)?)
    }

    /// Asks for a copy of a reference's value, and returns without it.
    pub fn fetch_async<T: DeserializeOwned>(&self, reference: &RRef<T>) -> Pending<T> {
        let call = self.fetching(reference).and_then(|call| self.agent.start(call).map_err(convert));
        Pending::new::<C>(self.agent.clone(), call)
    }

    /// This worker, as others see it.
    pub fn me(&self) -> Member {
        Member(self.agent.card().clone())
    }

    /// The members that are not known to be gone, this one included, by rank.
    pub fn members(&self) -> Vec<Member> {
        self.agent.members().into_iter().map(Member).collect()
    }

    /// The name of the transport that joins this worker to another, or `None` while they have no link.
    /// Links are made on first use.
    pub fn transport<'t>(&self, to: impl Into<Target<'t>>) -> Result<Option<String>, Error> {
        Ok(self.agent.link_status(to.into().find(&self.agent)?).transport)
    }

    /// Calls `observer` after each later change in the group, one at a time and in order. It may block
    /// and make calls. From now on this worker links to every member, so that it sees any death.
    ///
    /// ```
    /// # use farcall::{Event, Worker, backend::Native};
    /// # let folder = tempfile::tempdir()?;
    /// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
    /// let (sender, events) = std::sync::mpsc::channel();
    /// let learner = Worker::builder("learner", 0).join(backend())?;
    /// learner.watch(move |event| _ = sender.send(event))?;
    ///
    /// let actor = Worker::builder("actor", 1).join(backend())?;
    /// assert_eq!(events.recv()?, Event::Joined(actor.me()));
    /// actor.shutdown()?;
    /// assert_eq!(events.recv()?, Event::Left(actor.me()));
    /// # Ok::<(), farcall::BoxError>(())
    /// ```
    pub fn watch(&self, observer: impl Fn(Event) + Send + Sync + 'static) -> Result<(), Error> {
        self.agent.observe(move |event| observer(Event::new(event)));
        self.agent.link_to_all(LINKING).map_err(convert)
    }

    /// Blocks until every live member has entered a barrier too.
    pub fn barrier(&self) -> Result<(), Error> {
        self.agent.gather(None, deadline(self.timeout), None).map(drop).map_err(convert)
    }

    fn send<T>(
        &self,
        to: Target<'_>,
        op: Op,
        function: &str,
        arguments: impl Arguments,
        send: impl FnOnce(Invocation<'static>) -> Result<T, farcall_agent::Error>,
    ) -> Result<T, Error> {
        let to = to.find(&self.agent)?;
        let arguments = Encoded::new::<C>(&List(arguments))
            .map_err(|why| unsendable(&format!("send the arguments of {function:?}"), why))?;
        let (message, timeout) = (arguments.into_outgoing(), self.timeout);
        send(Invocation { to, op, function: function.into(), message, timeout }).map_err(convert)
    }

    fn fetching<T>(&self, reference: &RRef<T>) -> Result<Invocation<'static>, Error> {
        let handle = reference.handle.clone();
        handle.check().map_err(convert)?;
        let to = handle.key().owner;
        let message = Outgoing { format: Format::Packed, refs: vec![handle], ..Outgoing::default() };
        Ok(Invocation { to, op: Op::Fetch, function: "fetch".into(), message, timeout: self.timeout })
    }
}

fn unsendable(action: &str, why: Error) -> Error {
    let text = format!("cannot {action}: {why}");
    if matches!(why, Error::Memory(_)) { Error::Memory(text) } else { Error::Value(text) }
}

impl<C> Clone for Worker<C> {
    fn clone(&self) -> Self {
        Self { agent: self.agent.clone(), origin: self.origin.clone(), ..*self }
    }
}

impl<C> fmt::Debug for Worker<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.agent.card().name).finish()
    }
}
