//! Asks Python to keep CUDA's streams in order, in the programs that have started CUDA. The others pay one lookup.

use farcall_link::channel::Arrival;
use pyo3::prelude::*;

use crate::hooks::hooks;

pub fn has_cuda_started(py: Python<'_>) -> bool {
    hooks(py).has_cuda_started.is_set(py)
}

/// Records the blocks that lie on a GPU on this thread's streams. Gives Python's `Arrived`, for later takers.
pub fn record_arrival(py: Python<'_>, blocks: &[Arrival]) -> PyResult<Option<Py<PyAny>>> {
    let foreign = blocks.iter().filter_map(|block| match block {
        Arrival::Foreign(block) => block.downcast_ref::<Py<PyAny>>(),
        Arrival::Host(_) => None,
    });
    let tensors: Vec<_> = foreign.collect();
    if tensors.is_empty() || !has_cuda_started(py) {
        return Ok(None);
    }
    hooks(py).arrived.call1(py, (tensors,)).map(Some)
}
