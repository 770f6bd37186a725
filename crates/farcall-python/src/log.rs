//! Takes Rust's log records to Python's `logging`.
//!
//! A thread that logs may hold one of the agent's locks, or be the one that must go on while Python is
//! stuck. So records are queued, and a thread that lives only while there are any waits for the GIL.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::thread;

use farcall_link::fork;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::interpreter::attach;

/// Past this many records that Python has not taken, the newest are dropped.
const MOST_QUEUED: usize = 1024;

/// One of Python's levels, and the text.
type Line = (u8, String);

/// The records, and the fork generation of the thread that is draining them. It is locked only with the
/// GIL held or forks held off, so a child never finds it locked.
static QUEUE: Mutex<(VecDeque<Line>, Option<u32>)> = Mutex::new((VecDeque::new(), None));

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
        let (records, drainer) = &mut *QUEUE.lock();
        // What the parent of a fork had queued is its own to log.
        if drainer.is_some_and(|generation| generation != fork::generation()) {
            records.clear();
        }
        if records.len() < MOST_QUEUED {
            records.push_back((level, text));
        }
        if *drainer != Some(fork::generation()) {
            let spawned = thread::Builder::new().name("farcall-log".into()).spawn(|| attach(flush_log));
            *drainer = spawned.is_ok().then(fork::generation);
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

pub fn install() {
    let _ = tracing::subscriber::set_global_default(ToPython);
}

/// Logs the queued records now.
#[pyfunction]
pub fn flush_log(py: Python<'_>) -> PyResult<()> {
    let (records, drainer) = std::mem::take(&mut *QUEUE.lock());
    for (level, text) in
        records.into_iter().filter(|_| drainer.is_none_or(|generation| generation == fork::generation()))
    {
        py.import("logging")?.call_method1("getLogger", ("farcall",))?.call_method1("log", (level, "%s", text))?;
    }
    Ok(())
}
