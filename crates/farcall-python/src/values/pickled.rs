//! Any value, through Python's C pickler.
//!
//! Its `reducer_override` is [`reduce`]. That sets tensors and references aside in tables, and leaves
//! their index in the pickle. Ordinary objects, which the pickler never asks about, cost nothing extra.
//!
//! Each becomes a call of `table(index)`, tensors counting up from 0 and references down from -1. Naming
//! a global for that would cost each end an import, so the function is entry 0 of the pickle's memo: the
//! pickler starts with a stand-in there, and a prelude loads the real one as the first out-of-band buffer.

use std::cell::RefCell;

use farcall_link::Buffer;
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyBaseException, PyException};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyList};
use pyo3::{IntoPyObjectExt, intern};

use super::memory::Memory;
use super::naming::{goes_by_name, is_definition};
use super::source::Source;
use super::{Captured, LARGE_BYTES, Received, Tables, add, is_tensor};
use crate::errors::{RpcError, is_shortage};
use crate::fallible::{self, Body};
use crate::hooks::hooks;
use crate::reference::Reference;

/// `NEXT_BUFFER`, or `NONE` in a message with no table; then `MEMOIZE` and `POP`.
const PRELUDES: [&[u8]; 2] = [b"\x97\x940", b"N\x940"];
/// A pickler that has written no more than this is kept for the next message.
const REUSABLE: usize = 64 << 10;

/// A pickler, and the lists to which it appends its output and its out-of-band buffers.
type Pickler = (Py<PyAny>, Py<PyList>, Py<PyList>);

/// Locked only with the GIL held, so a fork never finds it locked.
static SPARE_PICKLERS: Mutex<Vec<Pickler>> = Mutex::new(Vec::new());

thread_local! {
    /// A stack, since pickling may itself make calls.
    static SENDING: RefCell<Vec<Tables>> = const { RefCell::new(Vec::new()) };
}

pub struct Pickle {
    /// The pickle, and the offset of each of its gaps.
    pub body: Body,
    /// The out-of-band buffers, and then the contents of the gaps.
    pub buffers: Vec<PyBuffer<u8>>,
    pub gaps: u32,
}

/// What the C pickler refuses gets a second try, by value.
pub fn encode(value: &Bound<'_, PyAny>, tables: &mut Tables) -> PyResult<Pickle> {
    let first_refs = tables.refs.len();
    match pickle(value, false, tables) {
        Err(error) if error.is_instance_of::<PyException>(value.py()) && !is_shortage(value.py(), &error) => {
            tables.tensors.clear();
            tables.refs.truncate(first_refs);
            pickle(value, true, tables)
        }
        pickled => pickled,
    }
}

fn pickle(value: &Bound<'_, PyAny>, by_value: bool, tables: &mut Tables) -> PyResult<Pickle> {
    let py = value.py();
    let spare = if by_value { None } else { SPARE_PICKLERS.lock().pop() };
    let pickler = spare.map_or_else(|| new_pickler(py, by_value), Ok)?;
    tables.by_value = by_value;
    SENDING.with_borrow_mut(|stack| stack.push(std::mem::take(tables)));
    let dumped = pickler.0.call_method1(py, intern!(py, "dump"), (value,));
    *tables = SENDING.with_borrow_mut(Vec::pop).expect("it was pushed above");
    dumped?;
    let (chunks, buffers) = (pickler.1.bind(py), pickler.2.bind(py));
    let mut body = Body::new();
    body.append(PRELUDES[usize::from(tables.tensors.is_empty() && tables.refs.is_empty())])?;
    let mut held = Vec::new();
    for buffer in buffers {
        fallible::push(&mut held, PyBuffer::get(&buffer.call_method0("raw")?)?)?;
    }
    let mut gaps = Vec::new();
    for chunk in chunks {
        // The pickler hands on a large bytes or bytearray as it is.
        match chunk.cast::<PyBytes>() {
            Ok(bytes) if bytes.as_bytes().len() < LARGE_BYTES => body.append(bytes.as_bytes())?,
            _ => {
                fallible::push(&mut gaps, (body.bytes().len() as u64).to_le_bytes())?;
                fallible::push(&mut held, PyBuffer::get(&chunk)?)?;
            }
        }
    }
    body.append(gaps.as_flattened())?;
    if !by_value && held.is_empty() && body.bytes().len() <= REUSABLE {
        chunks.del_slice(0, chunks.len())?;
        reset_memo(py, &pickler)?;
        SPARE_PICKLERS.lock().push(pickler);
    }
    Ok(Pickle { body, buffers: held, gaps: gaps.len() as u32 })
}

