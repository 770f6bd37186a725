//! Python values as messages.
//!
//! A call by name is [`packed`]. Any other value is [`plain`] if it can be, and else [`pickled`]. The body
//! of those two ends in a [`Trailer`]:
//!
//! ```text
//! | plain value or pickle | gaps:u64... | trailer, in postcard | trailer's size:u32 |
//! ```
//!
//! The contents of a large `bytes`, `bytearray` or `str` are left out of a pickle. Each gap is the offset at which one
//! belongs, and they are the message's last buffers.

mod contents;
mod copy;
mod dlpack;
pub mod function;
mod gradients;
mod memory;
pub mod moves;
pub mod naming;
mod objects;
mod packed;
mod pickled;
mod plain;
mod source;
mod tensors;

use std::sync::Arc;

use farcall_agent::{Agent, Context, Direction, Incoming, Outgoing, Ref};
use farcall_link::Part;
use farcall_link::channel::Arrival;
use farcall_proto::card::Card;
use farcall_proto::envelope::Format;
use farcall_proto::layout::Runs;
use parking_lot::Mutex;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::cuda_streams::record_arrival;
use crate::errors::{OrRaise, RpcError, explain_shortage, explain_unpickling};
use crate::fallible::{self, Body, Refused};
use crate::hooks::hooks;
pub use copy::{copy_message, store};
pub use dlpack::bytes_tensor;
pub use gradients::Autocast;
use gradients::{Notes, Recording};
use naming::Audience;
pub use naming::Recipient;
pub use pickled::reduce;
use plain::Plain;
use source::Source;
use tensors::Captured;
pub use tensors::{DeviceBlock, parse_device};

/// From this size on, bytes travel as a buffer of their own. The pickler's ordinary frames are just over half of it.
const LARGE_BYTES: usize = 128 << 10;

/// What requests and what replies must go through. Locked only with the GIL held, so a fork never finds it locked.
static OVERRIDES: Mutex<[Option<Py<PyAny>>; 2]> = Mutex::new([None, None]);

/// The autograd context of a message, and whether gradients are being recorded.
pub type Scope = Option<(Arc<Context>, bool)>;

#[derive(Serialize, Deserialize)]
struct Trailer {
    is_plain: bool,
    gaps: u32,
    notes: Option<Notes>,
}

impl Trailer {
    fn append_to(&self, body: &mut Body) -> Result<(), Refused> {
        let start = body.bytes().len();
        postcard::to_io(self, &mut *body).map_err(|_| Refused)?;
        body.append(&u32::try_from(body.bytes().len() - start).map_err(|_| Refused)?.to_le_bytes())
    }

    /// The trailer, and how many bytes come before it.
    fn of(body: &[u8]) -> Option<(Self, usize)> {
        let (rest, size) = body.split_last_chunk()?;
        let start = rest.len().checked_sub(u32::from_le_bytes(*size) as usize)?;
        Some((postcard::from_bytes(&rest[start..]).ok()?, start))
    }
}

/// What travels beside a body.
#[derive(Default)]
struct Tables {
    tensors: Vec<Captured>,
    refs: Vec<Ref>,
    recording: Option<Recording>,
    is_reply: bool,
    is_snapshot: bool,
    /// Whether the pickler at work can send functions and classes by value.
    by_value: bool,
}

impl Tables {
    /// Encodes a plain value. Leaves the tables as they were if it is none.
    fn take_plain(&mut self, value: &Bound<'_, PyAny>, to: Recipient<'_>) -> PyResult<Option<Body>> {
        let (py, hooks) = (value.py(), hooks(value.py()));
        let Some(Plain { body, tensors, classes }) = plain::encode(value) else { return Ok(None) };
        for class in classes {
            if !class.is_found_by(to)? {
                return Ok(None);
            }
        }
        if !tensors.is_empty() && hooks.reducers.bind(py).contains(&hooks.tensor_type)? {
            return Ok(None);
        }
        let mut captured = Vec::new();
        captured.try_reserve_exact(tensors.len()).map_err(|_| Refused)?;
        for tensor in tensors {
            let Some(tensor) = Captured::ordinary(&tensor)? else { return Ok(None) };
            captured.push(tensor);
        }
        self.tensors = captured;
        Ok(Some(body))
    }
}

struct Received {
    tensors: Vec<Py<PyAny>>,
    refs: Vec<Ref>,
}

