//! Between the agent's errors and Python's exceptions.

use farcall_agent::Error;
use farcall_proto::envelope::{Fault, FaultKind};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::hooks::hooks;
use crate::interpreter::take_interruption;

pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let made = match &error {
        Error::Lost(departure) => hooks(py).lost_error.call1(py, (&departure.name, &departure.cause)),
        Error::Cancelled => hooks(py).cancelled_error.call1(py, (error.to_string(),)),
        // This one is also made while an interrupted shutdown fails the futures in flight.
        Error::Stopped => return PyRuntimeError::new_err(error.to_string()),
        _ => return take_interruption().unwrap_or_else(|| PyRuntimeError::new_err(error.to_string())),
    };
    raised(py, made)
}

/// The exception that a hook made, or the one that it raised in trying.
pub fn raised(py: Python<'_>, made: PyResult<Py<PyAny>>) -> PyErr {
    made.map_or_else(|error| error, |exception| PyErr::from_value(exception.into_bound(py)))
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error))
    }
}

/// An exception in the form in which it travels or is kept. It holds no frame alive.
#[derive(Clone)]
pub struct Failure {
    pub fault: Fault,
    /// Empty if the exception has no pickle.
    pub pickle: Vec<u8>,
}

impl Failure {
    /// Describes and logs what `function` raised on `worker`.
    pub fn of(py: Python<'_>, error: PyErr, kind: FaultKind, worker: &str, function: &str) -> Self {
        let error = error.into_value(py);
        let described = hooks(py).describe_error.call1(py, (&error, worker, function));
        let (text, pickle) =
            described.and_then(|described| described.extract::<(String, Vec<u8>)>(py)).unwrap_or_else(|other| {
                (format!("{function} raised on {worker}, and describing that raised {other}"), Vec::new())
            });
        Self { fault: Fault::new(kind, text), pickle }
    }

    /// A new exception each time.
    pub fn exception(&self, py: Python<'_>) -> PyErr {
        raised(py, hooks(py).remote_error.call1(py, (&self.fault.message, PyBytes::new(py, &self.pickle))))
    }
}
