//! Keeps torch from moving a storage to shared memory while a message reads it, since that frees the old memory.
//!
//! 1. A move waits for the messages that read its storage. New ones wait for the move, so they cannot starve it.
//! 2. A message takes all its storages at once, so it never holds one while it waits for another.
//! 3. A message reads for as long as one of its parts lives. That ends once the part has been delivered or copied,
//!    and not with the call, whose function may itself wait for the move.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::fork;
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::errors::RpcError;
use crate::interpreter::ExitGuard;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_micros(200);

/// The address of a storage's Python object. torch gives a storage only one at a time.
type Storage = usize;

/// The storages that one message reads.
pub struct Reading(SmallVec<[Storage; 4]>);

struct Uses {
    /// The fork generation of the process whose uses these are.
    generation: u32,
    readings: Vec<Weak<Reading>>,
    moving: Vec<Storage>,
}

/// Locked only with the GIL held, so a fork never finds it locked.
static USES: Mutex<Uses> = Mutex::new(Uses { generation: 0, readings: Vec::new(), moving: Vec::new() });
static ENDED_MOVES: AtomicU64 = AtomicU64::new(0);

fn uses(_attached: Python<'_>) -> MutexGuard<'static, Uses> {
    let (mut uses, generation) = (USES.lock(), fork::generation());
    // A forked child has none of the threads that would end these.
    if uses.generation != generation {
        *uses = Uses { generation, readings: Vec::new(), moving: Vec::new() };
    }
    uses.readings.retain(|reading| reading.strong_count() > 0);
    uses
}

fn pause(py: Python<'_>) -> PyResult<()> {
    py.detach(|| thread::sleep(PAUSE));
    py.check_signals()
}

/// How many moves have ended. An address that was read at another count may be stale.
pub fn ended_moves() -> u64 {
    // Pairs with the release in `Move::drop`.
    ENDED_MOVES.load(Acquire)
}

impl Reading {
    /// Waits until none of `storages` is being moved, and keeps it so while the result lives.
    pub fn begin<'a>(py: Python<'_>, storages: impl Iterator<Item = &'a Py<PyAny>>) -> PyResult<Arc<Self>> {
        let reading = Arc::new(Self(storages.map(|storage| storage.as_ptr().addr()).collect()));
        loop {
            let mut uses = uses(py);
            if !uses.moving.iter().any(|storage| reading.0.contains(storage)) {
                uses.readings.push(Arc::downgrade(&reading));
                return Ok(reading);
            }
            drop(uses);
            pause(py)?;
        }
    }
}

/// Keeps new messages from a storage while it lives.
struct Move<'py>(Python<'py>, Storage);

impl<'py> Move<'py> {
    fn announce(storage: &Bound<'py, PyAny>) -> Self {
        let (py, storage) = (storage.py(), storage.as_ptr().addr());
        uses(py).moving.push(storage);
        Self(py, storage)
    }

    fn must_wait(&self) -> bool {
        let Self(py, storage) = self;
        uses(*py).readings.iter().filter_map(Weak::upgrade).any(|reading| reading.0.contains(storage))
    }
}

impl Drop for Move<'_> {
    fn drop(&mut self) {
        let Self(py, storage) = self;
        ENDED_MOVES.fetch_add(1, Release);
        let mut uses = uses(*py);
        if let Some(index) = uses.moving.iter().position(|other| other == storage) {
            uses.moving.swap_remove(index);
        }
    }
}

/// Calls `do_move` once no message reads `storage`, and lets none begin to until that has returned.
#[pyfunction]
pub fn move_when_unread<'py>(storage: &Bound<'py, PyAny>, do_move: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let _guard = ExitGuard::new();
    let (announced, began) = (Move::announce(storage), Instant::now());
    while announced.must_wait() {
        if began.elapsed() > LONGEST_WAIT {
            return Err(RpcError::new_err(format!(
                "cannot move a tensor to shared memory: farcall is still sending it after {LONGEST_WAIT:?}. \
                 Move it before it is sent, or send a clone"
            )));
        }
        pause(storage.py())?;
    }
    do_move.call0()
}
