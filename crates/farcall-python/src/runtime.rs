//! Runs the requests that come to a Python worker.

mod generator;

use std::sync::Arc;

use compact_str::CompactString;
use farcall_agent::{Direction, Graph, Incoming, Outgoing, Pass, Ref, Request, Responder, Runtime};
use farcall_proto::WorkerId;
use farcall_proto::actors::ActorId;
use farcall_proto::envelope::{DEFINES, Fault, FaultKind, Format, GATHER, Op};
use farcall_proto::gather::Ticket;
use parking_lot::Mutex;
use pyo3::exceptions::PyLookupError;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyList, PyString, PyTuple, PyType};
use pyo3::{ffi, intern};

use crate::actor::{Resident, to_py_id};
use crate::autograd::{self, PyContext};
use crate::cuda_streams::has_cuda_started;
use crate::errors::{Failure, OrRaise, RpcError, explain_shortage, is_memory_error};
use crate::fallible;
use crate::hooks::hooks;
use crate::interpreter::{self, ExitGuard};
use crate::kept::Kept;
use crate::log::flush_stranded;
use crate::profiler::{Range, title};
use crate::share::usable;
use crate::values::function::find;
use crate::values::naming::is_defined;
use crate::values::{Autocast, Decoded, Encoded, Encoder, Recipient, Scope, copy_message, decode, overriding};

pub struct PyRuntime;

impl Runtime for PyRuntime {
    fn serve(&self, request: Request) {
        let (op, function, message, responder) = request.open();
        let is_unrecorded = message.context.is_none() && message.tensors.iter().any(|tensor| tensor.requires_grad);
        let answer = Answer {
            responder,
            function,
            format: message.format,
            scope: message.context.clone(),
            autocast: None,
            is_unrecorded,
        };
        Python::attach(|py| {
            let agent = answer.responder.agent();
            let range = Range::open(py, || title(agent, "serve", &answer.function, message.from, agent.id()));
            answer.run(py, &op, message);
            drop(range);
            clean_up(py);
            report(py, flush_stranded(py));
        });
    }

    fn enter(&self, work: &mut dyn FnMut()) {
        interpreter::enter(|_| work());
    }

    fn leave(&self, work: Box<dyn FnOnce() + Send>) {
        Python::attach(|py| py.detach(work));
    }

    fn retire_thread(&self) {
        interpreter::retire();
    }

    fn is_interruptible(&self) -> bool {
        interpreter::is_main_thread()
    }

    fn interrupted(&self) -> bool {
        interpreter::check_signals()
    }

    fn cancel(&self, caller: WorkerId, call: u64) {
        Python::attach(|py| report(py, hooks(py).cancel_handler.call1(py, ((caller.rank, caller.incarnation, call),))));
    }

    fn graph(&self, pass: &Arc<Pass>) -> Result<Arc<dyn Graph>, Fault> {
        autograd::graph(pass, Vec::new())
    }
}

/// Shows an exception that there is nobody to raise to.
pub fn report<T>(py: Python<'_>, outcome: PyResult<T>) {
    if let Err(error) = outcome {
        error.write_unraisable(py, None);
    }
}

/// Undoes whatever user code left in the thread's state, so that the next job starts clean.
pub fn clean_up(py: Python<'_>) {
    autograd::set_current_context(None);
    if has_thread_state(py) {
        report(py, hooks(py).clean_thread.call0(py));
    }
}

/// Whether torch's state in this thread differs from that in a new one.
fn has_thread_state(py: Python<'_>) -> bool {
    let hooks = hooks(py);
    let holds = |probe: &Bound<'_, PyAny>| probe.call0().and_then(|answer| answer.is_truthy()).unwrap_or(true);
    !holds(hooks.is_grad_enabled.bind(py))
        || hooks.thread_state_probes.bind(py).iter().any(|probe| holds(&probe))
        || (has_cuda_started(py) && holds(hooks.has_strayed.bind(py)))
}

