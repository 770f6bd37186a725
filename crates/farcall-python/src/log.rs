//! Takes Rust's log records to Python's `logging`.
//!
//! A thread that logs may hold one of the agent's locks, or be the one that must go on while Python is
//! stuck. So records are queued, and a thread that lives only while there are any waits for the GIL.
//!
//! If that thread is refused, the records are *stranded*. They are then logged by the main thread when it
//! next runs Python or waits in farcall, or by the next thread that has served a call, whichever comes first.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::fmt::Debug;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, thread};

use farcall_link::fork;
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::ffi;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::interpreter::attach;

/// Past this many records that Python has not taken, the newest are dropped.
const MOST_QUEUED: usize = 1024;

struct Queue {
    /// Each is one of Python's levels, and the text.
    records: VecDeque<(u8, String)>,
    /// The fork generation of the process that queued them.
    generation: u32,
    /// Whether a thread has been started to log them.
    has_thread: bool,
}

impl Queue {
    /// What the parent of a fork had queued is its own to log.
    fn forget_inherited(&mut self) {
        if self.generation != fork::generation() {
            *self = Self { records: VecDeque::new(), generation: fork::generation(), has_thread: false };
        }
    }
}

/// It is locked only with the GIL held or forks held off, so a child never finds it locked.
static QUEUE: Mutex<Queue> = Mutex::new(Queue { records: VecDeque::new(), generation: 0, has_thread: false });
/// Whether records are stranded. It changes only under the queue's lock.
static STRANDED: AtomicBool = AtomicBool::new(false);
/// Whether Python has yet to run `on_main_thread`. All extensions share its few places for pending calls.
static MAIN_THREAD_ASKED: AtomicBool = AtomicBool::new(false);

struct ToPython;

impl Subscriber for ToPython {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?}"));
        let _no_fork = fork::NoFork::begin();
        let mut queue = QUEUE.lock();
        queue.forget_inherited();
        if queue.records.len() < MOST_QUEUED {
            queue.records.push_back((level, text));
        }
        if !queue.has_thread {
            queue.has_thread = thread::Builder::new().name("farcall-log".into()).spawn(|| attach(flush_log)).is_ok();
        }
        if !queue.has_thread {
            STRANDED.store(true, Relaxed);
            ask_main_thread();
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn ask_main_thread() {
    if MAIN_THREAD_ASKED.swap(true, Relaxed) {
        return;
    }
    // SAFETY: neither function needs the GIL, and the second is called only while there is an interpreter.
    let asked =
        unsafe { ffi::Py_IsInitialized() != 0 && ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) == 0 };
    if !asked {
        MAIN_THREAD_ASKED.store(false, Relaxed);
    }
}

extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
    MAIN_THREAD_ASKED.store(false, Relaxed);
    // An exiting interpreter also runs pending calls.
    let outcome = Python::try_attach(|py| flush_stranded(py).map_err(|interruption| interruption.restore(py)));
    if outcome == Some(Err(())) { -1 } else { 0 }
}

pub fn install() {
    let _ = tracing::subscriber::set_global_default(ToPython);
}

/// Logs the records that are stranded, if any. Fails only with what is no `Exception`, such as Ctrl-C.
#[inline]
pub fn flush_stranded(py: Python<'_>) -> PyResult<()> {
    if !STRANDED.load(Relaxed) {
        return Ok(());
    }
    match flush_log(py) {
        Err(error) if error.is_instance_of::<PyException>(py) => {
            error.write_unraisable(py, None);
            Ok(())
        }
        outcome => outcome,
    }
}

/// Logs the queued records now.
#[pyfunction]
pub fn flush_log(py: Python<'_>) -> PyResult<()> {
    let mut queue = QUEUE.lock();
    queue.forget_inherited();
    queue.has_thread = false;
    STRANDED.store(false, Relaxed);
    let records = std::mem::take(&mut queue.records);
    drop(queue);
    for (level, text) in records {
        py.import("logging")?.call_method1("getLogger", ("farcall",))?.call_method1("log", (level, "%s", text))?;
    }
    Ok(())
}
