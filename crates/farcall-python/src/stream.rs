//! The native half of a `Stream`.

use std::sync::{Arc, Mutex, PoisonError};

use farcall_agent::{Next, StreamReader};
use pyo3::exceptions::{PyStopAsyncIteration, PyStopIteration};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::errors::{OrRaise, RpcError, exception, quote, rebuild};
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
                Err(error) => error,
            },
            Next::End(Ok(reply)) => match reply.fault {
                Some(fault) => rebuild(py, &fault, &reply.message.body, &agent.card().name),
                None => return Err(PyStopIteration::new_err(())),
            },
            Next::End(Err(error)) => exception(py, error),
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
        if prepared.is_none() && self.reader.peek() == Some(false) {
            *prepared = self.reader.try_next().map(|next| self.open(py, next));
        }
    }

    fn take_prepared(&self, py: Python<'_>) -> Option<PyResult<Item>> {
        self.prepared.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// Reads one stream. Dropping it closes the stream.
#[pyclass(frozen, name = "StreamReader", module = "farcall._native")]
pub struct PyStreamReader(Arc<Shared>);

impl From<StreamReader> for PyStreamReader {
    fn from(reader: StreamReader) -> Self {
        Self(Arc::new(Shared { reader, prepared: Mutex::default() }))
    }
}

#[pymethods]
impl PyStreamReader {
    /// Waits for the next item. Raises `StopIteration` after the last.
    fn next(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (shared, _guard) = (&*self.0, ExitGuard::new());
        // A pending signal would otherwise be raised in the unpickler, and cost the item.
        py.check_signals()?;
        let wait = || {
            let _range = Range::open(py, || "rpc_wait".into());
            py.detach(|| shared.reader.next()).or_raise(py)
        };
        let Item { value, unrecorded, .. } = match shared.take_prepared(py).transpose()? {
            Some(item) => {
                if let Some(arrived) = &item.arrived {
                    arrived.call_method1(py, intern!(py, "take"), (&item.value,))?;
                }
                item
            }
            None => shared.open(py, shared.reader.try_next().map_or_else(wait, Ok)?)?,
        };
        if let Some(unrecorded) = unrecorded {
            unrecorded.call_method0(py, intern!(py, "locate"))?;
        }
        Ok(value)
    }

    /// Whether `next` would not wait.
    fn is_ready(&self) -> bool {
        let prepared = self.0.prepared.try_lock();
        prepared.is_ok_and(|prepared| prepared.is_some() || self.0.reader.peek() == Some(true))
    }

    /// Has `callback()` called on a thread of the pool, once `next` would not wait.
    fn when_ready(&self, callback: Py<PyAny>) {
        // A stream that the program has dropped must close, although something waits for it.
        let (agent, shared) = (self.0.reader.agent().clone(), Arc::downgrade(&self.0));
        let task = move || {
            Python::attach(|py| {
                if let Some(shared) = shared.upgrade() {
                    shared.prepare(py);
                }
                report(py, callback.call0(py));
            });
        };
        self.0.reader.on_ready(move || agent.spawn(task));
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

    fn close(&self, py: Python<'_>) {
        self.0.reader.close();
        drop(self.0.take_prepared(py));
    }
}