/// A value that is ready to send. It keeps alive the memory that the message will read.
pub struct Encoded {
    /// This worker, for errors.
    sender: Arc<Card>,
    format: Format,
    body: Body,
    buffers: Vec<PyBuffer<u8>>,
    tensors: Vec<Captured>,
    refs: Vec<Ref>,
    scope: Scope,
}

/// How to encode.
pub struct Encoder<'a> {
    pub to: Recipient<'a>,
    pub format: Format,
    pub direction: Direction,
    pub scope: Scope,
    /// The reference that the message is about, which goes first.
    pub subject: Option<&'a Ref>,
    /// Whether the value was made from tensors whose gradients cannot go back, whatever the message's own scope.
    pub is_unrecorded: bool,
}

impl Encoder<'_> {
    pub fn encode(self, value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
        let worker = &self.to.agent.card().name;
        self.write(value).map_err(|error| explain_shortage(value.py(), error, worker, "encode a message"))
    }

    fn write(self, value: &Bound<'_, PyAny>) -> PyResult<Encoded> {
        let Self { to, format, direction, ref scope, subject, .. } = self;
        let (agent, mut buffers) = (to.agent, Vec::new());
        let recording = Recording::of(to, scope, direction);
        let mut tables = Tables {
            refs: subject.into_iter().cloned().collect(),
            recording,
            is_reply: direction == Direction::Reply,
            is_snapshot: to.audience == Audience::AnyReader,
            ..Tables::default()
        };
        let mut body;
        if format == Format::Packed {
            body = packed::encode(value, &mut tables)?;
            if tables.recording.is_some() && tables.tensors.iter().any(|tensor| tensor.requires_grad) {
                return Err(RpcError::new_err(
                    "a call by name carries no gradient: detach the tensor, or pass the function itself",
                ));
            }
        } else {
            let plain = tables.take_plain(value, to)?;
            let mut trailer = Trailer { is_plain: plain.is_some(), gaps: 0, notes: None };
            (body, buffers, trailer.gaps) = match plain {
                Some(plain) => (plain, buffers, 0),
                None => {
                    let pickle = to.addressing(|| pickled::encode(value, &mut tables))?;
                    (pickle.body, pickle.buffers, pickle.gaps)
                }
            };
            if scope.is_some() || !tables.tensors.is_empty() {
                trailer.notes = Notes::of(value.py(), &tables.tensors, tables.recording.take(), &self)?;
            }
            trailer.append_to(&mut body)?;
        }
        check_room_for_tables(tables.tensors.len() + tables.refs.len() + buffers.len())?;
        Ok(Encoded {
            sender: agent.card().clone(),
            format,
            body,
            buffers,
            tensors: tables.tensors,
            refs: tables.refs,
            scope: self.scope,
        })
    }
}

impl Encoded {
    pub fn outgoing<'a>(&'a self, py: Python<'_>) -> PyResult<Outgoing<'a>> {
        // SAFETY: each buffer is contiguous, and is held for as long as `self` is borrowed.
        let part = |buffer: &PyBuffer<u8>| unsafe {
            Part::from_raw(buffer.buf_ptr().cast(), Runs::contiguous(buffer.len_bytes() as u64))
        };
        let mut message = Outgoing {
            format: self.format,
            body: self.body.bytes().into(),
            buffers: self.buffers.iter().map(part).collect(),
            refs: self.refs.clone(),
            context: self.scope.clone(),
            ..Outgoing::default()
        };
        tensors::lay_out(py, &self.tensors, &mut message)
            .map_err(|error| explain_shortage(py, error, &self.sender.name, "gather a tensor's elements"))?;
        Ok(message)
    }
}

