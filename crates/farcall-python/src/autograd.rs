//! Autograd contexts and passes for Python, which walks torch's graph and runs its engine.

use std::cell::RefCell;
use std::sync::Arc;

use farcall_agent::{Agent, Context, Direction, Error, Graph, Orders, Pass};
use farcall_proto::WorkerId;
use farcall_proto::backward::{Edge, MessageId};
use farcall_proto::envelope::{Fault, FaultKind, Format};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{OrRaise, exception, is_memory_error, quote, text_of};
use crate::hooks::hooks;
use crate::interpreter::{attach, interrupt_with, take_interruption};
use crate::values::{Encoder, Recipient, Scope, decode};

thread_local! {
    static CURRENT: RefCell<Option<PyContext>> = const { RefCell::new(None) };
}

/// A message's id in Python: its time, and its sender's rank and incarnation.
pub type Stamp = (u64, u32, u64);

pub fn to_stamp(MessageId { time, sender }: MessageId) -> Stamp {
    (time, sender.rank, sender.incarnation)
}

pub fn from_stamp((time, rank, incarnation): Stamp) -> MessageId {
    MessageId { time, sender: WorkerId { rank, incarnation } }
}

/// An edge in Python: its message, and its slot.
pub type PyEdge = (Stamp, u32);

pub fn to_py_edges(edges: &[Edge]) -> Vec<PyEdge> {
    edges.iter().map(|edge| (to_stamp(edge.message), edge.slot)).collect()
}

pub fn from_py_edges(edges: Vec<PyEdge>) -> Vec<Edge> {
    edges.into_iter().map(|(message, slot)| Edge { message: from_stamp(message), slot }).collect()
}

/// This worker's part of an autograd context.
#[pyclass(frozen, name = "Context", module = "farcall._native")]
#[derive(Clone)]
pub struct PyContext {
    agent: Arc<Agent>,
    pub context: Arc<Context>,
}

impl PyContext {
    pub fn new(agent: &Arc<Agent>, context: &Arc<Context>) -> Self {
        Self { agent: agent.clone(), context: context.clone() }
    }
}

/// The context that the calling thread's calls carry.
#[pyfunction]
pub fn current_context() -> Option<PyContext> {
    CURRENT.with_borrow(Clone::clone).filter(|current| !current.agent.is_stopped())
}

#[pyfunction]
pub fn set_current_context(context: Option<&PyContext>) {
    drop(CURRENT.replace(context.cloned()));
}

/// Has the calling thread's calls carry the context that a request came with.
pub fn enter(py: Python<'_>, context: PyContext) -> PyResult<()> {
    hooks(py).prepare_autograd.call0(py)?;
    drop(CURRENT.replace(Some(context)));
    Ok(())
}

/// Python's `ContextState`, which is made when it is first needed.
pub fn state_of(py: Python<'_>, context: &Context) -> PyResult<Py<PyAny>> {
    if context.state.get().is_none() {
        let _lost_race = context.state.set(Arc::new(hooks(py).context_state.call0(py)?));
    }
    let state = context.state.get().and_then(|state| state.downcast_ref::<Py<PyAny>>());
    Ok(state.expect("it has just been set").clone_ref(py))
}

/// What a request from this thread says about autograd.
pub fn scope(py: Python<'_>, agent: &Arc<Agent>) -> PyResult<Scope> {
    let Some(current) = current_context().filter(|current| Arc::ptr_eq(&current.agent, agent)) else { return Ok(None) };
    Ok(Some((current.context, hooks(py).is_grad_enabled.call0(py)?.is_truthy(py)?)))
}

#[pymethods]
impl PyContext {
    #[getter]
    fn id(&self) -> u64 {
        self.context.id().number
    }

    /// What Python records in the context.
    #[getter]
    fn state(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        state_of(py, &self.context)
    }

    /// The ranks that this worker has called within the context.
    #[getter]
    fn callees(&self) -> Vec<u32> {
        self.context.callees()
    }

    /// A new message's id.
    fn stamp(&self) -> Stamp {
        to_stamp(self.agent.stamp())
    }

    /// Records a tensor that travels outside its message's tables, as a request of its own. Gives its `Origin`.
    fn record_alone(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let py = tensor.py();
        hooks(py).recorder.call1(py, (self.clone(), false))?.call1(py, (tensor,))
    }

    /// Ends the context, if it has not ended.
    fn release(&self) {
        drop(self.agent.release_context(self.id()));
    }

    fn backward(&self, py: Python<'_>, roots: Vec<Py<PyAny>>, retain_graph: bool) -> PyResult<()> {
        let outcome = py.detach(|| self.agent.backward(&self.context, retain_graph, |pass| graph(pass, roots)));
        take_interruption().map_or_else(|| outcome.or_raise(py), Err)
    }

