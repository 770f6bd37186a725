//! What a running function can ask of its call.

use std::time::Instant;

use farcall_agent::Served;
use pyo3::prelude::*;

#[pyclass(frozen, name = "Call", module = "farcall._native")]
pub struct PyCall(pub Served);

#[pymethods]
impl PyCall {
    /// Seconds until the deadline, which are negative after it.
    #[getter]
    fn time_left(&self) -> Option<f64> {
        let (due, now) = (self.0.deadline()?, Instant::now());
        Some(due.saturating_duration_since(now).as_secs_f64() - now.saturating_duration_since(due).as_secs_f64())
    }

    #[getter]
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

/// The call whose function the calling thread runs.
#[pyfunction]
pub fn threads_call() -> Option<PyCall> {
    Served::current().map(PyCall)
}
