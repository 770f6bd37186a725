//! Reading a stream.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, ready};
use std::time::Instant;

use farcall_agent::{Incoming, Next, StreamReader, Timer, deadline};
use serde::de::DeserializeOwned;

use crate::Error;
use crate::arrival::{Arrival, decode, receive, result_of};
use crate::codec::Codec;
use crate::error::convert;
use crate::message::Received;
use crate::waking::Sleeper;

/// The items of a stream, in order. Await [`next`](Self::next) on any executor, use it as a `futures` stream, or
/// block in a `for` loop. Dropping it closes the stream.
///
/// The writer's error, or its loss, is the last item. The worker's timeout bounds the wait for each item, and after an
/// [`Error::Timeout`], or an item of the wrong type, the stream goes on.
///
/// ```
/// # use farcall::{Worker, backend::Native};
/// # let folder = tempfile::tempdir()?;
/// let worker = Worker::builder("w0", 0)
///     .stream("count", |_, (end,): (u32,)| Ok((0..end).map(Ok)))
///     .join(Native::directory(folder.path()).listen("127.0.0.1"))?;
///
/// let mut sum = 0;
/// for number in worker.stream::<u32>("w0", "count", (4,)) {
///     sum += number?;
/// }
/// assert_eq!(sum, 6);
/// # Ok::<(), farcall::BoxError>(())
/// ```
#[must_use = "dropping it closes the stream"]
pub struct Items<T> {
    /// A stream that could not be opened gives its error once.
    reading: Result<Reading, Option<Error>>,
    decode: fn(Received) -> Result<T, Error>,
}

struct Reading {
    reader: StreamReader,
    arriving: Option<Arc<Arrival>>,
    bell: Arc<Bell>,
    /// When the wait for the next item times out.
    alarm: Option<(Instant, Timer)>,
}

/// Wakes whichever task has polled last.
#[derive(Default)]
struct Bell {
    sleeper: Sleeper,
    /// Whether the next item will ring it.
    is_hung: AtomicBool,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.sleeper.wake();
    }
}

impl<T> Items<T> {
    pub(crate) fn new<C: Codec>(reader: Result<StreamReader, Error>) -> Self
    where
        T: DeserializeOwned,
    {
        let read = |reader| Reading { reader, arriving: None, bell: Arc::default(), alarm: None };
        Self { reading: reader.map(read).map_err(Some), decode: decode::<C, T> }
    }

    /// The next item, or `None` at the end. No item is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Result<T, Error>> {
        // A wait that was given up does not count against this one.
        if let Ok(reading) = &mut self.reading {
            reading.alarm = None;
        }
        poll_fn(|context| self.poll(context)).await
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<Option<Result<T, Error>>> {
        let next = match &mut self.reading {
            Ok(reading) => ready!(reading.poll(context)),
            Err(error) => error.take().map(Err),
        };
        Poll::Ready(next.map(|item| item.and_then(self.decode)))
    }
}

impl Reading {
    fn open(&self, next: Next) -> Option<Result<Incoming, Error>> {
        match next {
            Next::Item(item) => Some(Ok(item)),
            Next::End(reply) => result_of(self.reader.agent(), reply).err().map(Err),
            Next::Closed => None,
        }
    }

    fn wait(&mut self) -> Option<Result<Received, Error>> {
        if let Some(arrival) = self.arriving.take() {
            return Some(arrival.wait(self.reader.agent()));
        }
        match self.reader.next() {
            Ok(next) => self.open(next).map(|item| item.and_then(receive)),
            Err(error) => {
                if error == farcall_agent::Error::Stopped {
                    self.reader.close();
                }
                Some(Err(convert(error)))
            }
        }
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<Option<Result<Received, Error>>> {
        loop {
            if let Some(arrival) = &self.arriving {
                let received = ready!(arrival.poll(context));
                self.arriving = None;
                return Poll::Ready(Some(received));
            }
            let Some(next) = self.reader.try_next() else { return self.watch(context).map(|error| Some(Err(error))) };
            self.alarm = None;
            match self.open(next) {
                Some(Ok(item)) if !item.is_whole() => self.arriving = Some(Arrival::begin(self.reader.agent(), item)),
                item => return Poll::Ready(item.map(|item| item.and_then(receive))),
            }
        }
    }

    /// Has the task woken by the next item, or gives the error of a wait that has taken too long.
    fn watch(&mut self, context: &Context<'_>) -> Poll<Error> {
        self.bell.sleeper.note(context);
        if self.alarm.take_if(|(due, _)| *due <= Instant::now()).is_some() {
            return Poll::Ready(convert(self.reader.timed_out()));
        }
        if self.alarm.is_none() {
            let set = |due| (due, self.reader.agent().wake_at(due, self.bell.clone().into()));
            self.alarm = deadline(self.reader.timeout()).map(set);
        }
        if !self.bell.is_hung.swap(true, SeqCst) {
            let bell = self.bell.clone();
            self.reader.on_ready(move || {
                bell.is_hung.store(false, SeqCst);
                bell.wake();
            });
        }
        Poll::Pending
    }
}

impl<T> futures_core::Stream for Items<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll(context)
    }
}

impl<T: 'static> IntoIterator for Items<T> {
    type Item = Result<T, Error>;
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + Send>;

    /// Blocks for each item.
    fn into_iter(self) -> Self::IntoIter {
        let decode = self.decode;
        match self.reading {
            Ok(mut reading) => Box::new(std::iter::from_fn(move || Some(reading.wait()?.and_then(decode)))),
            Err(error) => Box::new(error.into_iter().map(Err)),
        }
    }
}

impl<T> fmt::Debug for Items<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Items").finish_non_exhaustive()
    }
}
