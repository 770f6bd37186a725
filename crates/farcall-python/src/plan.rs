//! How a Python call becomes a request.

use std::sync::Arc;
use std::time::Duration;

use compact_str::{CompactString, format_compact};
use farcall_agent::{Agent, Call, Direction, Error, Invocation, Ref, Stored};
use farcall_proto::WorkerId;
use farcall_proto::envelope::{Format, Op};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use crate::autograd;
use crate::errors::{OrRaise, explain_shortage};
use crate::interpreter::ExitGuard;
use crate::profiler::{Range, title};
use crate::promise::{Promise, outcome};
use crate::reference::Reference;
use crate::stream::PyStreamReader;
use crate::values::function::home_of;
use crate::values::{Encoded, Encoder, Recipient, Scope, overriding, store};

/// A call's function, positional arguments and keyword arguments.
pub type Arguments<'a, 'py> = (&'a Bound<'py, PyAny>, &'a Bound<'py, PyAny>, &'a Bound<'py, PyAny>);

/// All of a call but its function and arguments.
pub struct Plan<'a> {
    pub agent: &'a Arc<Agent>,
    pub to: WorkerId,
    pub op: Op,
    pub subject: Option<&'a Ref>,
    /// That of the subject, if it is an actor.
    pub class: Option<&'a str>,
    pub timeout: Option<Duration>,
}

impl Plan<'_> {
    /// The function's name, and the request.
    pub fn encode(&self, arguments: Arguments<'_, '_>) -> PyResult<(CompactString, Encoded)> {
        let scope = autograd::scope(arguments.0.py(), self.agent)?;
        self.encode_for(Recipient::new(self.agent, self.to, self.timeout), scope, arguments)
    }

    /// The same as a copy, for a worker that is not known yet.
    pub fn store(&self, arguments: Arguments<'_, '_>) -> PyResult<(CompactString, Arc<dyn Stored>)> {
        let py = arguments.0.py();
        let (name, encoded) =
            self.encode_for(Recipient::any_worker(self.agent), autograd::scope(py, self.agent)?, arguments)?;
        Ok((name, store(py, self.agent, &encoded)?))
    }

    /// The same for a request that is sent long after this thread's autograd context has ended, if ever.
    pub fn store_for_later(&self, arguments: Arguments<'_, '_>) -> PyResult<Arc<dyn Stored>> {
        let (_, encoded) = self.encode_for(Recipient::any_worker(self.agent), None, arguments)?;
        store(arguments.0.py(), self.agent, &encoded)
    }

    /// A string in place of the function names a method of the subject, or else an exposed function.
    fn encode_for(
        &self,
        to: Recipient<'_>,
        scope: Scope,
        (function, args, kwargs): Arguments<'_, '_>,
    ) -> PyResult<(CompactString, Encoded)> {
        let py = function.py();
        let args = match args.cast::<PyTuple>() {
            Ok(args) => args.clone(),
            Err(_) if args.is_none() => PyTuple::empty(py),
            Err(_) => py.get_type::<PyTuple>().call1((args,))?.cast_into()?,
        };
        let kwargs = if kwargs.is_truthy()? { Some(py.get_type::<PyDict>().call1((kwargs,))?) } else { None };
        let encoder = |format| Encoder {
            to,
            format,
            direction: Direction::Request,
            scope,
            subject: self.subject,
            is_unrecorded: false,
        };
        let name = match function.cast::<PyString>() {
            Ok(name) if self.subject.is_some() => self.qualify(name.to_str()?),
            Ok(name) if kwargs.is_none() => return Ok((name.to_str()?.into(), encoder(Format::Packed).encode(&args)?)),
            Ok(_) => return Err(PyTypeError::new_err("a call by name takes only positional arguments")),
            Err(_) if function.is_callable() => label(function),
            Err(_) => {
                return Err(PyTypeError::new_err("function should be callable, or be the name of an exposed function"));
            }
        };
        let call = match overriding(py, Direction::Request) {
            Some(wrap) => to
                .addressing(|| wrap.call1(((function, args, kwargs),)))
                .map_err(|error| explain_shortage(py, error, &self.agent.card().name, "encode a message"))?,
            None => {
                let home = if self.subject.is_none() { home_of(function, &name, to)? } else { None };
                (home.as_ref().unwrap_or(function), args, kwargs).into_bound_py_any(py)?
            }
        };
        Ok((name, encoder(Format::Pickle).encode(&call)?))
    }

    fn qualify(&self, method: &str) -> CompactString {
        self.class.map_or_else(|| method.into(), |class| format_compact!("{class}.{method}"))
    }

    pub fn profile<'py>(&self, kind: &str, function: &Bound<'py, PyAny>) -> Option<Range<'py>> {
        Range::open(function.py(), || {
            let name = function.extract().map_or_else(|_| label(function), |method| self.qualify(method));
            title(self.agent, kind, &name, self.agent.id(), self.to)
        })
    }

    fn invocation<'e>(
        &self,
        py: Python<'_>,
        function: CompactString,
        encoded: &'e Encoded,
    ) -> PyResult<Invocation<'e>> {
        Ok(Invocation {
            to: self.to,
            op: self.op.clone(),
            function,
            message: encoded.outgoing(py)?,
            timeout: self.timeout,
        })
    }

    pub fn call<'py>(self, arguments: Arguments<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let (py, _guard) = (arguments.0.py(), ExitGuard::new());
        let _range = self.profile("sync", arguments.0);
        let (name, encoded) = self.encode(arguments)?;
        let invocation = self.invocation(py, name, &encoded)?;
        outcome(py, self.agent, py.detach(|| self.agent.call(invocation)))
    }

    /// Giving up the GIL for a small message would cost more than sending it.
    fn send<T: Send>(
        &self,
        arguments: Arguments<'_, '_>,
        send: impl FnOnce(Invocation<'_>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let (py, _guard) = (arguments.0.py(), ExitGuard::new());
        let kind = match &self.op {
            op if op.creates() => "remote",
            op if op.streams() => "stream",
            _ => "async",
        };
        let _range = self.profile(kind, arguments.0);
        let (name, encoded) = self.encode(arguments)?;
        let mut invocation = self.invocation(py, name, &encoded)?;
        invocation.message.admitted = self.agent.is_quick_to_start(&invocation);
        if invocation.message.admitted { send(invocation) } else { py.detach(|| send(invocation)) }.or_raise(py)
    }

    pub fn begin(&self, arguments: Arguments<'_, '_>) -> PyResult<Arc<Call>> {
        self.send(arguments, |invocation| self.agent.start(invocation))
    }

    pub fn start(self, future: Py<PyAny>, arguments: Arguments<'_, '_>) -> PyResult<Promise> {
        Ok(Promise::of(self.agent, self.begin(arguments)?, future))
    }

    pub fn stream(self, arguments: Arguments<'_, '_>) -> PyResult<PyStreamReader> {
        Ok(self.agent.read(self.begin(arguments)?, self.timeout).into())
    }

    pub fn create(self, arguments: Arguments<'_, '_>) -> PyResult<Reference> {
        let (call, handle) = self.send(arguments, |invocation| self.agent.create(invocation))?;
        Ok(Reference::created(call, handle))
    }
}

/// What status and errors call a function.
fn label(function: &Bound<'_, PyAny>) -> CompactString {
    let py = function.py();
    let name =
        function.getattr(intern!(py, "__qualname__")).or_else(|_| function.get_type().qualname().map(Bound::into_any));
    name.ok().and_then(|name| Some(name.cast::<PyString>().ok()?.to_str().ok()?.into())).unwrap_or_default()
}
