//! Python values as messages.
//!
//! A value is pickled by Python's C pickler, whose `reducer_override` is [`reduce`]. That sets tensors
//! and references aside in tables, and leaves their index in the pickle. Ordinary objects, which the
//! pickler never asks about, cost nothing extra.
//!
//! Each becomes a call of `table(index)`, tensors counting up from 0 and references down from -1. Naming
//! a global for that would cost each end an import, so the function is entry 0 of the pickle's memo: the
//! pickler starts with a stand-in there, and a prelude loads the real one as the first out-of-band buffer.

mod dlpack;
pub mod function;
mod memory;
mod packed;
mod tensors;

use std::cell::RefCell;
use std::sync::Arc;

use farcall_agent::{Agent, Context, Direction, Incoming, Outgoing, Ref};
use farcall_link::Part;
use farcall_proto::envelope::Format;
use farcall_proto::layout::Runs;
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyList};
use pyo3::{IntoPyObjectExt, intern};

use crate::autograd::PyContext;
use crate::errors::{OrRaise, raised};
use crate::hooks::hooks;
use crate::reference::Reference;
pub use dlpack::bytes_tensor;
use memory::Memory;
use tensors::Captured;
pub use tensors::parse_device;

/// `NEXT_BUFFER`, or `NONE` in a message with no table; then `MEMOIZE` and `POP`.
const PRELUDES: [&[u8]; 2] = [b"\x97\x940", b"N\x940"];
/// A pickler that has written no more than this is kept for the next message.
const REUSABLE: usize = 64 << 10;
/// A body this large is unpickled where it lies.
const UNCOPIED: usize = 16 << 10;

/// A pickler, and the lists to which it appends its output and its out-of-band buffers.
type Pickler = (Py<PyAny>, Py<PyList>, Py<PyList>);

/// These two are locked only with the GIL held, so a fork never finds them locked.
static SPARE_PICKLERS: Mutex<Vec<Pickler>> = Mutex::new(Vec::new());
static OVERRIDE: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

thread_local! {
    /// A stack, since pickling may itself make calls.
    static SENDING: RefCell<Vec<Tables>> = const { RefCell::new(Vec::new()) };
}

/// The autograd context of a message, and whether gradients are being recorded.
pub type Scope = Option<(Arc<Context>, bool)>;

#[derive(Default)]
struct Tables {
    tensors: Vec<Captured>,
    refs: Vec<Ref>,
    recording: Option<(PyContext, Direction)>,
    recorder: Option<Py<PyAny>>,
}

struct Received {
    tensors: Vec<Py<PyAny>>,
    refs: Vec<Ref>,
}

/// A value that is ready to send. It keeps alive the memory that the message will read.
pub struct Encoded {
    format: Format,
    body: Vec<u8>,
    buffers: Vec<PyBuffer<u8>>,
    tensors: Vec<Captured>,
    refs: Vec<Ref>,
    scope: Scope,
}

/// How to encode.
pub struct Encoder<'a> {
    pub agent: &'a Arc<Agent>,
    pub format: Format,
    pub direction: Direction,
    pub scope: Scope,
    /// The reference that the message is about, which goes first.
    pub subject: Option<&'a Ref>,
}

impl Encoder<'_> {
    pub fn encode(self, value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
        let py = value.py();
        let mut tables = Tables { refs: self.subject.into_iter().cloned().collect(), ..Tables::default() };
        let (body, buffers) = if self.format == Format::Packed {
            let body = packed::encode(value, &mut tables)?;
            if matches!(self.scope, Some((_, true))) && tables.tensors.iter().any(|tensor| tensor.requires_grad) {
                return Err(PyRuntimeError::new_err(
                    "a call by name carries no gradient: detach the tensor, or pass the function itself",
                ));
            }
            (body, Vec::new())
        } else {
            let context = self.scope.as_ref().filter(|(_, recording)| *recording);
            tables.recording = context.map(|(context, _)| (PyContext::new(self.agent, context), self.direction));
            let first_refs = tables.refs.len();
            match pickle(value, false, &mut tables) {
                Err(error) if error.is_instance_of::<PyException>(py) => {
                    tables.tensors.clear();
                    tables.refs.truncate(first_refs);
                    pickle(value, true, &mut tables)?
                }
                pickled => pickled?,
            }
        };
        Ok(Encoded {
            format: self.format,
            body,
            buffers,
            tensors: tables.tensors,
            refs: tables.refs,
            scope: self.scope,
        })
    }
}

fn pickle(value: &Bound<'_, PyAny>, by_value: bool, tables: &mut Tables) -> PyResult<(Vec<u8>, Vec<PyBuffer<u8>>)> {
    let py = value.py();
    let prime = |pickler: &Pickler| pickler.0.setattr(py, intern!(py, "memo"), &hooks(py).first_memo);
    let spare = if by_value { None } else { SPARE_PICKLERS.lock().pop() };
    let fresh = || {
        let pickler = hooks(py).new_pickler.call1(py, (by_value,))?.extract(py)?;
        prime(&pickler).map(|()| pickler)
    };
    let pickler = spare.map_or_else(fresh, Ok)?;
    SENDING.with_borrow_mut(|stack| stack.push(std::mem::take(tables)));
    let dumped = pickler.0.call_method1(py, intern!(py, "dump"), (value,));
    *tables = SENDING.with_borrow_mut(Vec::pop).expect("it was pushed above");
    dumped?;
    let (chunks, buffers) = (pickler.1.bind(py), pickler.2.bind(py));
    let mut body = Vec::with_capacity(256);
    body.extend(PRELUDES[usize::from(tables.tensors.is_empty() && tables.refs.is_empty())]);
    for chunk in chunks {
        // The pickler hands on a large bytearray or buffer as it is.
        let chunk = chunk.cast_into::<PyBytes>().or_else(|other| {
            PyResult::Ok(PyBytes::new(py, b"").call_method1("join", ([other.into_inner()],))?.cast_into::<PyBytes>()?)
        })?;
        body.extend_from_slice(chunk.as_bytes());
    }
    let buffers: Vec<_> =
        buffers.iter().map(|buffer| PyBuffer::get(&buffer.call_method0("raw")?)).collect::<PyResult<_>>()?;
    if !by_value && buffers.is_empty() && body.len() <= REUSABLE {
        chunks.del_slice(0, chunks.len())?;
        prime(&pickler)?;
        SPARE_PICKLERS.lock().push(pickler);
    }
    Ok((body, buffers))
}