/// What a call's `(function, args, kwargs)`, or its result, must go through while a user's pickler is in force.
pub fn overriding(py: Python<'_>, direction: Direction) -> Option<Bound<'_, PyAny>> {
    OVERRIDES.lock()[usize::from(direction == Direction::Reply)].as_ref().map(|wrap| wrap.bind(py).clone())
}

/// Has each call's `(function, args, kwargs)`, and each result, replaced by what these return for it.
#[pyfunction]
pub fn set_pickler(wrap_call: Option<Py<PyAny>>, wrap_result: Option<Py<PyAny>>) {
    let _earlier = std::mem::replace(&mut *OVERRIDES.lock(), [wrap_call, wrap_result]);
}

/// `isinstance` would ask the metaclass, which is far slower for the many objects that are no tensor.
fn is_tensor(value: &Bound<'_, PyAny>) -> bool {
    // SAFETY: both objects are alive, and the second is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), hooks(value.py()).tensor_type.as_ptr().cast()) != 0 }
}

/// Gives the new entry's index.
fn add<T>(table: &mut Vec<T>, item: T) -> Result<usize, Refused> {
    fallible::push(table, item)?;
    Ok(table.len() - 1)
}

/// Each tensor, array and reference of a message has an entry in several tables, here, in the agent and in torch.
fn check_room_for_tables(entries: usize) -> Result<(), Refused> {
    const BYTES_PER_ENTRY: usize = 1024;
    const FEW: usize = 256;
    if entries <= FEW { Ok(()) } else { fallible::check_room(entries.saturating_mul(BYTES_PER_ENTRY)) }
}

pub struct Decoded<'py> {
    pub value: Bound<'py, PyAny>,
    /// What another thread must call before it uses the tensors on a GPU, if there are any.
    pub arrived: Option<Py<PyAny>>,
    /// What must hear where the program takes the value, if that has tensors whose gradients cannot go back.
    pub unrecorded: Option<Py<PyAny>>,
    /// What the function of a request is to run with.
    pub autocast: Option<Autocast>,
}

/// Rebuilds a message's value. Waits, without the GIL, for references to be confirmed and tensors to arrive.
pub fn decode<'py>(py: Python<'py>, agent: &Agent, message: Incoming) -> PyResult<Decoded<'py>> {
    receive(py, agent, message).map_err(|error| explain_shortage(py, error, &agent.card().name, "decode a message"))
}

fn receive<'py>(py: Python<'py>, agent: &Agent, mut message: Incoming) -> PyResult<Decoded<'py>> {
    check_room_for_tables(message.tensors.len() + message.refs.len() + message.buffers.len())?;
    let blocks = match message.is_whole() {
        true => message.take_blocks(),
        false => py.detach(|| message.confirm().and_then(|()| message.take_blocks())),
    };
    let blocks = blocks.or_raise(py)?;
    let arrived = record_arrival(py, &blocks)?;
    // A tensor that is made in inference mode could never be trained on, and which thread decodes is chance.
    if blocks.is_empty() || !hooks(py).is_inference_mode.call0(py)?.is_truthy(py)? {
        return rebuild(py, agent, message, blocks, arrived);
    }
    let guard = hooks(py).inference_mode.call1(py, (false,))?;
    guard.call_method0(py, intern!(py, "__enter__"))?;
    let decoded = rebuild(py, agent, message, blocks, arrived);
    guard.call_method1(py, intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    decoded
}

fn rebuild<'py>(
    py: Python<'py>,
    agent: &Agent,
    mut message: Incoming,
    blocks: Vec<Arrival>,
    arrived: Option<Py<PyAny>>,
) -> PyResult<Decoded<'py>> {
    let mut received = Received { tensors: tensors::rebuild(py, &message.tensors, blocks)?, refs: message.refs };
    let mut trailer = match message.format {
        Format::Packed => None,
        Format::Snapshot => return Err(malformed()),
        Format::Pickle => Some(Trailer::of(&message.body).ok_or_else(malformed)?),
    };
    let mut notes = trailer.as_mut().and_then(|(trailer, _)| trailer.notes.take()).unwrap_or_default();
    let context = message.context.as_ref().map(|(context, _)| context);
    let unrecorded = notes.apply(py, (agent, context), &mut received.tensors, &message.tensors)?;
    let explain = |error| explain_unpickling(py, error, &agent.card().name);
    let value = match trailer {
        None => packed::decode(py, &message.body, &received)?,
        Some((Trailer { is_plain: true, .. }, _)) => {
            plain::decode(py, &message.body, received.tensors).map_err(explain)?
        }
        Some((Trailer { gaps, .. }, size)) => {
            let source = Source::new(message.body, size, gaps as usize, &mut message.buffers).ok_or_else(malformed)?;
            pickled::decode(py, source, message.buffers, received).map_err(explain)?
        }
    };
    Ok(Decoded { value, arrived, unrecorded, autocast: notes.autocast })
}

fn malformed() -> PyErr {
    PyValueError::new_err("the message's body is malformed")
}