/// A call that has not been answered, and how its answer must be encoded.
struct Answer {
    responder: Responder,
    function: CompactString,
    format: Format,
    scope: Scope,
    autocast: Option<Autocast>,
    /// Whether the result comes of arguments that need a gradient, and that no context has recorded.
    is_unrecorded: bool,
}

type Invocation<'py> = (Bound<'py, PyAny>, Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

impl Answer {
    fn run(mut self, py: Python<'_>, op: &Op, message: Incoming) {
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

    /// Leaves the call to `hook(promised, responder)`. A task that it starts inherits the function's `variables`.
    fn answer_later(self, hook: &Py<PyAny>, promised: &Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = promised.py();
        let responder = Bound::new(py, PyResponder(Mutex::new(Some(self))))?;
        variables.call_method1(intern!(py, "run"), (hook, promised, &responder))?;
        if let Some(answer) = responder.get().0.lock().as_mut() {
            answer.responder.started();
        }
        Ok(())
    }

    /// Answers a question, to which no is a fault.
    fn say_whether(self, py: Python<'_>, yes: bool) {
        py.detach(|| match yes {
            true => self.responder.reply(Outgoing::default()),
            false => self.responder.fail(Fault::new(FaultKind::UnknownFunction, ""), Outgoing::default()),
        });
    }

    fn caller(&self) -> Recipient<'_> {
        let agent = self.responder.agent();
        Recipient::new(agent, self.responder.origin().0, None)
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

    fn succeed(self, result: &Bound<'_, PyAny>) {
        let py = result.py();
        if self.responder.creates() {
            return match Kept::result(py, result.clone().unbind(), self.is_unrecorded) {
                Ok(value) => self.responder.keep(value),
                Err(error) => self.raise(py, error, FaultKind::Agent),
            };
        }
        let (agent, caller) = (self.responder.agent(), self.responder.origin().0);
        let encoded = match self.encode(result) {
            Ok(encoded) => encoded,
            Err(error) => return self.raise(py, error, FaultKind::Agent),
        };
        match encoded.outgoing(py) {
            Ok(message) if agent.is_quick(caller, &message) => self.responder.reply(message),
            Ok(message) if would_hold_event_loop(py, &message) => self.reply_from_pool(py, message),
            Ok(message) => py.detach(|| self.responder.reply(message)),
            Err(error) => self.raise(py, error, FaultKind::Agent),
        }
    }

    fn encode(&self, result: &Bound<'_, PyAny>) -> PyResult<Encoded> {
        let (to, direction) = (self.caller(), Direction::Reply);
        let encoder = Encoder {
            to,
            format: self.format,
            direction,
            scope: self.scope.clone(),
            subject: None,
            is_unrecorded: self.is_unrecorded,
        };
        match overriding(result.py(), direction) {
            Some(wrap) if self.format == Format::Pickle => encoder.encode(&to.addressing(|| wrap.call1((result,)))?),
            _ => encoder.encode(result),
        }
    }

    /// Captures `message` here, and leaves the wait for the GPU to a thread of the pool.
    fn reply_from_pool(self, py: Python<'_>, message: Outgoing<'_>) {
        let agent = self.responder.agent().clone();
        let capture = || Ok((copy_message(py, &message, agent.pool())?, hooks(py).carry_streams.call0(py)?));
        let (message, take_streams) = match capture() {
            Ok(captured) => captured,
            Err(error) => {
                let error = explain_shortage(py, error, &agent.card().name, "copy a result");
                return self.raise(py, error, FaultKind::Agent);
            }
        };
        agent.spawn_waiting(move || {
            Python::attach(|py| {
                match take_streams.call0(py) {
                    Ok(_) => py.detach(|| self.responder.reply(message)),
                    Err(error) => self.raise(py, error, FaultKind::Agent),
                }
                clean_up(py);
            })
        });
    }

    fn raise(self, py: Python<'_>, error: PyErr, kind: FaultKind) {
        // What the function itself raises is its own failure, even a nested call's lack of memory.
        let kind = if kind != FaultKind::Handler && is_memory_error(py, &error) { FaultKind::Memory } else { kind };
        let worker = &self.responder.agent().card().name;
        let failure = self.caller().addressing(|| Failure::of(py, error, kind, worker, &self.function));
        self.fail(py, failure);
    }

    fn fail(self, py: Python<'_>, failure: Failure) {
        if self.responder.creates() {
            return self.responder.keep(Kept::failure(failure));
        }
        let body = if self.format == Format::Pickle { failure.pickle(py) } else { &[] };
        let detail = Outgoing { format: self.format, body: body.into(), ..Outgoing::default() };
        py.detach(|| self.responder.fail(failure.fault.clone(), detail));
    }
}

fn would_hold_event_loop(py: Python<'_>, message: &Outgoing<'_>) -> bool {
    let is_on_loop = || hooks(py).running_loop.call0(py).is_ok_and(|running| !running.is_none(py));
    message.blocks.iter().any(|(_, device, _)| device.kind == "cuda") && is_on_loop()
}

fn prepend<'py>(first: &Bound<'py, PyAny>, rest: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
    fallible::tuple(first.py(), 1 + rest.len(), |index| match index {
        0 => Ok(first.clone()),
        _ => rest.get_item(index - 1),
    })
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
    // SAFETY: both objects are alive. Unlike PyO3's `hasattr`, this makes no exception when the answer is no.
    let marked =
        unsafe { ffi::PyObject_HasAttr(function.as_ptr(), intern!(py, "_wrapped_async_rpc_function").as_ptr()) };
    marked == 1 || result.get_type().is(&hooks(py).coroutine_type)
}

