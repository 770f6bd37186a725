//! A call in Python's hands: one that a future or the event loop answers, or whose items the event loop makes.

use farcall_agent::{Generator, Responder, Step, pause};
use farcall_proto::envelope::FaultKind;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;

use super::answer::{Answer, would_hold_event_loop};
use super::{PyCall, clean_up, report};
use crate::errors::{RpcError, explain_shortage};
use crate::hooks::hooks;
use crate::interpreter::ExitGuard;
use crate::values::copy_message;

impl Answer {
    /// Leaves the call to `hook(promised, responder)`. A task that it starts inherits the function's `variables`.
    pub fn answer_later(
        self,
        hook: &Py<PyAny>,
        promised: &Bound<'_, PyAny>,
        variables: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let py = promised.py();
        let responder = Bound::new(py, PyResponder(Mutex::new(Some(self))))?;
        variables.call_method1(intern!(py, "run"), (hook, promised, &responder))?;
        if let Some(answer) = responder.get().0.lock().as_mut() {
            answer.responder.started();
        }
        Ok(())
    }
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

    /// The call, for a function on the event loop.
    #[getter]
    fn call(&self) -> Option<PyCall> {
        self.0.lock().as_ref().map(|answer| PyCall(answer.responder.served().on_executor()))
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
        let answer = self.take()?;
        let step = answer.responder.next_step();
        self.put(answer);
        Ok(match step {
            Step::Make => "make",
            Step::Pause => "pause",
            Step::Close => "close",
        })
    }

    /// Sends an item of a stream. Returns false if the pool goes on with that, and will call `wake(error)`.
    fn send_item(this: &Bound<'_, Self>, item: &Bound<'_, PyAny>, wake: Py<PyAny>) -> PyResult<bool> {
        let (py, _guard, mut answer) = (item.py(), ExitGuard::new(), this.get().take()?);
        let agent = answer.responder.agent().clone();
        let send_or_copy = |answer: &mut Answer| {
            let Some(encoded) = answer.encode_item(item)? else { return Ok(None) };
            let message = encoded.outgoing(py)?;
            if !would_hold_event_loop(py, &message) {
                return answer.send_item(py, message).map(|()| None);
            }
            let copy = copy_message(py, &message, agent.pool());
            let copy = copy.map_err(|error| explain_shortage(py, error, &agent.card().name, "copy an item"))?;
            Ok(Some((copy, hooks(py).carry_streams.call0(py)?)))
        };
        let (message, take_streams) = match send_or_copy(&mut answer) {
            Ok(Some(copied)) => copied,
            sent => {
                this.get().put(answer);
                return sent.map(|_| true);
            }
        };
        let waking = Waking { answer, responder: this.clone().unbind(), wake };
        agent.spawn_waiting(move || {
            Python::attach(|py| {
                let sent = take_streams.call0(py).and_then(|_| waking.answer.send_item(py, message));
                clean_up(py);
                waking.wake(py, sent.err());
            });
        });
        Ok(false)
    }

    /// Gives up the stream's turn. `wake(None)` is called when there is another step.
    fn pause(this: Bound<'_, Self>, wake: Py<PyAny>) -> PyResult<()> {
        pause(Box::new(Waking { answer: this.get().take()?, responder: this.unbind(), wake }));
        Ok(())
    }

    /// Leaves the stream to the pool, which takes its items from `iterator`.
    fn iterate(&self, iterator: Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) -> PyResult<()> {
        self.take().map(|answer| answer.iterate_in_pool(iterator, variables))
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

/// An asynchronous iterator that is paused. Resuming hands its call back to the task that drives it.
struct Waking {
    answer: Answer,
    responder: Py<PyResponder>,
    wake: Py<PyAny>,
}

impl Waking {
    fn wake(self, py: Python<'_>, error: Option<PyErr>) {
        self.responder.get().put(self.answer);
        report(py, self.wake.call1(py, (error.map(|error| error.into_value(py)),)));
    }
}

impl Generator for Waking {
    fn responder(&mut self) -> &mut Responder {
        &mut self.answer.responder
    }

    fn is_async(&self) -> bool {
        true
    }

    fn resume(self: Box<Self>) {
        Python::attach(|py| self.wake(py, None));
    }
}