impl Encoded {
    pub fn outgoing<'a>(&'a self, py: Python<'_>) -> PyResult<Outgoing<'a>> {
        // SAFETY: each buffer is contiguous, and is held for as long as `self` is borrowed.
        let part = |buffer: &PyBuffer<u8>| unsafe {
            Part::from_raw(buffer.buf_ptr().cast(), Runs::contiguous(buffer.len_bytes() as u64))
        };
        let mut message = Outgoing {
            format: self.format,
            body: self.body.as_slice().into(),
            buffers: self.buffers.iter().map(part).collect(),
            refs: self.refs.clone(),
            context: self.scope.clone(),
            ..Outgoing::default()
        };
        tensors::lay_out(py, &self.tensors, &mut message)?;
        Ok(message)
    }
}

/// What a call's `(function, args, kwargs)` must go through while a user's pickler is in force.
pub fn overriding(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    OVERRIDE.lock().as_ref().map(|wrap| wrap.bind(py).clone())
}

/// Has each call's `(function, args, kwargs)` replaced by what `wrap` returns for it.
#[pyfunction]
pub fn set_pickler(wrap: Option<Py<PyAny>>) {
    let _earlier = std::mem::replace(&mut *OVERRIDE.lock(), wrap);
}

fn with_tables<T>(work: impl FnOnce(&mut Tables) -> T) -> PyResult<T> {
    SENDING
        .with_borrow_mut(|stack| stack.last_mut().map(work))
        .ok_or_else(|| PyRuntimeError::new_err("no message is being made"))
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
        let index = with_tables(|tables| push(&mut tables.refs, reference))?;
        return (&hooks.table, (-1 - index as isize,)).into_py_any(py);
    }
    if !is_tensor(value) {
        return Ok(py.NotImplemented());
    }
    let requires_grad = value.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
    let recorder = if requires_grad { recorder(py)? } else { None };
    if recorder.is_none()
        && kind.is(&hooks.tensor_type)
        && !value.getattr(intern!(py, "__dict__"))?.is_truthy()?
        && let Some(captured) = Captured::of(value, requires_grad)?
    {
        return (&hooks.table, (with_tables(|tables| push(&mut tables.tensors, captured))?,)).into_py_any(py);
    }
    hooks.reduce_tensor.call1(py, (value, recorder))
}

/// `isinstance` would ask the metaclass, which is far slower for the many objects that are no tensor.
fn is_tensor(value: &Bound<'_, PyAny>) -> bool {
    // SAFETY: both objects are alive, and the second is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), hooks(value.py()).tensor_type.as_ptr().cast()) != 0 }
}

fn push<T>(table: &mut Vec<T>, item: T) -> usize {
    table.push(item);
    table.len() - 1
}

/// What records the message's tensors in the autograd context, made when the first needs it.
fn recorder(py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
    if let Some((context, direction)) = with_tables(|tables| tables.recording.take())? {
        let recorder = hooks(py).recorder.call1(py, (context, direction == Direction::Reply))?;
        with_tables(|tables| tables.recorder = Some(recorder))?;
    }
    with_tables(|tables| tables.recorder.as_ref().map(|recorder| recorder.clone_ref(py)))
}

/// Rebuilds a message's value. Waits, without the GIL, for references to be confirmed and tensors to arrive.
pub fn decode<'py>(py: Python<'py>, agent: &Agent, mut message: Incoming) -> PyResult<Bound<'py, PyAny>> {
    let blocks = match message.is_whole() {
        true => message.take_blocks(agent),
        false => py.detach(|| message.confirm().and_then(|()| message.take_blocks(agent))),
    };
    let tensors = tensors::rebuild(py, &message.tensors, blocks.or_raise(py)?)?;
    let received = Received { tensors, refs: message.refs };
    if message.format == Format::Packed {
        return packed::decode(py, &message.body, &received);
    }
    let body = match message.body.size() {
        0..UNCOPIED => PyBytes::new(py, &message.body).into_any(),
        _ => Memory(message.body).into_bound_py_any(py)?,
    };
    let Received { tensors: mut table, refs } = received;
    for reference in refs.into_iter().rev() {
        table.push(Reference::from(reference).into_py_any(py)?);
    }
    let table = (!table.is_empty()).then(|| PyList::new(py, table)?.getattr(intern!(py, "__getitem__")));
    let buffers =
        table.into_iter().chain(message.buffers.into_iter().map(|buffer| Memory(buffer).into_bound_py_any(py)));
    let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
    let options = (!buffers.is_empty()).then(|| [(intern!(py, "buffers"), buffers)].into_py_dict(py)).transpose()?;
    let value = hooks(py).loads.bind(py).call((body,), options.as_ref());
    value.map_err(|error| raised(py, hooks(py).unpickling_error.call1(py, (error.into_value(py), &agent.card().name))))
}
