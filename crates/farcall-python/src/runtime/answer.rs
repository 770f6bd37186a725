//! Turns a function's result or exception into the reply.

use compact_str::CompactString;
use farcall_agent::{Direction, Incoming, Outgoing, Responder};
use farcall_proto::envelope::{Fault, FaultKind, Format};
use pyo3::prelude::*;

use super::clean_up;
use crate::errors::{Failure, explain_shortage, is_memory_error};
use crate::hooks::hooks;
use crate::kept::Kept;
use crate::values::{Autocast, Encoded, Encoder, Recipient, Scope, copy_message, overriding};

/// A call that has not been answered, and how its answer must be encoded.
pub struct Answer {
    pub responder: Responder,
    pub function: CompactString,
    pub format: Format,
    pub scope: Scope,
    pub autocast: Option<Autocast>,
    /// Whether the result comes of arguments that need a gradient, and that no context has recorded.
    pub is_unrecorded: bool,
}

impl Answer {
    pub fn new(responder: Responder, function: CompactString, request: &Incoming) -> Self {
        let is_unrecorded = request.context.is_none() && request.tensors.iter().any(|tensor| tensor.requires_grad);
        let (format, scope) = (request.format, request.context.clone());
        Self { responder, function, format, scope, autocast: None, is_unrecorded }
    }

    /// Answers a question, to which no is a fault.
    pub fn say_whether(self, py: Python<'_>, yes: bool) {
        py.detach(|| match yes {
            true => self.responder.reply(Outgoing::default()),
            false => self.responder.fail(Fault::new(FaultKind::UnknownFunction, ""), Outgoing::default()),
        });
    }

    fn caller(&self) -> Recipient<'_> {
        let agent = self.responder.agent();
        Recipient::new(agent, self.responder.origin().0, None)
    }

    pub fn succeed(self, result: &Bound<'_, PyAny>) {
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

    pub fn encode(&self, result: &Bound<'_, PyAny>) -> PyResult<Encoded> {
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

    pub fn raise(self, py: Python<'_>, error: PyErr, kind: FaultKind) {
        // What the function itself raises is its own failure, even a nested call's lack of memory.
        let kind = if kind != FaultKind::Handler && is_memory_error(py, &error) { FaultKind::Memory } else { kind };
        let worker = &self.responder.agent().card().name;
        let failure = self.caller().addressing(|| Failure::of(py, error, kind, worker, &self.function));
        self.fail(py, failure);
    }

    pub fn fail(self, py: Python<'_>, failure: Failure) {
        if self.responder.creates() {
            return self.responder.keep(Kept::failure(failure));
        }
        let body = if self.format == Format::Pickle { failure.pickle(py) } else { &[] };
        let detail = Outgoing { format: self.format, body: body.into(), ..Outgoing::default() };
        py.detach(|| self.responder.fail(failure.fault.clone(), detail));
    }
}

pub fn would_hold_event_loop(py: Python<'_>, message: &Outgoing<'_>) -> bool {
    let is_on_loop = || hooks(py).running_loop.call0(py).is_ok_and(|running| !running.is_none(py));
    message.blocks.iter().any(|(_, device, _)| device.kind == "cuda") && is_on_loop()
}
