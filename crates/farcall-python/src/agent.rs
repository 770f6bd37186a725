//! The agent's methods.

use std::sync::Arc;
use std::time::Duration;

use farcall_agent::{Agent, Call, Change, Direction, Event, Invocation, Manner, Target, deadline};
use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::envelope::{Format, GATHER, Op};
use farcall_proto::gather::Ticket;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyString};
use pyo3::{IntoPyObjectExt, intern};

use crate::actor::{self, PyActor};
use crate::autograd::{self, PyContext};
use crate::errors::{OrRaise, RpcError};
use crate::exit::PyExit;
use crate::interpreter::{ExitGuard, attach, interrupt_with};
use crate::kept::Kept;
use crate::plan::Plan;
use crate::promise::Promise;
use crate::reference::Reference;
use crate::runtime::{PyCall, clean_up, report};
use crate::share::share;
use crate::stream::PyStreamReader;
use crate::values::{Encoder, Recipient};

/// How long asking for the members may wait to learn whether each is alive.
const ROLL_CALL: Duration = Duration::from_secs(1);

/// A timeout as torch gives it: zero for none, and -1 (or `None`) for the agent's default.
#[derive(Clone, Copy)]
pub struct Seconds(Option<Option<Duration>>);

impl<'py> FromPyObject<'_, 'py> for Seconds {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match value.extract::<Option<f64>>()?.unwrap_or(-1.0) {
            -1.0 => Ok(Self(None)),
            0.0 => Ok(Self(Some(None))),
            seconds @ 0.0.. => Ok(Self(Some(Duration::try_from_secs_f64(seconds).ok()))),
            other => Err(PyValueError::new_err(format!("a timeout must be positive, or 0 for none, not {other}"))),
        }
    }
}

impl Seconds {
    pub fn or_default(self, agent: &Agent) -> Option<Duration> {
        self.0.unwrap_or_else(|| agent.timeout())
    }

    pub fn or_none(self) -> Option<Duration> {
        self.0.flatten()
    }
}

/// A worker's name and rank. A client has no rank, and -1 stands for that.
pub fn worker_of(card: &Card) -> (String, i64) {
    (card.name.clone(), if card.id.is_client() { -1 } else { card.id.rank.into() })
}

/// One worker's agent.
#[pyclass(frozen, name = "Agent", module = "farcall._native")]
pub struct PyAgent(pub Arc<Agent>);

impl PyAgent {
    fn find(&self, to: &Bound<'_, PyAny>) -> PyResult<Arc<Card>> {
        let py = to.py();
        let named;
        let target = if let Ok(name) = to.cast::<PyString>() {
            Target::Name(name.to_str()?)
        } else if !to.is_exact_instance_of::<PyInt>()
            && let Ok(name) = to.getattr(intern!(py, "name")).and_then(|name| Ok(name.cast_into::<PyString>()?))
        {
            named = name;
            Target::Name(named.to_str()?)
        } else {
            Target::Rank(to.extract().map_err(|_| {
                PyValueError::new_err(format!(
                    "Cannot get WorkerInfo from name {to}: give a name, a rank or a WorkerInfo"
                ))
            })?)
        };
        let known = if self.0.is_stopped() { None } else { self.0.lookup(target) };
        known.map_or_else(|| py.detach(|| self.0.find(target)).or_raise(py), Ok)
    }

