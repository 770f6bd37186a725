//! A worker's way out.

use farcall_agent::{Error, Exit};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::interpreter::take_interruption;

#[pyclass(frozen, name = "Exit", module = "farcall._native")]
pub struct PyExit(pub Exit);

#[pymethods]
impl PyExit {
    #[getter]
    fn is_deferred(&self) -> bool {
        self.0.is_deferred()
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, || self.0.prepare())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, || self.0.finish())
    }
}

fn wait(py: Python<'_>, step: impl FnOnce() -> Result<(), Error> + Send) -> PyResult<()> {
    let outcome = py.detach(step);
    // Ctrl-C during the goodbyes only cuts them short.
    take_interruption().map_or_else(|| outcome.or_raise(py), Err)
}
