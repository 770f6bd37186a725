//! Makes the items of a plain iterator, and hands an asynchronous one to the event loop.

use farcall_agent::{Generator, Outgoing, Responder, Step, pause};
use farcall_proto::envelope::FaultKind;
use pyo3::exceptions::PyStopIteration;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use super::{Answer, clean_up, report};
use crate::autograd::{self, PyContext};
use crate::errors::OrRaise;
use crate::hooks::hooks;
use crate::log::flush_stranded;
use crate::profiler::{Range, title};
use crate::values::Encoded;

/// An iterator, and all that its code has set. That follows it from thread to thread.
struct Iterating {
    answer: Answer,
    iterator: Py<PyAny>,
    variables: Py<PyAny>,
    /// Set while it is paused.
    state: Option<ThreadState>,
}

/// What has been taken from a thread, which is then as a new one.
struct ThreadState {
    context: Option<PyContext>,
    /// Puts torch's part back.
    restore: Py<PyAny>,
}

impl ThreadState {
    fn set_aside(py: Python<'_>) -> PyResult<Self> {
        let state = Self { context: autograd::current_context(), restore: hooks(py).set_state_aside.call0(py)? };
        autograd::set_current_context(None);
        Ok(state)
    }

    /// Gives it to the calling thread.
    fn restore(self, py: Python<'_>) {
        autograd::set_current_context(self.context.as_ref());
        report(py, self.restore.call0(py));
    }
}

impl Answer {
    /// Streams the items of what a function has returned, with the context variables in which that ran.
    pub fn stream(self, source: &Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) {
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

    /// Goes on in the pool, with an iterator that a coroutine has returned.
    pub fn iterate_in_pool(self, iterator: Bound<'_, PyAny>, variables: &Bound<'_, PyAny>) {
        let py = iterator.py();
        Iterating::new(self, iterator, variables).pause(py);
    }

    /// `None` if the stream has closed while the item was made, so that there may be nobody to encode it for.
    pub fn encode_item(&mut self, item: &Bound<'_, PyAny>) -> PyResult<Option<Encoded>> {
        if self.responder.is_stream_closed() {
            return Ok(None);
        }
        // Nothing would ever free what is recorded in a context that has ended.
        let agent = self.responder.agent();
        self.scope.take_if(|(context, _)| !context.is_orphan() && agent.context(context.id().number).is_err());
        self.encode(item).map(Some)
    }

    pub fn send_item(&self, py: Python<'_>, message: Outgoing<'_>) -> PyResult<()> {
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
        Box::new(Self { answer, iterator, variables, state: None })
    }

    fn run(mut self: Box<Self>, py: Python<'_>) {
        loop {
            match self.answer.responder.next_step() {
                Step::Make => match self.make_item(py) {
                    Ok(true) => {}
                    Ok(false) => return self.answer.end_stream(py),
                    Err(failure) => return self.wind_up(py, Some(failure)),
                },
                Step::Pause => return self.pause(py),
                Step::Close => return self.wind_up(py, None),
            }
        }
    }

    fn pause(mut self: Box<Self>, py: Python<'_>) {
        match ThreadState::set_aside(py) {
            Ok(state) => {
                self.state = Some(state);
                pause(self);
            }
            Err(error) => self.wind_up(py, Some((error, FaultKind::Agent))),
        }
    }

    fn wind_up(self, py: Python<'_>, failure: Option<(PyErr, FaultKind)>) {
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
            Err(error) if error.is_instance_of::<PyStopIteration>(py) => return Ok(false),
            Err(error) => return Err((error, FaultKind::Handler)),
        };
        self.send(&item).map_err(|error| (error, FaultKind::Agent))?;
        Ok(true)
    }

    fn send(&mut self, item: &Bound<'_, PyAny>) -> PyResult<()> {
        let Some(encoded) = self.answer.encode_item(item)? else { return Ok(()) };
        self.answer.send_item(item.py(), encoded.outgoing(item.py())?)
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
            // Once the agent has stopped this may be one of the program's threads, whose state must come back.
            let outer = agent.is_stopped().then(|| ThreadState::set_aside(py));
            report(py, hooks(py).set_up_thread_pools.call0(py));
            if let Some(state) = self.state.take() {
                state.restore(py);
            }
            self.run(py);
            drop(range);
            clean_up(py);
            if let Some(outer) = outer {
                report(py, outer.map(|outer| outer.restore(py)));
            }
            report(py, flush_stranded(py));
        });
    }
}
