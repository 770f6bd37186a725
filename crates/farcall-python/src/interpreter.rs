//! Living with the interpreter: entering it from the agent's threads, Ctrl-C, and its exit.
//!
//! Throughout this crate, a thread of a free-threaded build "holds the GIL" while it is attached. That keeps out no
//! other thread. But a fork and a garbage collection still wait until it detaches or runs Python code, so it must not
//! wait for long, nor for a lock whose holder may run Python code.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, thread};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::hooks::hooks;
use crate::log::flush_stranded;

/// Whether this is built for a Python that can run without the GIL.
pub const IS_FREE_THREADED: bool = cfg!(Py_GIL_DISABLED);

thread_local! {
    static KEEPS_STATE: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler raised during this thread's wait.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Room for the C library's record of a cleanup handler, which has four words.
type CleanupRecord = MaybeUninit<[usize; 8]>;

unsafe extern "C" {
    fn _pthread_cleanup_push(record: *mut CleanupRecord, routine: extern "C" fn(*mut c_void), argument: *mut c_void);
    fn _pthread_cleanup_pop(record: *mut CleanupRecord, execute: i32);
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

/// Keeps a thread that runs Python code beneath Rust frames from aborting the process at its exit.
///
/// Before 3.14, an exiting interpreter ends any other thread that wants the GIL with `pthread_exit`,
/// whose unwinding neither Rust's frames nor torch's survive. While this lives the thread hangs instead,
/// as it does from 3.14 on. The record is on the heap because glibc then runs it before it unwinds any frame.
pub struct ExitGuard(*mut CleanupRecord);

impl ExitGuard {
    pub fn new() -> Self {
        extern "C" fn stay(_: *mut c_void) {
            hang()
        }
        let record = Box::into_raw(Box::new(CleanupRecord::uninit()));
        // SAFETY: the record outlives the registration, which `drop` ends on this thread, in stack order.
        unsafe { _pthread_cleanup_push(record, stay, ptr::null_mut()) };
        Self(record)
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        // SAFETY: `new` allocated and registered this record.
        unsafe {
            _pthread_cleanup_pop(self.0, 0);
            drop(Box::from_raw(self.0));
        }
    }
}

/// Runs `work` with the GIL, on any thread. Never returns if the interpreter is exiting.
pub fn attach<T>(work: impl FnOnce(Python<'_>) -> T) -> T {
    let _guard = ExitGuard::new();
    Python::try_attach(work).unwrap_or_else(|| hang())
}

/// As `attach`, but the thread keeps its Python state until `retire`. Making one costs several calls' time.
pub fn enter<T>(work: impl FnOnce(Python<'_>) -> T) -> T {
    attach(|py| {
        if !KEEPS_STATE.replace(true) {
            // SAFETY: the GIL is held, so this only counts one more use of the thread's state.
            unsafe { ffi::PyGILState_Ensure() };
        }
        work(py)
    })
}

pub fn retire() {
    if KEEPS_STATE.replace(false) {
        // SAFETY: this undoes the count that `enter` took with the GIL held.
        attach(|_| unsafe { ffi::PyGILState_Release(ffi::PyGILState_STATE::PyGILState_LOCKED) });
    }
}

/// Frees the objects that this thread has made and others have let go of. A free-threaded build leaves that to their
/// maker, which does it when it next runs Python code.
pub fn free_own_objects(py: Python<'_>) -> PyResult<()> {
    if IS_FREE_THREADED {
        hooks(py).do_nothing.call0(py)?;
    }
    Ok(())
}

/// Unlike PyO3's `hasattr`, this makes no exception when the answer is no.
pub fn has_attribute(object: &Bound<'_, PyAny>, name: &Bound<'_, PyString>) -> bool {
    // SAFETY: both objects are alive.
    unsafe { ffi::PyObject_HasAttr(object.as_ptr(), name.as_ptr()) == 1 }
}

/// Python runs signal handlers on the main thread only.
pub fn is_main_thread() -> bool {
    // SAFETY: neither call has a precondition.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}

/// Runs pending signal handlers. Returns whether one raised, and keeps that for `take_interruption`. A wait
/// in a finalizer is interrupted once the interpreter is exiting, since `attach` would hang the exit itself.
pub fn check_signals() -> bool {
    let _guard = ExitGuard::new();
    let is_interrupted = |py: Python<'_>| {
        let outcome = py.check_signals().and_then(|()| free_own_objects(py)).and_then(|()| flush_stranded(py));
        outcome.map_err(|error| INTERRUPTION.set(Some(error))).is_err()
    };
    Python::try_attach(is_interrupted).unwrap_or(true)
}

/// Keeps an exception that has to cross the agent as `Error::Interrupted`.
pub fn interrupt_with(error: PyErr) -> farcall_agent::Error {
    INTERRUPTION.set(Some(error));
    farcall_agent::Error::Interrupted
}

pub fn take_interruption() -> Option<PyErr> {
    INTERRUPTION.take()
}

/// Keeps an object alive for good, past the interpreter's exit too.
#[pyfunction]
pub fn leak(object: Py<PyAny>) {
    std::mem::forget(object);
}
