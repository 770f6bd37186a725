//! What `cuda_ipc` needs of torch.

use std::any::Any;
use std::io;
use std::sync::Arc;

use farcall_cuda::{Address, CudaIpc, Framework, Stream};
use farcall_link::channel::{AnyChannel, Arrival, Block};
use pyo3::intern;
use pyo3::prelude::*;

use super::failure;
use crate::hooks::hooks;
use crate::interpreter::attach;
use crate::runtime::report;
use crate::values::DeviceBlock;

struct Torch;

/// One of torch's device guards, which has been entered.
struct Entered(Py<PyAny>);

impl Drop for Entered {
    fn drop(&mut self) {
        attach(|py| report(py, self.0.call_method1(py, intern!(py, "__exit__"), (py.None(), py.None(), py.None()))));
    }
}

impl Framework for Torch {
    fn enter_device(&self, device: u16) -> io::Result<Box<dyn Any>> {
        let enter = |py: Python<'_>| {
            let guard = hooks(py).device_guard.call1(py, (device,))?;
            guard.call_method0(py, intern!(py, "__enter__"))?;
            Ok(Entered(guard))
        };
        Ok(Box::new(attach(enter).map_err(failure("torch"))?))
    }

    fn locate(&self, block: &Block<'_>) -> Option<(Address, Stream)> {
        DeviceBlock::of(block).map(|block| (block.address, Stream(block.stream)))
    }

    fn allocate(&self, device: u16, size: u64) -> io::Result<(Arrival, Address)> {
        let allocate = |py: Python<'_>| hooks(py).allocate_block.call1(py, (device, size))?.extract(py);
        let (block, address): (Py<PyAny>, _) = attach(allocate).map_err(|error| failure("torch")(error))?;
        Ok((Arrival::Foreign(Box::new(block)), address))
    }
}

/// The channel, with buffers of at most `limit` bytes on each GPU.
pub fn cuda_ipc(limit: u64) -> Arc<AnyChannel> {
    AnyChannel::peer(CudaIpc::new(Arc::new(Torch), limit))
}

/// The address of farcall's own stream on a GPU, or `None` where torch's `cuda` is not NVIDIA's.
#[pyfunction]
pub fn own_stream(py: Python<'_>, device: u16) -> PyResult<Option<usize>> {
    match py.detach(|| farcall_cuda::own_stream(Arc::new(Torch), device)) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(None),
        stream => Ok(Some(stream?.0)),
    }
}