fn new_pickler(py: Python<'_>, by_value: bool) -> PyResult<Pickler> {
    let pickler: Pickler = hooks(py).new_pickler.call1(py, (by_value,))?.extract(py)?;
    if !by_value {
        // Python frees the objects of a replaced memo one by one while the table still lists them. Freeing a tensor
        // lets other threads run, and a garbage collection that walked the table then would read freed memory.
        // SAFETY: a pickler supports collection. Nothing refers back to this one, so untracking it leaks no cycle.
        unsafe { pyo3::ffi::PyObject_GC_UnTrack(pickler.0.as_ptr().cast()) };
    }
    reset_memo(py, &pickler)?;
    Ok(pickler)
}

fn reset_memo(py: Python<'_>, pickler: &Pickler) -> PyResult<()> {
    pickler.0.setattr(py, intern!(py, "memo"), &hooks(py).first_memo)
}

fn with_tables<T>(work: impl FnOnce(&mut Tables) -> T) -> PyResult<T> {
    SENDING
        .with_borrow_mut(|stack| stack.last_mut().map(work))
        .ok_or_else(|| RpcError::new_err("no message is being made"))
}

/// The `reducer_override` of farcall's picklers.
#[pyfunction]
pub fn reduce(value: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    let (py, kind) = (value.py(), value.get_type());
    let hooks = hooks(py);
    if let Some(reducer) = hooks.reducers.bind(py).get_item(&kind)? {
        return reducer.call1((value,)).map(Bound::unbind);
    }
    if let Ok(reference) = value.cast_exact::<Reference>() {
        let reference = reference.get().sendable()?;
        let index = with_tables(|tables| add(&mut tables.refs, reference))??;
        return (&hooks.table, (-1 - index as isize,)).into_py_any(py);
    }
    if value.is_instance_of::<PyBaseException>() {
        return hooks.reduce_exception.call1(py, (value,));
    }
    if is_definition(value) && !with_tables(|tables| tables.by_value)? && !goes_by_name(value)? {
        return Err(RpcError::new_err("this travels by value, which is the next pickler's work"));
    }
    if !is_tensor(value) {
        return Ok(py.NotImplemented());
    }
    if let Some(captured) = Captured::ordinary(value)? {
        let index = with_tables(|tables| add(&mut tables.tensors, captured))??;
        return (&hooks.table, (index,)).into_py_any(py);
    }
    if with_tables(|tables| tables.is_snapshot)? {
        return hooks.reduce_shared.call1(py, (value,));
    }
    let mut recorder = None;
    if value.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        // Making a recorder runs Python code, which must not find the tables borrowed.
        let mut recording = with_tables(|tables| tables.recording.take())?;
        recorder = recording.as_mut().map(|recording| recording.recorder(py)).transpose()?;
        with_tables(|tables| tables.recording = recording)?;
    }
    hooks.reduce_tensor.call1(py, (value, recorder, with_tables(|tables| tables.is_reply)?))
}

pub fn decode(py: Python<'_>, source: Source, buffers: Vec<Buffer>, received: Received) -> PyResult<Bound<'_, PyAny>> {
    let Received { tensors: mut table, refs } = received;
    for reference in refs.into_iter().rev() {
        table.push(Reference::from(reference).into_py_any(py)?);
    }
    let table = (!table.is_empty()).then(|| PyList::new(py, table)?.getattr(intern!(py, "__getitem__")));
    let buffers = table.into_iter().chain(buffers.into_iter().map(|buffer| Memory(buffer).into_bound_py_any(py)));
    let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
    let options = (!buffers.is_empty()).then(|| [(intern!(py, "buffers"), buffers)].into_py_dict(py)).transpose()?;
    hooks(py).unpickler.bind(py).call((source,), options.as_ref())?.call_method0(intern!(py, "load"))
}
