//! Remote references.

use std::any::{Any, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use farcall_agent::{Ref, Snapshot, Value, deadline};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::codec::Codec;
use crate::error::convert;
use crate::message::{Attachment, Encoded};
use crate::{Error, Member};

/// A reference to a `T` that stays on its owner, a Rust or a Python worker.
///
/// The value lives while any live worker holds a reference to it. References come from
/// [`Worker::remote`](crate::Worker::remote), [`Worker::own`](crate::Worker::own) and
/// [`Worker::share`](crate::Worker::share), and travel in arguments and results. `T` is checked when the value is used.
///
/// ```
/// # use farcall::{RRef, Worker, backend::Native};
/// use std::sync::Mutex;
///
/// # let folder = tempfile::tempdir()?;
/// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
/// let server = Worker::builder("server", 0)
///     .function("counter", |_, ()| Ok(Mutex::new(0u64)))
///     .function("count", |_, (counter,): (RRef<Mutex<u64>>,)| {
///         *counter.local()?.lock().unwrap() += 1;
///         Ok(())
///     })
///     .join(backend())?;
/// let client = Worker::builder("client", 1).join(backend())?;
///
/// let counter: RRef<u64> = client.remote("server", "counter", ())?;
/// let () = client.call("server", "count", (&counter,))?;
/// assert_eq!(client.fetch(&counter)?, 1);
/// # Ok::<(), farcall::BoxError>(())
/// ```
pub struct RRef<T> {
    pub(crate) handle: Ref,
    value: PhantomData<fn() -> T>,
}

impl<T> RRef<T> {
    pub(crate) fn new(handle: Ref) -> Self {
        Self { handle, value: PhantomData }
    }

    /// The worker that keeps the value, or `None` if it was gone before this worker joined.
    pub fn owner(&self) -> Option<Member> {
        self.handle.agent().card_of(self.handle.key().owner).map(Member)
    }

    /// On the owner: the value itself. Waits for it to be made, for at most the worker's timeout.
    pub fn local(&self) -> Result<Arc<T>, Error>
    where
        T: Send + Sync + 'static,
    {
        let deadline = deadline(self.handle.agent().timeout());
        let value = self.handle.await_value(deadline).map_err(convert)?;
        if value.is::<Snapshot>() {
            return Err(Error::Value("a shared value is kept only as a snapshot. Use fetch, on its owner too".into()));
        }
        let kept = Kept::of(value);
        let wrong = |_| Error::Value(format!("the reference is to {}, not {}", kept.type_name, type_name::<T>()));
        kept.value.clone().downcast().map_err(wrong)
    }
}

impl<T> Clone for RRef<T> {
    fn clone(&self) -> Self {
        Self::new(self.handle.clone())
    }
}

impl<T> fmt::Debug for RRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RRef").field("owner", &self.owner()).finish_non_exhaustive()
    }
}

impl<T> Serialize for RRef<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.handle.attach(serializer)
    }
}

impl<'de, T> Deserialize<'de> for RRef<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ref::find(deserializer).map(Self::new)
    }
}

/// A value that this worker owns, with the means to send it to whoever fetches it.
pub(crate) struct Kept {
    value: Arc<dyn Any + Send + Sync>,
    type_name: &'static str,
    encode: fn(&dyn Any) -> Result<Encoded, Error>,
}

impl Kept {
    pub fn value<C: Codec, T: Serialize + Send + Sync + 'static>(value: T) -> Value {
        let encode = |value: &dyn Any| Encoded::new::<C>(value.downcast_ref::<T>().expect("it was made with a T"));
        Arc::new(Self { value: Arc::new(value), type_name: type_name::<T>(), encode })
    }

    pub fn local<T: Send + Sync + 'static>(value: T) -> Value {
        let encode = |_: &dyn Any| Err(Error::Value(format!("the {} was made with own_local", type_name::<T>())));
        Arc::new(Self { value: Arc::new(value), type_name: type_name::<T>(), encode })
    }

    pub fn of(value: Value) -> Arc<Self> {
        value
            .downcast()
            .expect("a Rust worker's agent keeps nothing else for a reference, and serves its snapshots itself")
    }

    pub fn encode(&self) -> Result<Encoded, Error> {
        (self.encode)(&*self.value)
    }
}
