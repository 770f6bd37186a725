//! Finds what a request asks for, and calls it.

use farcall_agent::{Incoming, Ref};
use farcall_proto::actors::ActorId;
use farcall_proto::envelope::{DEFINES, Fault, FaultKind, Format, GATHER, Op};
use farcall_proto::gather::Ticket;
use pyo3::exceptions::PyLookupError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyList, PyString, PyTuple, PyType};

use super::{Answer, report};
use crate::actor::{Resident, to_py_id};
use crate::autograd::{self, PyContext};
use crate::errors::{OrRaise, explain_shortage};
use crate::fallible;
use crate::hooks::hooks;
use crate::interpreter::has_attribute;
use crate::kept::Kept;
use crate::share::usable;
use crate::values::function::find;
use crate::values::naming::is_defined;
use crate::values::{Decoded, decode};

type Invocation<'py> = (Bound<'py, PyAny>, Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

impl Answer {
    pub fn run(mut self, py: Python<'_>, op: &Op, message: Incoming) {
        let subject = self.responder.actor().or_else(|| op.subject().and(message.refs.first()).and_then(Ref::value));
        let subject = match subject.transpose() {
            Ok(subject) => subject,
            Err(error) => return self.fail(py, Fault::from(error).into()),
        };
        let resident = subject.as_ref().and_then(|subject| subject.downcast_ref::<Resident>());
        let actors_variables = resident.map(|resident| resident.variables.bind(py).clone());
        let subject = resident.map(|resident| resident.kept.clone()).or(subject);
        let subject = match subject.map(|subject| usable(py, self.responder.agent(), subject)).transpose() {
            Ok(subject) => subject,
            Err(error) => return self.raise(py, error, FaultKind::Agent),
        };
        let kept = subject.as_ref().map(Kept::of);
        if let Some(Err(error)) = kept.map(|kept| kept.take(py)) {
            return self.raise(py, error, FaultKind::Agent);
        }
        let subject = match kept.map(|kept| &kept.outcome) {
            Some(Err(failure)) => return self.fail(py, failure.clone_ref(py)),
            Some(Ok(value)) if *op == Op::Fetch && (message.body.is_empty() || self.format == Format::Packed) => {
                self.is_unrecorded = kept.is_some_and(|kept| kept.is_unrecorded);
                return self.succeed(value.bind(py));
            }
            Some(Ok(value)) => Some(value.bind(py)),
            None => None,
        };
        if *op == Op::Service && self.function == GATHER {
            return match self.post(py, message) {
                Ok(()) => self.succeed(py.None().bind(py)),
                Err(error) => self.raise(py, error, FaultKind::Arguments),
            };
        }
        if *op == Op::Service && self.function == DEFINES {
            return self.say_whether(py, is_defined(py, &message.body));
        }
        // OpenMP and MKL keep their number of threads for each thread.
        report(py, hooks(py).set_up_thread_pools.call0(py));
        let invocation = match self.invocation(py, subject, message) {
            Ok(invocation) => invocation,
            Err((error, kind)) => return self.raise(py, error, kind),
        };
        let variables = match actors_variables {
            Some(variables) => variables.call_method0(intern!(py, "copy")),
            None => hooks(py).new_variables.bind(py).call0(),
        };
        match (variables, op) {
            (Err(error), _) => self.raise(py, error, FaultKind::Agent),
            (Ok(variables), Op::Construct(charter)) => self.construct(charter.instance.actor, invocation, &variables),
            (Ok(variables), _) => self.run_function(invocation, &variables, op.streams()),
        }
    }

