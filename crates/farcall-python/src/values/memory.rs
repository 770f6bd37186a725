//! Received bytes as a Python buffer.

use std::ffi::c_int;

use farcall_link::Buffer;
use pyo3::ffi;
use pyo3::prelude::*;

/// Writable memory that goes back to its pool when the last view of it is gone.
#[pyclass(frozen, module = "farcall._native")]
pub struct Memory(pub Buffer);

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let buffer = &this.get().0;
        // SAFETY: the view keeps this object alive, and Rust never looks at the bytes again.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), buffer.as_raw().cast(), buffer.size() as _, 0, flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
