//! Allocations that raise MemoryError when they are refused, for all whose size or count a message decides.
//!
//! Rust's collections abort the process instead, and PyO3's constructors panic.

use std::ffi::c_int;
use std::hint::black_box;
use std::io;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi::{self, Py_ssize_t, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple};

/// What a large append leaves free, so that the few bytes which follow it do not double the body.
const SLACK: usize = 4096;

/// The system refused an allocation.
pub struct Refused;

impl From<Refused> for PyErr {
    fn from(_: Refused) -> Self {
        PyMemoryError::new_err(())
    }
}

#[inline]
pub fn push<T>(list: &mut Vec<T>, item: T) -> Result<(), Refused> {
    list.try_reserve(1).map_err(|_| Refused)?;
    list.push(item);
    Ok(())
}

/// Checks that `size` bytes could be had now, ahead of code that cannot take a refusal.
pub fn check_room(size: usize) -> Result<(), Refused> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(size).map_err(|_| Refused)?;
    // The compiler may otherwise remove an allocation that nothing uses.
    black_box(&trial);
    Ok(())
}

/// The bytes of a message that is being encoded.
pub struct Body(Vec<u8>);

impl Body {
    pub fn new() -> Self {
        Self(Vec::with_capacity(256))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Refused> {
        if self.0.capacity() - self.0.len() < bytes.len() {
            self.grow(bytes.len())?;
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    /// Doubles, or where there is no room for that, grows by an eighth.
    #[cold]
    fn grow(&mut self, needed: usize) -> Result<(), Refused> {
        let wanted = needed + SLACK.min(needed);
        if self.0.try_reserve(wanted).is_ok() {
            return Ok(());
        }
        self.0.try_reserve_exact(wanted.max(self.0.len() / 8)).map_err(|_| Refused)
    }
}

impl io::Write for Body {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.append(bytes).map_err(|Refused| io::ErrorKind::OutOfMemory.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[inline]
pub fn signed(py: Python<'_>, number: i64) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: this gives a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyLong_FromLongLong(number)) }
}

#[inline]
pub fn unsigned(py: Python<'_>, number: u64) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: this gives a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyLong_FromUnsignedLongLong(number)) }
}

#[inline]
pub fn float(py: Python<'_>, number: f64) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: this gives a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyFloat_FromDouble(number)) }
}

#[inline]
pub fn bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: this reads the slice, and gives a new `bytes`, or null with an exception set.
    unsafe {
        let made = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as Py_ssize_t);
        Ok(Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked())
    }
}

#[inline]
pub fn dict(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    // SAFETY: this gives a new `dict`, or null with an exception set.
    unsafe { Ok(Bound::from_owned_ptr_or_err(py, ffi::PyDict_New())?.cast_into_unchecked()) }
}

/// A list of what `item` gives for each index below `count`, in order.
#[inline]
pub fn list<'py>(
    py: Python<'py>,
    count: usize,
    item: impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyList>> {
    // SAFETY: these are a list's functions.
    unsafe { Ok(sequence(py, ffi::PyList_New, ffi::PyList_SetItem, count, item)?.cast_into_unchecked()) }
}

/// A tuple of what `item` gives for each index below `count`, in order.
#[inline]
pub fn tuple<'py>(
    py: Python<'py>,
    count: usize,
    item: impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyTuple>> {
    // SAFETY: these are a tuple's functions.
    unsafe { Ok(sequence(py, ffi::PyTuple_New, ffi::PyTuple_SetItem, count, item)?.cast_into_unchecked()) }
}

/// # Safety
///
/// `new` and `set` must be Python's functions for one type of sequence.
#[inline]
unsafe fn sequence<'py>(
    py: Python<'py>,
    new: unsafe extern "C" fn(Py_ssize_t) -> *mut PyObject,
    set: unsafe extern "C" fn(*mut PyObject, Py_ssize_t, *mut PyObject) -> c_int,
    count: usize,
    mut item: impl FnMut(usize) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let length = Py_ssize_t::try_from(count).map_err(|_| Refused)?;
    // SAFETY: this gives a new reference, or null with an exception set. Python can free a partly filled sequence.
    let made = unsafe { Bound::from_owned_ptr_or_err(py, new(length)) }?;
    for index in 0..count {
        let item = item(index)?;
        // SAFETY: the index is within the sequence, which takes over the item's reference.
        if unsafe { set(made.as_ptr(), index as Py_ssize_t, item.into_ptr()) } != 0 {
            return Err(PyErr::fetch(py));
        }
    }
    Ok(made)
}
