//! The native half of an `RRef`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_agent::{Agent, Call, Error, Invocation, Outgoing, Ref, deadline};
use farcall_proto::envelope::Op;
use pyo3::prelude::*;

use crate::agent::{Seconds, worker_of};
use crate::autograd;
use crate::errors::{OrRaise, RpcError, exception, timed_out};
use crate::interpreter::ExitGuard;
use crate::kept::Kept;
use crate::plan::Plan;
use crate::profiler::{Range, title};
use crate::promise::{Promise, outcome};
use crate::share::usable;
use crate::stream::PyStreamReader;

const TO_HERE: &str = "to_here() on it";

/// The name and rank of a value's owner.
pub fn owner_of(handle: &Ref) -> (String, i64) {
    let owner = handle.key().owner;
    let card = handle.agent().card_of(owner);
    card.map_or_else(|| (format!("rank-{}", owner.rank), owner.rank.into()), |card| worker_of(&card))
}

/// One handle to a value.
#[pyclass(frozen, module = "farcall._native")]
pub struct Reference {
    /// `None` only while dropping.
    handle: Option<Ref>,
    /// The call that makes the value, on the handle that `remote` returned.
    creation: Option<Arc<Call>>,
}

impl From<Ref> for Reference {
    fn from(handle: Ref) -> Self {
        Self { handle: Some(handle), creation: None }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        self.handle.take().into_iter().for_each(Ref::release);
    }
}

impl Reference {
    pub fn created(creation: Arc<Call>, handle: Ref) -> Self {
        Self { handle: Some(handle), creation: Some(creation) }
    }

    fn handle(&self) -> &Ref {
        self.handle.as_ref().expect("the handle is there until the drop")
    }

    fn agent(&self) -> &Arc<Agent> {
        self.handle().agent()
    }

    /// The handle, to put in a message.
    pub fn sendable(&self) -> PyResult<Ref> {
        self.check_group("fork an UserRRef").map(|()| self.handle().clone())
    }

    /// The handle, to ask for the value with.
    pub fn fetchable(&self, py: Python<'_>) -> PyResult<&Ref> {
        self.check(py, TO_HERE).map(|()| self.handle())
    }

    fn fetching(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<Invocation<'static>> {
        let (handle, context) = (self.handle(), autograd::scope(py, self.agent())?);
        let message = Outgoing { refs: vec![handle.clone()], context, ..Outgoing::default() };
        Ok(Invocation { to: handle.key().owner, op: Op::Fetch, function: "to_here".into(), message, timeout })
    }

    fn check_group(&self, action: &str) -> PyResult<()> {
        let message = || {
            format!(
                "Cannot call {action} after deletion. The reference belongs to a group that this worker has shut down"
            )
        };
        if self.agent().is_stopped() { Err(RpcError::new_err(message())) } else { Ok(()) }
    }

    /// Raises if the value is known to be out of reach.
    fn check(&self, py: Python<'_>, action: &str) -> PyResult<()> {
        self.check_group(action)?;
        self.handle().check().or_raise(py)?;
        match self.creation.as_ref().and_then(|creation| creation.error()) {
            None => Ok(()),
            Some(error @ (Error::Lost { .. } | Error::Memory(_))) => Err(exception(py, error)),
            Some(error) => {
                let text = format!("RRef creation via rpc.remote() failed: {error}");
                Err(if matches!(error, Error::CallTimeout { .. }) {
                    timed_out(py, text)
                } else {
                    RpcError::new_err(text)
                })
            }
        }
    }

    fn pending_creation(&self) -> Option<&Arc<Call>> {
        self.creation.as_ref().filter(|creation| !creation.is_done())
    }

    fn plan(&self, op: Op, timeout: Seconds) -> Plan<'_> {
        Plan {
            agent: self.agent(),
            to: self.handle().key().owner,
            op,
            subject: Some(self.handle()),
            class: None,
            timeout: timeout.or_default(self.agent()),
        }
    }

    fn value_here(&self, py: Python<'_>, deadline: Option<Instant>, action: &str) -> PyResult<Py<PyAny>> {
        if let Some(creation) = self.pending_creation().filter(|_| self.handle().value().is_none()) {
            py.detach(|| self.agent().await_call(creation, deadline)).or_raise(py)?;
            self.check(py, action)?;
        }
        let value =
            self.handle().value().unwrap_or_else(|| py.detach(|| self.handle().await_value(deadline))).or_raise(py)?;
        let value = usable(py, self.agent(), value)?;
        let kept = Kept::of(&value);
        kept.take(py)?;
        match &kept.outcome {
            Ok(value) => Ok(value.clone_ref(py)),
            Err(failure) => Err(failure.exception(py, &self.agent().card().name)),
        }
    }
}