    /// The tensors that this worker sent, and on which these received ones depend. It may ask other workers.
    fn trace(&self, py: Python<'_>, edges: Vec<PyEdge>) -> PyResult<Vec<PyEdge>> {
        let sent = py.detach(|| self.agent.trace(&self.context, from_py_edges(edges), |pass| graph(pass, Vec::new())));
        take_interruption().map_or_else(|| Ok(to_py_edges(&sent.or_raise(py)?)), Err)
    }

    /// The nearest of those for one received tensor, if its reply has told of all the way.
    fn recall(&self, message: Stamp, slot: u32) -> Option<Vec<PyEdge>> {
        let sent = self.context.lineage.lock().sent_by(self.agent.id(), Edge { message: from_stamp(message), slot });
        Some(to_py_edges(&sent?))
    }
}

/// The routing of one backward pass on this worker.
#[pyclass(frozen, name = "Pass", module = "farcall._native")]
pub struct PyPass(Arc<Pass>);

#[pymethods]
impl PyPass {
    #[getter]
    fn context(&self) -> PyContext {
        PyContext::new(self.0.agent(), self.0.context())
    }

    /// How long any one wait may take, in seconds.
    #[getter]
    fn timeout(&self) -> Option<f64> {
        self.0.agent().timeout().map(|timeout| timeout.as_secs_f64())
    }

    /// The slots of a received message whose gradients its sender waits for.
    fn owed(&self, message: Stamp) -> Vec<u32> {
        self.0.owed(from_stamp(message))
    }

    /// Returns a message's gradients to its sender.
    fn send(&self, message: Stamp, was_reply: bool, gradients: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, agent, message) = (gradients.py(), self.0.agent(), from_stamp(message));
        let direction = if was_reply { Direction::Request } else { Direction::Reply };
        let to = Recipient::new(agent, message.sender, agent.timeout());
        let encoded =
            Encoder { to, format: Format::Pickle, direction, scope: None, subject: None, is_unrecorded: false }
                .encode(gradients)?;
        let outgoing = encoded.outgoing(py)?;
        py.detach(|| self.0.send(message, direction, outgoing)).map_err(|error| self.failed(py, error))
    }

    /// Opens one of the `reach` newest gates that are shut. Gives its position among them, and its gradients.
    fn receive<'py>(&self, py: Python<'py>, reach: usize) -> PyResult<(usize, Bound<'py, PyAny>)> {
        let (position, gradients) = py.detach(|| self.0.receive(reach)).map_err(|error| self.failed(py, error))?;
        Ok((position, decode(py, self.0.agent(), gradients)?.value))
    }
}

impl PyPass {
    /// A loss is recorded as such before it becomes an exception in the engine, so that the leader raises it as one.
    fn failed(&self, py: Python<'_>, error: Error) -> PyErr {
        if matches!(error, Error::Lost { .. }) {
            self.0.fail(error.clone().into());
        }
        exception(py, error)
    }
}

struct PyGraph {
    pass: Arc<Pass>,
    share: Py<PyAny>,
}

fn fault(py: Python<'_>, pass: &Pass, error: PyErr) -> Fault {
    let card = pass.agent().card();
    let traceback = error.traceback(py).and_then(|traceback| traceback.format().ok()).unwrap_or_default();
    let (said, quoted) = (text_of(py, &error), quote(py, &error));
    let text = format!("Error on Node {}: {said}\n\nRaised on {}:\n{traceback}{quoted}", card.id.rank, card.name);
    let kind = if is_memory_error(py, &error) { FaultKind::Memory } else { FaultKind::Handler };
    if !error.is_instance_of::<PyException>(py) && crate::interpreter::is_main_thread() {
        interrupt_with(error);
    }
    pass.failure().cloned().unwrap_or_else(|| Fault::new(kind, text))
}

pub fn graph(pass: &Arc<Pass>, roots: Vec<Py<PyAny>>) -> Result<Arc<dyn Graph>, Fault> {
    attach(|py| match hooks(py).graph.call1(py, (PyPass(pass.clone()), roots)) {
        Ok(share) => Ok(Arc::new(PyGraph { pass: pass.clone(), share }) as Arc<dyn Graph>),
        Err(error) => Err(fault(py, pass, error)),
    })
}

impl Graph for PyGraph {
    fn walk(&self, edges: &[Edge]) -> Result<Vec<Edge>, Fault> {
        attach(|py| {
            let reached = self.share.call_method1(py, intern!(py, "walk"), (to_py_edges(edges),));
            let reached = reached.and_then(|reached| reached.extract(py));
            reached.map(from_py_edges).map_err(|error| fault(py, &self.pass, error))
        })
    }

    fn run(&self, gates: &[MessageId], orders: Orders) -> Result<(), Fault> {
        let gates: Vec<_> = gates.iter().copied().map(to_stamp).collect();
        attach(|py| {
            self.share
                .call_method1(py, intern!(py, "run"), (gates, orders.retain_graph, orders.branches))
                .map(drop)
                .map_err(|error| fault(py, &self.pass, error))
        })
    }
}
