//! A received pickle as the file that Python's unpickler reads.

use std::ops::Range;

use farcall_link::Buffer;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use smallvec::{SmallVec, smallvec};

use super::malformed;
use crate::fallible;

/// A body, with the buffers that fill its gaps. The unpickler never asks for bytes on both sides of a gap's edge.
#[pyclass(module = "farcall._native")]
pub struct Source {
    /// The body, and then each gap's contents.
    buffers: SmallVec<[Buffer; 1]>,
    /// What is still to be read, last first: a buffer's index, and the bytes in it.
    runs: SmallVec<[(usize, Range<usize>); 1]>,
}

impl Source {
    /// The first `size` bytes of `body` are a pickle and the offsets of its `gaps`. This takes their contents from the
    /// end of `buffers`. Gives `None` if they do not fit together.
    pub fn new(body: Buffer, size: usize, gaps: usize, buffers: &mut Vec<Buffer>) -> Option<Self> {
        let mut end = size.checked_sub(gaps.checked_mul(size_of::<u64>())?)?;
        let contents = buffers.split_off(buffers.len().checked_sub(gaps)?);
        let mut runs = SmallVec::new();
        for (index, offset) in body[end..size].as_chunks().0.iter().enumerate().rev() {
            let offset = usize::try_from(u64::from_le_bytes(*offset)).ok().filter(|&offset| offset <= end)?;
            runs.push((0, offset..end));
            runs.push((index + 1, 0..contents[index].size()));
            end = offset;
        }
        runs.push((0, 0..end));
        let mut buffers: SmallVec<_> = smallvec![body];
        buffers.extend(contents);
        Some(Self { buffers, runs })
    }

    /// The next bytes, as many as `count` picks of those up to the next edge.
    fn take(&mut self, count: impl FnOnce(&[u8]) -> usize) -> &[u8] {
        while self.runs.last().is_some_and(|(_, left)| left.is_empty()) {
            self.runs.pop();
        }
        let Some((index, left)) = self.runs.last_mut() else { return &[] };
        let bytes = &self.buffers[*index][left.clone()];
        let count = count(bytes).min(bytes.len());
        left.start += count;
        &bytes[..count]
    }
}

#[pymethods]
impl Source {
    fn read<'py>(&mut self, py: Python<'py>, size: usize) -> PyResult<Bound<'py, PyBytes>> {
        fallible::bytes(py, self.take(|_| size))
    }

    fn readline<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let line = |bytes: &[u8]| bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| at + 1);
        fallible::bytes(py, self.take(line))
    }

    /// Fills a new `bytes` or `bytearray`, which is the one copy that its contents cost.
    fn readinto(&mut self, py: Python<'_>, target: PyBuffer<u8>) -> PyResult<usize> {
        let bytes = self.take(|_| target.len_bytes());
        if bytes.len() < target.len_bytes() {
            return Err(malformed());
        }
        target.copy_from_slice(py, bytes)?;
        Ok(bytes.len())
    }
}
