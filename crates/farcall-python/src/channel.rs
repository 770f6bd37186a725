//! The channels of a Python worker. Each block reaches one that is written in Python as a flat `uint8` tensor.

mod cuda;
mod peer;
mod plain;

use std::io;
use std::sync::Arc;

pub use cuda::{cuda_ipc, own_stream};
use farcall_link::channel::{AnyChannel, Block};
use farcall_link::{Plugin, Pool};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{exception, is_shortage, quote};
use crate::interpreter::{attach, interrupt_with, is_main_thread};
use crate::values::{DeviceBlock, bytes_tensor};

/// Stands for every device type but the CPU.
const ACCELERATOR: &str = "*";

/// What every channel says of itself.
#[derive(FromPyObject)]
struct Description {
    name: String,
    priority: i32,
    same_host_only: bool,
    device_pairs: Vec<(String, String)>,
}

impl Description {
    fn serves(&self, source: &str, target: &str) -> bool {
        let matches = |pattern: &str, kind: &str| pattern == kind || (pattern == ACCELERATOR && kind != "cpu");
        self.device_pairs.iter().any(|pair| matches(&pair.0, source) && matches(&pair.1, target))
    }
}

struct PyChannel<M> {
    description: Description,
    methods: M,
}

impl<M: Send + Sync + 'static> Plugin for PyChannel<M> {
    fn name(&self) -> &str {
        &self.description.name
    }

    fn priority(&self) -> i32 {
        self.description.priority
    }

    fn same_host_only(&self) -> bool {
        self.description.same_host_only
    }
}

/// The channel that one of the adapters in `farcall.channels` stands for.
pub fn from_adapter(adapter: &Bound<'_, PyAny>) -> PyResult<Arc<AnyChannel>> {
    let description = adapter.extract()?;
    Ok(if adapter.hasattr(intern!(adapter.py(), "open_sender"))? {
        AnyChannel::peer(PyChannel { description, methods: adapter.extract::<peer::PeerMethods>()? })
    } else {
        AnyChannel::plain(PyChannel { description, methods: adapter.extract::<plain::PlainMethods>()? })
    })
}

/// Turns what the channel `name` raises into an error for the agent.
pub fn failure(name: &str) -> impl Fn(PyErr) -> io::Error + Send + use<> {
    let name = name.to_owned();
    move |error| {
        attach(|py| {
            // Ctrl-C reaches the caller as itself.
            if is_main_thread() && !error.is_instance_of::<PyException>(py) {
                return io::Error::other(interrupt_with(error));
            }
            let kind = if is_shortage(py, &error) { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other };
            io::Error::new(kind, format!("{name} raised {}", quote(py, &error)))
        })
    }
}

/// Python may keep what it is given, so for host memory it gets a copy.
fn as_tensor(block: &Block<'_>, pool: &Pool, failed: impl Fn(PyErr) -> io::Error) -> io::Result<Py<PyAny>> {
    match block {
        Block::Host(part) => {
            let copy = part.to_buffer(pool).ok_or(io::ErrorKind::OutOfMemory)?;
            attach(|py| bytes_tensor(py, copy)).map_err(failed)
        }
        Block::Foreign(_) => {
            let block = DeviceBlock::of(block).ok_or_else(|| io::Error::other("the block is no torch tensor"))?;
            Ok(attach(|py| block.tensor.clone_ref(py)))
        }
    }
}

/// Calls `ready` until it gives a true value, and lets other threads run in between.
#[pyfunction]
pub fn wait_until(py: Python<'_>, ready: Py<PyAny>) -> PyResult<()> {
    let poll = |py: Python<'_>| py.check_signals().and_then(|()| ready.call0(py)?.is_truthy(py));
    let waited = py.detach(|| farcall_link::channel::wait_until(|| attach(poll).map_err(io::Error::other)));
    waited.map_err(|error| match error.downcast::<farcall_agent::Error>() {
        Ok(cause) => exception(py, cause),
        Err(raised) => raised.into(),
    })
}