/// Answers a call whose function returned a future or a coroutine.
#[pyclass(frozen, name = "Responder", module = "farcall._native")]
pub struct PyResponder(Mutex<Option<Answer>>);

impl PyResponder {
    fn take(&self) -> PyResult<Answer> {
        self.0.lock().take().ok_or_else(|| RpcError::new_err("the call has been answered"))
    }

    /// Undoes `take`.
    fn put(&self, mut answer: Answer) {
        answer.responder.started();
        *self.0.lock() = Some(answer);
    }
}

#[pymethods]
impl PyResponder {
    /// What `cancel_handler` is given for this call.
    #[getter]
    fn key(&self) -> Option<(u32, u64, u64)> {
        self.0
            .lock()
            .as_ref()
            .map(|answer| answer.responder.origin())
            .map(|(caller, call)| (caller.rank, caller.incarnation, call))
    }

    #[getter]
    fn is_cancelled(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|answer| answer.responder.is_cancelled())
    }

    /// Fails the call without an exception to show.
    fn drop(&self) {
        drop(self.take());
    }

    /// What a stream's generator does next: "make", "pause" or "close".
    fn next_step(&self) -> PyResult<&'static str> {
        self.step()
    }

    /// Sends an item of a stream. Returns false if the pool goes on with that, and will call `wake(error)`.
    fn send_item(this: &Bound<'_, Self>, item: &Bound<'_, PyAny>, wake: Py<PyAny>) -> PyResult<bool> {
        Self::send_from_loop(this, item, wake)
    }

    /// Gives up the stream's turn. `wake(None)` is called when there is another step.
    fn pause(this: Bound<'_, Self>, wake: Py<PyAny>) -> PyResult<()> {
        Self::pause_until(this, wake)
    }

    /// Leaves the stream to the pool, which takes its items from `iterator`.
    fn iterate(&self, iterator: Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) -> PyResult<()> {
        self.iterate_in_pool(iterator, variables)
    }

    fn succeed(&self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        let _guard = ExitGuard::new();
        self.take().map(|answer| answer.succeed(result))
    }

    fn fail(&self, error: Bound<'_, PyAny>) -> PyResult<()> {
        let _guard = ExitGuard::new();
        self.take().map(|answer| answer.raise(error.py(), PyErr::from_value(error), FaultKind::Handler))
    }
}
