//! The native half of a `Stream`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};

use farcall_agent::{Next, StreamReader, deadline};
use pyo3::exceptions::{PyException, PyStopAsyncIteration, PyStopIteration};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::errors::{OrRaise, RpcError, exception, quote, rebuild};
use crate::hooks::hooks;
use crate::interpreter::ExitGuard;
use crate::profiler::Range;
use crate::promise::Promise;
use crate::runtime::report;
use crate::values::{Decoded, decode};

/// An item that has been decoded, and what the thread that takes it must do.
struct Item {
    value: Py<PyAny>,
    arrived: Option<Py<PyAny>>,
    unrecorded: Option<Py<PyAny>>,
}

struct Shared {
    reader: StreamReader,
    /// What a thread of the pool has decoded for an event loop, which must not wait for a device or a reference.
    /// It is locked meanwhile, so that no later item is taken first.
    prepared: Mutex<Option<PyResult<Item>>>,
    /// Threads within `next`. Nothing is prepared while there is one, since it would wait for the item after that.
    takers: AtomicUsize,
    /// Whether the program has closed it.
    is_closed: AtomicBool,
    /// Whether it has ended with an error after which a program may try again, and must then not find a plain end.
    has_lost_an_item: AtomicBool,
}

impl Shared {
    /// The end of the stream is a `StopIteration`.
    fn open(&self, py: Python<'_>, next: Next) -> PyResult<Item> {
        let agent = self.reader.agent();
        let error = match next {
            Next::Item(message) => match decode(py, agent, message) {
                Ok(Decoded { value, arrived, unrecorded, .. }) => {
                    return Ok(Item { value: value.unbind(), arrived, unrecorded });
                }
                Err(error) => {
                    let is_timeout = error.is_instance(py, hooks(py).timeout_error.bind(py));
                    let is_interruption = !error.is_instance_of::<PyException>(py);
                    self.has_lost_an_item.store(is_timeout || is_interruption, SeqCst);
                    error
                }
            },
            Next::End(Ok(reply)) => match reply.fault {
                Some(fault) => rebuild(py, &fault, &reply.message.body, &agent.card().name),
                None => return Err(PyStopIteration::new_err(())),
            },
            Next::End(Err(error)) => exception(py, error),
            Next::Closed if self.has_lost_an_item.swap(false, SeqCst) => {
                RpcError::new_err("the stream has ended early: a timeout or a signal cut off an item as it arrived")
            }
            Next::Closed => return Err(PyStopIteration::new_err(())),
        };
        self.reader.close();
        if error.is_instance_of::<PyStopIteration>(py) || error.is_instance_of::<PyStopAsyncIteration>(py) {
            // Raised as it is, it would pass for the end.
            let wrapped = RpcError::new_err(format!("the stream has failed with {}", quote(py, &error)));
            wrapped.set_cause(py, Some(error));
            return Err(wrapped);
        }
        Err(error)
    }

    fn prepare(&self, py: Python<'_>) {
        let mut prepared = self.prepared.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        if prepared.is_none() && self.takers.load(SeqCst) == 0 && self.reader.peek() == Some(false) {
            *prepared = self.reader.try_next().map(|next| self.open(py, next));
        }
        drop(prepared);
        if self.is_closed.load(SeqCst) {
            self.drop_what_is_left();
        }
    }

    /// It does not wait for an item that is being prepared. `prepare` drops that.
    fn drop_what_is_left(&self) {
        self.has_lost_an_item.store(false, SeqCst);
        let _unread = self.prepared.try_lock().map(|mut prepared| prepared.take());
    }

    fn take(&self, py: Python<'_>) -> PyResult<Item> {
        if self.is_closed.load(SeqCst) {
            return Err(PyStopIteration::new_err(()));
        }
        let prepared = self.prepared.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner).take();
        if let Some(item) = prepared.transpose()? {
            if let Some(arrived) = &item.arrived {
                arrived.call_method1(py, intern!(py, "take"), (&item.value,))?;
            }
            return Ok(item);
        }
        let next = self.reader.try_next().map_or_else(|| self.wait(py), Ok)?;
        self.open(py, next)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<Next> {
        let (due, _range) = (deadline(self.reader.timeout()), Range::open(py, || "rpc_wait".into()));
        loop {
            py.detach(|| self.reader.await_next(due)).or_raise(py)?;
            // A signal that came during the wait would otherwise be raised once the item is taken, and cost it.
            py.check_signals()?;
            if let Some(next) = self.reader.try_next() {
                return Ok(next);
            }
        }
    }
}

/// Reads one stream. Dropping it closes the stream.
#[pyclass(frozen, name = "StreamReader", module = "farcall._native")]
pub struct PyStreamReader(Arc<Shared>);

impl From<StreamReader> for PyStreamReader {
    fn from(reader: StreamReader) -> Self {
        let (prepared, takers, is_closed, has_lost_an_item) = Default::default();
        Self(Arc::new(Shared { reader, prepared, takers, is_closed, has_lost_an_item }))
    }
}

#[pymethods]
impl PyStreamReader {
    /// Waits for the next item. Raises `StopIteration` after the last.
    fn next(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (shared, _guard) = (&*self.0, ExitGuard::new());
        // A pending signal would otherwise be raised in the unpickler, and cost the item.
        py.check_signals()?;
        shared.takers.fetch_add(1, SeqCst);
        let taken = shared.take(py);
        shared.takers.fetch_sub(1, SeqCst);
        let Item { value, unrecorded, .. } = taken?;
        if let Some(unrecorded) = unrecorded {
            unrecorded.call_method0(py, intern!(py, "locate"))?;
        }
        Ok(value)
    }

    /// Whether `next` would not wait.
    fn is_ready(&self) -> bool {
        if self.0.is_closed.load(SeqCst) {
            return true;
        }
        let prepared = self.0.prepared.try_lock();
        prepared.is_ok_and(|prepared| prepared.is_some() || self.0.reader.peek() == Some(true))
    }

    /// Has `callback()` called on a thread of the pool, once `next` would not wait.
    fn when_ready(&self, callback: Py<PyAny>) {
        // A stream that the program has dropped must close, although something waits for it.
        let shared = Arc::downgrade(&self.0);
        self.0.reader.spawn_when_ready(move || {
            Python::attach(|py| {
                if let Some(shared) = shared.upgrade() {
                    shared.prepare(py);
                }
                report(py, callback.call0(py));
            });
        });
    }

    /// A promise of this stream's agent, for a future that Python completes.
    fn promise(&self) -> Promise {
        Promise::manual(self.0.reader.agent())
    }

    /// How many seconds one item may take.
    #[getter]
    fn timeout(&self) -> Option<f64> {
        self.0.reader.timeout().map(|timeout| timeout.as_secs_f64())
    }

    /// The error of a wait that has taken that long.
    fn timed_out(&self, py: Python<'_>) -> Py<PyAny> {
        exception(py, self.0.reader.timed_out()).into_value(py).into_any()
    }

    fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        self.0.reader.close();
        self.0.drop_what_is_left();
    }
}
