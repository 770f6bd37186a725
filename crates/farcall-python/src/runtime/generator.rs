//! Makes a stream's items: here for an iterator, and on the event loop for an asynchronous one.

use farcall_agent::{Generator, Outgoing, Responder, Step, pause};
use farcall_proto::envelope::FaultKind;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use super::{Answer, PyResponder, clean_up, has_thread_state, report, would_hold_event_loop};
use crate::autograd::{self, PyContext};
use crate::errors::{OrRaise, explain_shortage};
use crate::hooks::hooks;
use crate::interpreter::ExitGuard;
use crate::log::flush_stranded;
use crate::profiler::{Range, title};
use crate::values::{Encoded, copy_message};

/// An iterator, and all that its code has set. That follows it from thread to thread.
struct Iterating {
    answer: Answer,
    iterator: Py<PyAny>,
    variables: Py<PyAny>,
    /// These two are set while it is paused: its autograd context, and what puts torch's state back.
    context: Option<PyContext>,
    restore: Option<Py<PyAny>>,
}

impl Answer {
    /// Streams the items of what a function has returned, with the context variables in which that ran.
    pub(super) fn stream(self, source: &Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) {
        let py = source.py();
        let found = variables.call_method1(intern!(py, "run"), (&hooks(py).iterator_of, source, &*self.function));
        match found {
            Ok(iterator) if iterator.is_instance_of::<PyIterator>() => {
                Iterating::new(self, iterator, variables).run(py)
            }
            Ok(asynchronous) => report(py, self.answer_later(&hooks(py).stream_later, &asynchronous, variables)),
            Err(error) => self.raise(py, error, FaultKind::Handler),
        }
    }

    fn encode_item(&mut self, item: &Bound<'_, PyAny>) -> PyResult<Encoded> {
        // Nothing would ever free what is recorded in a context that has ended.
        let agent = self.responder.agent();
        self.scope.take_if(|(context, _)| !context.is_orphan() && agent.context(context.id().number).is_err());
        self.encode(item)
    }

    fn send_item(&self, py: Python<'_>, message: Outgoing<'_>) -> PyResult<()> {
        let responder = &self.responder;
        let is_quick = responder.agent().is_quick(responder.origin().0, &message);
        if is_quick { responder.send_item(message) } else { py.detach(|| responder.send_item(message)) }.or_raise(py)
    }

    fn end_stream(self, py: Python<'_>) {
        py.detach(|| self.responder.reply(Outgoing::default()));
    }
}

impl Iterating {
    fn new(answer: Answer, iterator: Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) -> Box<Self> {
        let (iterator, variables) = (iterator.unbind(), variables.clone().unbind());
        Box::new(Self { answer, iterator, variables, context: None, restore: None })
    }

    fn run(mut self: Box<Self>, py: Python<'_>) {
        let failure = loop {
            match self.answer.responder.next_step() {
                Step::Make => match self.make_item(py) {
                    Ok(true) => {}
                    Ok(false) => return self.answer.end_stream(py),
                    Err(failure) => break Some(failure),
                },
                Step::Pause => match self.set_state_aside(py) {
                    Ok(()) => return pause(self),
                    Err(error) => break Some((error, FaultKind::Agent)),
                },
                Step::Close => break None,
            }
        };
        let closed = self.call(py, &hooks(py).close_iterator);
        match failure.or(closed.err().map(|error| (error, FaultKind::Handler))) {
            Some((error, kind)) => self.answer.raise(py, error, kind),
            None => self.answer.end_stream(py),
        }
    }

    fn call<'py>(&self, py: Python<'py>, function: &Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.variables.bind(py).call_method1(intern!(py, "run"), (function, &self.iterator))
    }

    /// Returns whether there was one.
    fn make_item(&mut self, py: Python<'_>) -> Result<bool, (PyErr, FaultKind)> {
        let item = match self.call(py, &hooks(py).next) {
            Ok(item) => item,
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyStopIteration>(py) => return Ok(false),
            Err(error) => return Err((error, FaultKind::Handler)),
        };
        let encoded = self.answer.encode_item(&item);
        let sent = encoded.and_then(|encoded| self.answer.send_item(py, encoded.outgoing(py)?));
        sent.map(|()| true).map_err(|error| (error, FaultKind::Agent))
    }

    fn set_state_aside(&mut self, py: Python<'_>) -> PyResult<()> {
        self.context = autograd::current_context();
        if has_thread_state(py) {
            self.restore = Some(hooks(py).set_state_aside.call0(py)?);
        }
        Ok(())
    }
}

impl Generator for Iterating {
    fn responder(&mut self) -> &mut Responder {
        &mut self.answer.responder
    }

    fn is_async(&self) -> bool {
        false
    }

    fn resume(mut self: Box<Self>) {
        Python::attach(|py| {
            let (agent, reader) = (self.answer.responder.agent(), self.answer.responder.origin().0);
            let range = Range::open(py, || title(agent, "serve", &self.answer.function, reader, agent.id()));
            report(py, hooks(py).set_up_thread_pools.call0(py));
            autograd::set_current_context(self.context.take().as_ref());
            if let Some(restore) = self.restore.take() {
                report(py, restore.call0(py));
            }
            self.run(py);
            drop(range);
            clean_up(py);
            report(py, flush_stranded(py));
        });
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

/// What the event loop's task does with a stream's call.
impl PyResponder {
    pub(super) fn step(&self) -> PyResult<&'static str> {
        let answer = self.take()?;
        let step = answer.responder.next_step();
        self.put(answer);
        Ok(match step {
            Step::Make => "make",
            Step::Pause => "pause",
            Step::Close => "close",
        })
    }

    pub(super) fn pause_until(this: Bound<'_, Self>, wake: Py<PyAny>) -> PyResult<()> {
        pause(Box::new(Waking { answer: this.get().take()?, responder: this.unbind(), wake }));
        Ok(())
    }

    pub(super) fn send_from_loop(this: &Bound<'_, Self>, item: &Bound<'_, PyAny>, wake: Py<PyAny>) -> PyResult<bool> {
        let (py, _guard, mut answer) = (item.py(), ExitGuard::new(), this.get().take()?);
        let agent = answer.responder.agent().clone();
        let send_or_copy = |answer: &mut Answer| {
            let encoded = answer.encode_item(item)?;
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

    /// Goes on in the pool, with an iterator that a coroutine has returned.
    pub(super) fn iterate_in_pool(&self, iterator: Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut iterating = Iterating::new(self.take()?, iterator, variables);
        iterating.set_state_aside(variables.py())?;
        pause(iterating);
        Ok(())
    }
}
