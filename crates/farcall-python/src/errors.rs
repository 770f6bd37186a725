//! Between the agent's errors and Python's exceptions.

use farcall_agent::Error;
use farcall_proto::envelope::{Fault, FaultKind, codes};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice, PyString};

use crate::fallible;
use crate::hooks::hooks;
use crate::interpreter::take_interruption;

/// Characters of an exception's text that are quoted in another error.
const LONGEST_QUOTE: usize = 64 << 10;

pyo3::create_exception!(farcall.rpc, RpcError, PyRuntimeError, "The base of the errors that farcall itself raises.");

pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    let made = match &error {
        Error::Lost { departure, refused } => {
            hooks(py).lost_error.call1(py, (&departure.name, &departure.cause, *refused))
        }
        Error::Cancelled => hooks(py).cancelled_error.call1(py, (error.to_string(),)),
        Error::CallTimeout { .. } | Error::Timeout(_) => return timed_out(py, error.to_string()),
        Error::Fault(Fault { kind: FaultKind::Timeout, message, .. }) => return timed_out(py, message.clone()),
        Error::Fault(fault) if fault.code().is_some() => {
            hooks(py).failed_error.call1(py, (error.to_string(), fault.code()))
        }
        Error::Memory(text) => hooks(py).memory_error.call1(py, (text,)),
        // This one is also made while an interrupted shutdown fails the futures in flight.
        Error::Stopped => return RpcError::new_err(error.to_string()),
        _ => return take_interruption().unwrap_or_else(|| RpcError::new_err(error.to_string())),
    };
    raised(py, made)
}

/// A `CallTimeoutError`.
pub fn timed_out(py: Python<'_>, text: String) -> PyErr {
    take_interruption().unwrap_or_else(|| raised(py, hooks(py).timeout_error.call1(py, (text,))))
}

/// The exception that a hook made, or the one that it raised in trying.
pub fn raised(py: Python<'_>, made: PyResult<Py<PyAny>>) -> PyErr {
    made.map_or_else(|error| error, |exception| PyErr::from_value(exception.into_bound(py)))
}

/// `error`, with what `worker` was doing and what may mend it.
pub fn explain_unpickling(py: Python<'_>, error: PyErr, worker: &str) -> PyErr {
    raised(py, hooks(py).unpickling_error.call1(py, (error.into_value(py), worker)))
}

/// Whether Python, numpy or torch raised this because an allocation was refused.
pub fn is_shortage(py: Python<'_>, error: &PyErr) -> bool {
    let answer = hooks(py).is_shortage.call1(py, (error.value(py),));
    answer.and_then(|answer| answer.is_truthy(py)).unwrap_or_else(|_| error.is_instance_of::<PyMemoryError>(py))
}

/// Whether this is what [`Error::Memory`] raises.
pub fn is_memory_error(py: Python<'_>, error: &PyErr) -> bool {
    error.is_instance(py, hooks(py).memory_error_type.bind(py))
}

/// Turns a refused allocation into the error which says that `worker` has no memory to do `action`. Any other stays.
#[cold]
pub fn explain_shortage(py: Python<'_>, error: PyErr, worker: &str, action: &str) -> PyErr {
    if is_memory_error(py, &error) || !is_shortage(py, &error) {
        return error;
    }
    let text = format!("{worker} has no memory to {action} ({})", quote(py, &error));
    // Its frames may hold what was made before the refusal.
    drop(error);
    exception(py, Error::Memory(text))
}

/// The start of an exception's text, which may be of any size.
pub fn text_of(py: Python<'_>, error: &PyErr) -> String {
    let start = error.value(py).str().and_then(|text| text.get_item(PySlice::new(py, 0, LONGEST_QUOTE as isize, 1)));
    start.map_or_else(|_| "(its text cannot be shown)".to_owned(), |start| start.to_string())
}

/// An exception's type, and the start of its text.
pub fn quote(py: Python<'_>, error: &PyErr) -> String {
    let kind = error.get_type(py).qualname().map(|name| name.to_string()).unwrap_or_default();
    let text = text_of(py, error);
    if text.is_empty() { kind } else { format!("{kind}: {text}") }
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error))
    }
}

/// An exception in the form in which it travels or is kept. It holds no frame alive.
pub struct Failure {
    pub fault: Fault,
    /// `None` or empty if the exception has no pickle.
    pickle: Option<Py<PyBytes>>,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, pickle: None }
    }
}

impl Failure {
    /// Describes and logs what `function` raised on `worker`.
    pub fn of(py: Python<'_>, error: PyErr, kind: FaultKind, worker: &str, function: &str) -> Self {
        let given_code = code_of(py, &error).filter(|_| kind == FaultKind::Handler);
        let described = hooks(py).describe_error.call1(py, (error.into_value(py), worker, function));
        match described.and_then(|described| described.extract::<(String, Py<PyBytes>)>(py)) {
            Ok((text, pickle)) => Self { fault: Fault { given_code, ..Fault::new(kind, text) }, pickle: Some(pickle) },
            Err(other) if is_shortage(py, &other) => {
                let text = format!("{worker} has no memory to send the exception that {function} raised");
                Fault::new(FaultKind::Memory, text).into()
            }
            Err(other) => {
                let text = format!("{function} raised on {worker}, and describing that raised {}", quote(py, &other));
                Fault::new(kind, text).into()
            }
        }
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { fault: self.fault.clone(), pickle: self.pickle.as_ref().map(|pickle| pickle.clone_ref(py)) }
    }

    pub fn pickle(&self, py: Python<'_>) -> &[u8] {
        self.pickle.as_ref().map_or(&[], |pickle| pickle.as_bytes(py))
    }

    /// A new exception each time, to raise on `worker`.
    pub fn exception(&self, py: Python<'_>, worker: &str) -> PyErr {
        rebuild(py, &self.fault, self.pickle(py), worker)
    }
}

/// The code of a `CallFailedError`. One of farcall's own tells of a call that the function has made, and is not passed on.
fn code_of(py: Python<'_>, error: &PyErr) -> Option<Box<str>> {
    if !error.is_instance(py, hooks(py).failed_error.bind(py)) {
        return None;
    }
    let code =
        error.value(py).getattr("code").and_then(|code| code.get_item(PySlice::new(py, 0, LONGEST_QUOTE as isize, 1)));
    let code: String = code.and_then(|code| code.extract()).ok()?;
    (!codes::OWN.contains(&code.as_str())).then(|| code.into())
}

/// The exception that a fault and its pickle stand for, to raise on `worker`.
pub fn rebuild(py: Python<'_>, fault: &Fault, pickle: &[u8], worker: &str) -> PyErr {
    let make = || {
        let description = PyString::from_bytes(py, fault.message.as_bytes())?;
        match fault.kind {
            FaultKind::Memory => hooks(py).memory_error.call1(py, (description,)),
            FaultKind::Timeout if pickle.is_empty() => hooks(py).timeout_error.call1(py, (description,)),
            FaultKind::Agent | FaultKind::Lost(_) | FaultKind::Refused(_) if pickle.is_empty() => {
                py.get_type::<RpcError>().call1((description,)).map(Bound::unbind)
            }
            _ if pickle.is_empty() && fault.code().is_some() => {
                hooks(py).failed_error.call1(py, (description, fault.code()))
            }
            _ => hooks(py).remote_error.call1(py, (description, fallible::bytes(py, pickle)?)),
        }
    };
    raised(py, make().map_err(|error| explain_shortage(py, error, worker, "decode the exception that a call raised")))
}