#[pymethods]
impl Reference {
    /// The owner's name and rank.
    #[getter]
    fn owner(&self) -> (String, i64) {
        owner_of(self.handle())
    }

    #[getter]
    fn is_owner(&self) -> bool {
        self.handle().key().owner == self.agent().id()
    }

    /// The creator's rank and its number for the value.
    #[getter]
    fn id(&self) -> (u32, u64) {
        let id = self.handle().key().id;
        (id.creator.rank, id.serial)
    }

    #[getter]
    fn is_confirmed(&self) -> bool {
        self.is_owner()
            || self.creation.as_ref().is_none_or(|creation| creation.is_done() && creation.error().is_none())
    }

    fn check_sendable(&self) -> PyResult<()> {
        self.sendable().map(drop)
    }

    /// Has `future` completed when the call that makes the value ends. At most once for each handle.
    fn watch_creation(&self, future: Py<PyAny>) -> Option<Promise> {
        self.creation.clone().map(|creation| Promise::of(self.agent(), creation, future))
    }

    /// A promise of this reference's agent, for a future that Python completes.
    fn promise(&self) -> Promise {
        Promise::manual(self.agent())
    }

    fn local_value(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.check(py, "local_value() on it")?;
        if !self.is_owner() {
            let (owner, me) = (self.owner().0, &self.agent().card().name);
            return Err(RpcError::new_err(format!(
                "Can't call localValue() on a non-owner: the value is on {owner}, not on {me}. Use to_here() to get a copy"
            )));
        }
        self.value_here(py, None, "local_value() on it")
    }

    fn to_here(&self, py: Python<'_>, timeout: Seconds) -> PyResult<Py<PyAny>> {
        let _guard = ExitGuard::new();
        self.check(py, TO_HERE)?;
        let (agent, handle) = (self.agent(), self.handle());
        let timeout = timeout.or_default(agent);
        let deadline = deadline(timeout);
        if self.is_owner() {
            return self.value_here(py, deadline, TO_HERE);
        }
        let _range = Range::open(py, || title(agent, "sync", "to_here", agent.id(), handle.key().owner));
        let fetch = self.fetching(py, timeout)?;
        let reply = py.detach(|| {
            let Some(creation) = self.pending_creation() else { return agent.call(fetch) };
            // The fetch goes right behind the request that makes the value, whose own timeout still counts.
            let fetch = agent.start(fetch)?;
            let waited = agent.await_call(creation, deadline).and_then(|()| creation.error().map_or(Ok(()), Err));
            waited.and_then(|()| agent.await_call(&fetch, None)).inspect_err(|_| _ = agent.cancel(&fetch))?;
            fetch.take().expect("only this thread takes the reply")
        });
        if matches!(reply, Err(Error::CallTimeout { .. })) {
            self.check(py, TO_HERE)?;
        }
        outcome(py, agent, reply).map(Bound::unbind)
    }

    /// Starts to get a copy of the value, which completes `future`.
    fn fetch(&self, py: Python<'_>, future: Py<PyAny>) -> PyResult<Promise> {
        let agent = self.fetchable(py)?.agent();
        let call = agent.start(self.fetching(py, agent.timeout())?).or_raise(py)?;
        Ok(Promise::of(agent, call, future))
    }

    /// Calls the value's method of this name on the owner, once the value exists.
    fn call<'py>(
        &self,
        name: &Bound<'py, PyAny>,
        args: &Bound<'py, PyAny>,
        kwargs: &Bound<'py, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.check(name.py(), "a method on it")?;
        self.plan(Op::CallOn, timeout).call((name, args, kwargs))
    }

    fn start(
        &self,
        future: Py<PyAny>,
        name: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Promise> {
        self.check(name.py(), "a method on it")?;
        self.plan(Op::CallOn, timeout).start(future, (name, args, kwargs))
    }

    fn remote(
        &self,
        name: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Self> {
        self.check(name.py(), "a method on it")?;
        self.plan(Op::CreateOn, timeout).create((name, args, kwargs))
    }

    fn stream(
        &self,
        name: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<PyStreamReader> {
        self.check(name.py(), "a method on it")?;
        self.plan(Op::StreamOn, timeout).stream((name, args, kwargs))
    }

    /// Starts `function(value, *args)` on the owner. It must be short, since it takes no worker thread.
    fn inspect(
        &self,
        future: Py<PyAny>,
        function: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Promise> {
        let py = function.py();
        self.check(py, "a method on it")?;
        self.plan(Op::Fetch, timeout).start(future, (function, args, py.None().bind(py)))
    }
}
