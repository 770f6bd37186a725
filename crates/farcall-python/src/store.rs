//! farcall's own client for torch's `TCPStore`.

use farcall_agent::Store;
use farcall_store::TcpStore;
use pyo3::prelude::*;

/// It connects on first use and again after a failure, which raises `OSError`.
#[pyclass(frozen, name = "TcpStore", module = "farcall._native")]
pub struct PyTcpStore(TcpStore);

#[pymethods]
impl PyTcpStore {
    #[new]
    fn new(host: String, port: u16) -> Self {
        Self(TcpStore::new(host, port))
    }

    fn get(&self, py: Python<'_>, key: &str) -> PyResult<Option<Vec<u8>>> {
        Ok(py.detach(|| self.0.get(key))?)
    }

    fn set(&self, py: Python<'_>, key: &str, value: &[u8]) -> PyResult<()> {
        Ok(py.detach(|| self.0.set(key, value))?)
    }

    fn compare_set(&self, py: Python<'_>, key: &str, expected: Option<&[u8]>, value: &[u8]) -> PyResult<bool> {
        Ok(py.detach(|| self.0.compare_set(key, expected, value))?)
    }
}
