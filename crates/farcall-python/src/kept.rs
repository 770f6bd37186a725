//! What a Python worker keeps as a reference's value.

use std::sync::{Arc, OnceLock};

use farcall_agent::Value;
use pyo3::intern;
use pyo3::prelude::*;

use crate::cuda_streams::has_cuda_started;
use crate::errors::Failure;
use crate::hooks::hooks;

pub struct Kept {
    /// The function's result, or what it raised.
    pub outcome: Result<Py<PyAny>, Failure>,
    /// Whether the function had arguments that need a gradient, and that no context recorded.
    pub is_unrecorded: bool,
    /// Python's `Made`: where the streams stood when the value was made. Unset until CUDA has started.
    made: OnceLock<Py<PyAny>>,
}

impl Kept {
    /// A value that this thread has just made.
    pub fn made_here(py: Python<'_>, value: Py<PyAny>) -> PyResult<Value> {
        Self::result(py, value, false)
    }

    /// The same, for what a function has returned.
    pub fn result(py: Python<'_>, value: Py<PyAny>, is_unrecorded: bool) -> PyResult<Value> {
        let kept = Self { outcome: Ok(value), is_unrecorded, made: OnceLock::new() };
        if has_cuda_started(py) {
            kept.made(py)?;
        }
        Ok(Arc::new(kept))
    }

    pub fn failure(failure: Failure) -> Value {
        Arc::new(Self { outcome: Err(failure), is_unrecorded: false, made: OnceLock::new() })
    }

    pub fn of(value: &Value) -> &Self {
        value.downcast_ref().expect("a Python worker keeps nothing else")
    }

    fn made(&self, py: Python<'_>) -> PyResult<&Py<PyAny>> {
        if let Some(made) = self.made.get() {
            return Ok(made);
        }
        let made = hooks(py).made.call0(py)?;
        Ok(self.made.get_or_init(|| made))
    }

    /// Lets this thread's current streams use the value.
    pub fn take(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(value) = self.outcome.as_ref().ok().filter(|_| has_cuda_started(py)) {
            self.made(py)?.call_method1(py, intern!(py, "take"), (value,))?;
        }
        Ok(())
    }
}