    fn run_function<'py>(mut self, invocation: Invocation<'py>, variables: &Bound<'py, PyAny>, streams: bool) {
        let (py, (function, args, kwargs)) = (variables.py(), invocation);
        // An `async def` has its place in the order of its caller's calls only once the event loop has it.
        if !is_async(&function) {
            self.responder.started();
        }
        match self.invoke(variables, &function, &args, kwargs.as_ref()) {
            Ok(source) if streams => self.stream(&source, variables),
            Ok(result) if answers_later(&function, &result) => {
                report(py, self.answer_later(&hooks(py).answer_later, &result, variables));
            }
            Ok(result) => self.succeed(&result),
            Err(error) => self.raise(py, error, FaultKind::Handler),
        }
    }

    fn construct<'py>(mut self, actor: ActorId, (class, args, kwargs): Invocation<'py>, variables: &Bound<'py, PyAny>) {
        let py = variables.py();
        self.responder.started();
        let args = (to_py_id(actor), class, args, kwargs).into_pyobject(py);
        let constructed = args.and_then(|args| self.invoke(variables, hooks(py).construct.bind(py), &args, None));
        match constructed.and_then(|constructed| Resident::of(&constructed)) {
            Ok((resident, async_methods)) => self.responder.keep_actor(resident, async_methods),
            Err(error) => self.raise(py, error, FaultKind::Handler),
        }
    }

    fn post(&self, py: Python<'_>, message: Incoming) -> PyResult<()> {
        let (agent, from) = (self.responder.agent(), message.from);
        let (key, number, value) = decode(py, agent, message)?.value.extract()?;
        agent.post(from, Ticket { key, number }, Kept::made_here(py, value)?).or_raise(py)
    }

    /// A request about a `subject` names one of its methods, or gives a function that takes it first.
    fn invocation<'py>(
        &mut self,
        py: Python<'py>,
        subject: Option<&Bound<'py, PyAny>>,
        message: Incoming,
    ) -> Result<Invocation<'py>, (PyErr, FaultKind)> {
        let agent = self.responder.agent();
        let unfit = |error| (explain_shortage(py, error, &agent.card().name, "decode a message"), FaultKind::Arguments);
        let Decoded { value, autocast, .. } = decode(py, agent, message).map_err(unfit)?;
        self.autocast = autocast;
        let (function, args, kwargs): Invocation<'py> = if self.format == Format::Packed {
            let (name, worker) = (self.function.as_str(), &agent.card().name);
            let unknown = || {
                PyLookupError::new_err(format!(
                    "{worker} offers no function named {name:?}; mark one with @farcall.rpc.expose"
                ))
            };
            let function = hooks(py).exposed.bind(py).get_item(name).map_err(unfit)?;
            let args = value.cast::<PyList>().map_err(PyErr::from).and_then(|args| args.as_sequence().to_tuple());
            (function.ok_or_else(|| (unknown(), FaultKind::UnknownFunction))?, args.map_err(unfit)?, None)
        } else {
            value.extract().map_err(unfit)?
        };
        let bound = match (subject, function.cast::<PyString>()) {
            (None, Ok(module)) => find(module, &self.function, &agent.card().name).map(|found| (found, args, kwargs)),
            (None, Err(_)) if reads_its_callers_frame(&function) => {
                prepend(&function, &args).map(|args| (hooks(py).call_in_frame.bind(py).clone(), args, kwargs))
            }
            (None, Err(_)) => Ok((function, args, kwargs)),
            (Some(subject), Ok(name)) => subject.getattr(name).map(|method| (method, args, kwargs)),
            (Some(subject), Err(_)) => prepend(subject, &args).map(|args| (function, args, kwargs)),
        };
        bound.map_err(|error| (error, FaultKind::Handler))
    }

    /// Runs the function in the caller's autograd context, and with these context `variables`.
    fn invoke<'py>(
        &self,
        variables: &Bound<'py, PyAny>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = function.py();
        if let Some((context, recording)) = &self.scope {
            autograd::enter(py, PyContext::new(self.responder.agent(), context))?;
            if let Some(autocast) = &self.autocast {
                hooks(py).adopt_autocast.call1(py, (autograd::current_context(), autocast))?;
            }
            if !recording {
                hooks(py).set_grad_enabled.call1(py, (false,))?;
            }
        }
        variables.call_method(intern!(py, "run"), prepend(function, args)?, kwargs)
    }
}

fn prepend<'py>(first: &Bound<'py, PyAny>, rest: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
    fallible::tuple(first.py(), 1 + rest.len(), |index| match index {
        0 => Ok(first.clone()),
        _ => rest.get_item(index - 1),
    })
}

fn reads_its_callers_frame(function: &Bound<'_, PyAny>) -> bool {
    hooks(function.py()).frame_readers.bind(function.py()).iter_borrowed().any(|reader| reader.is(function))
}

/// Whether calling this only makes a coroutine.
fn is_async(function: &Bound<'_, PyAny>) -> bool {
    const CO_COROUTINE: u32 = 0x80;
    let py = function.py();
    let (hooks, kind) = (hooks(py), function.get_type_ptr().cast());
    if kind == hooks.function_type.as_ptr() || kind == hooks.method_type.as_ptr() {
        let flags = function.getattr(intern!(py, "__code__")).and_then(|code| code.getattr(intern!(py, "co_flags")));
        return flags.and_then(|flags| flags.extract::<u32>()).is_ok_and(|flags| flags & CO_COROUTINE != 0);
    }
    let is_built_in = function.is_instance_of::<PyCFunction>() || function.is_instance_of::<PyType>();
    !is_built_in && hooks.is_async.call1(py, (function,)).and_then(|answer| answer.is_truthy(py)).unwrap_or(false)
}

fn answers_later(function: &Bound<'_, PyAny>, result: &Bound<'_, PyAny>) -> bool {
    let py = function.py();
    let is_marked = has_attribute(function, intern!(py, "_wrapped_async_rpc_function"));
    is_marked || result.get_type().is(&hooks(py).coroutine_type)
}