    fn plan(&self, to: &Bound<'_, PyAny>, op: Op, timeout: Seconds) -> PyResult<Plan<'_>> {
        Ok(Plan {
            agent: &self.0,
            to: self.find(to)?.id,
            op,
            subject: None,
            class: None,
            timeout: timeout.or_default(&self.0),
        })
    }

    /// The first of `candidates` that is live, and the names of all. In a dynamic group some may have yet to join.
    fn choose(&self, candidates: &[Bound<'_, PyAny>]) -> PyResult<(WorkerId, Vec<String>)> {
        let is_dynamic = self.0.members().iter().all(|card| card.size.is_none());
        let (mut first, mut names, mut failure) = (None, Vec::new(), None);
        for candidate in candidates {
            let py = candidate.py();
            let card = match (self.find(candidate), candidate.extract::<String>()) {
                (Ok(card), _) => card,
                (Err(unknown), Ok(name)) if is_dynamic && unknown.is_instance_of::<RpcError>(py) => {
                    names.push(name);
                    failure.get_or_insert(unknown);
                    continue;
                }
                (Err(error), _) => return Err(error),
            };
            names.push(card.name.clone());
            match self.0.check_member(card.id).or_raise(py) {
                Ok(()) => first = first.or(Some(card.id)),
                Err(lost) => failure = failure.or(Some(lost)),
            }
        }
        let none = || PyValueError::new_err("an actor needs a worker to live on, but the list of them is empty");
        first.map(|first| (first, names)).ok_or_else(|| failure.unwrap_or_else(none))
    }

    fn deposit(
        &self,
        ticket: Ticket,
        to: WorkerId,
        value: &Bound<'_, PyAny>,
        timeout: Option<Duration>,
    ) -> PyResult<Arc<Call>> {
        let py = value.py();
        let encoder = Encoder {
            to: Recipient::new(&self.0, to, timeout),
            format: Format::Pickle,
            direction: Direction::Request,
            scope: autograd::scope(py, &self.0)?,
            subject: None,
            is_unrecorded: false,
        };
        let encoded = encoder.encode(&(ticket.key, ticket.number, value).into_bound_py_any(py)?)?;
        let invocation =
            Invocation { to, op: Op::Service, function: GATHER.into(), message: encoded.outgoing(py)?, timeout };
        py.detach(|| self.0.start(invocation)).or_raise(py)
    }
}

#[pymethods]
impl PyAgent {
    fn call<'py>(
        &self,
        to: &Bound<'py, PyAny>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyAny>,
        kwargs: &Bound<'py, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.plan(to, Op::Call, timeout)?.call((function, args, kwargs))
    }

    fn start(
        &self,
        future: Py<PyAny>,
        to: &Bound<'_, PyAny>,
        function: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Promise> {
        self.plan(to, Op::Call, timeout)?.start(future, (function, args, kwargs))
    }

    fn remote(
        &self,
        to: &Bound<'_, PyAny>,
        function: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<Reference> {
        self.plan(to, Op::Create, timeout)?.create((function, args, kwargs))
    }

    fn stream(
        &self,
        to: &Bound<'_, PyAny>,
        function: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        timeout: Seconds,
    ) -> PyResult<PyStreamReader> {
        self.plan(to, Op::Stream, timeout)?.stream((function, args, kwargs))
    }

    /// Makes an actor on the first of `candidates` that is live.
    fn actor(
        &self,
        candidates: Vec<Bound<'_, PyAny>>,
        cls: &Bound<'_, PyAny>,
        args: &Bound<'_, PyAny>,
        kwargs: &Bound<'_, PyAny>,
        settings: actor::Settings,
    ) -> PyResult<PyActor> {
        actor::create(&self.0, self.choose(&candidates)?, (cls, args, kwargs), settings)
    }

    fn lookup(&self, py: Python<'_>, name: &str, timeout: Seconds) -> PyResult<PyActor> {
        let (_guard, due) = (ExitGuard::new(), deadline(timeout.or_default(&self.0)));
        py.detach(|| self.0.look_up_actor(name, due)).map(PyActor).or_raise(py)
    }

    fn own(&self, py: Python<'_>, value: Py<PyAny>) -> PyResult<Reference> {
        self.0.own(Kept::made_here(py, value)?).map(Reference::from).or_raise(py)
    }

    /// `is_divisible` says that unpickling the value reads none of its tensors.
    fn share(&self, value: &Bound<'_, PyAny>, is_divisible: bool) -> PyResult<Reference> {
        share(&self.0, value, is_divisible)
    }

    fn promise(&self) -> Promise {
        Promise::manual(&self.0)
    }

    /// The name and rank of a worker, or of this one. One that has gone from a dynamic group is an error.
    fn worker(&self, to: Option<&Bound<'_, PyAny>>) -> PyResult<(String, i64)> {
        let Some(to) = to else { return Ok(worker_of(self.0.card())) };
        let card = self.find(to)?;
        if card.size.is_none() {
            self.0.check_member(card.id).or_raise(to.py())?;
        }
        Ok(worker_of(&card))
    }

    /// The live members. With `verify`, links are opened to find those that have died unseen.
    fn members(&self, py: Python<'_>, verify: bool) -> PyResult<Vec<(String, i64)>> {
        if verify {
            py.detach(|| self.0.link_to_all(ROLL_CALL)).or_raise(py)?;
        }
        Ok(self.0.members().iter().map(|card| worker_of(card)).collect())
    }

    fn evict(&self, worker: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, _guard, id) = (worker.py(), ExitGuard::new(), self.find(worker)?.id);
        py.detach(|| self.0.evict(id)).or_raise(py)
    }

    /// The names of the live members that run Python.
    fn python_members(&self) -> Vec<String> {
        self.0.members().iter().filter(|card| card.is_python).map(|card| card.name.clone()).collect()
    }

    /// Has `observer(name, rank, kind, cause)` called after each change in the group.
    fn observe(&self, py: Python<'_>, observer: Py<PyAny>) -> PyResult<()> {
        self.0.observe(move |Event { card, change }| {
            let (kind, cause) = match &change {
                Change::Joined => ("joined", None),
                Change::Gone(departure) => (if departure.orderly { "left" } else { "lost" }, Some(&departure.cause)),
            };
            Python::attach(|py| {
                report(py, observer.call1(py, (&card.name, card.id.rank, kind, cause)));
                clean_up(py);
            });
        });
        self.members(py, true).map(drop)
    }

    /// The other members' values by name. `timeout` bounds the whole, and by default only each delivery.
    fn gather(
        &self,
        py: Python<'_>,
        value: Py<PyAny>,
        names: Option<Vec<String>>,
        timeout: Seconds,
    ) -> PyResult<Vec<(String, Py<PyAny>)>> {
        let deadline = deadline(timeout.or_none());
        let mut deposit = |ticket, to| {
            attach(|py| self.deposit(ticket, to, value.bind(py), timeout.or_default(&self.0)).map_err(interrupt_with))
        };
        // `None` need not travel, so a barrier costs no calls, and Rust workers can take part.
        let gives = !value.is_none(py);
        let gathered = py.detach(|| self.0.gather(names.as_deref(), deadline, gives.then_some(&mut deposit)));
        let mut values = Vec::new();
        for (card, value) in gathered.or_raise(py)? {
            let kept = value.as_ref().map(Kept::of);
            kept.map(|kept| kept.take(py)).transpose()?;
            let value = kept.and_then(|kept| kept.outcome.as_ref().ok());
            values.push((card.name.clone(), value.map_or_else(|| py.None(), |value| value.clone_ref(py))));
        }
        Ok(values)
    }

    /// Lets requests run.
    fn serve(&self) {
        self.0.serve();
    }

    /// Plans this worker's end. `manner` is "stop", "shutdown" or "leave", and `origin` the call that asks for it.
    fn exit(&self, manner: &str, timeout: Seconds, origin: Option<&PyCall>) -> PyResult<PyExit> {
        let (manner, timeout) = match manner {
            "stop" => (Manner::Stop, None),
            "shutdown" => (Manner::Shutdown, timeout.or_none()),
            "leave" => (Manner::Leave, timeout.or_default(&self.0)),
            _ => return Err(PyValueError::new_err(format!("{manner:?} is no way to go"))),
        };
        Ok(PyExit(self.0.exit(manner, timeout, origin.map(|call| call.0.clone()))))
    }

    #[getter]
    fn is_stopped(&self) -> bool {
        self.0.is_stopped()
    }

    #[getter]
    fn is_evicted(&self) -> bool {
        self.0.is_evicted()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.timeout().map_or(0.0, |timeout| timeout.as_secs_f64())
    }

    #[setter]
    fn set_timeout(&self, timeout: Seconds) {
        self.0.set_timeout(timeout.or_default(&self.0));
    }

    /// What this worker is doing, as JSON.
    fn status(&self) -> String {
        serde_json::to_string(&self.0.status()).expect("a status has only string keys")
    }

    /// Notes a message whose tensors are about to be used, and gives their context if it has not ended.
    fn witness(&self, context: u64, message: autograd::Stamp) -> Option<PyContext> {
        self.0.witness(autograd::from_stamp(message));
        self.0.context(context).ok().map(|context| PyContext::new(&self.0, &context))
    }

    fn open_context(&self, py: Python<'_>) -> PyResult<PyContext> {
        self.0.open_context().map(|context| PyContext::new(&self.0, &context)).or_raise(py)
    }

    fn context(&self, py: Python<'_>, number: u64) -> PyResult<PyContext> {
        self.0.context(number).map(|context| PyContext::new(&self.0, &context)).or_raise(py)
    }
}
