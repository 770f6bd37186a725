//! Turns a function's result, error or panic into the answer to its call.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;

use compact_str::CompactString;
use farcall_agent::{Outgoing, Responder, Value};
use farcall_proto::envelope::{Fault, FaultKind, Format};
use serde::Serialize;
use tracing::Span;

use crate::codec::Codec;
use crate::error::{PANICKED, abridged, describe, fault_text};
use crate::failure::code_in;
use crate::message::Encoded;
use crate::rref::Kept;
use crate::{BoxError, Error};

pub(super) enum Answer {
    Reply(Encoded),
    Keep(Value),
    EndOfStream,
}

impl Answer {
    /// `is_kept` says that the call creates a value.
    pub fn new<C: Codec, R: Serialize + Send + Sync + 'static>(result: R, is_kept: bool) -> Result<Self, Trouble> {
        match is_kept {
            true => Ok(Self::Keep(Kept::value::<C, R>(result))),
            false => Encoded::new::<C>(&result).map(Self::Reply).map_err(Trouble::bad_result),
        }
    }
}

/// A fault whose text is still to be prefixed with the function and the worker.
pub(super) struct Trouble(pub Fault);

impl Trouble {
    pub fn new(kind: FaultKind, what: String) -> Self {
        Self(Fault::new(kind, what))
    }

    pub fn cannot_run(kind: FaultKind, why: &str) -> Self {
        Self::new(kind, format!("cannot run: {why}"))
    }

    pub fn bad_arguments(why: Error) -> Self {
        let kind = if matches!(why, Error::Memory(_)) { FaultKind::Memory } else { FaultKind::Arguments };
        Self::new(kind, format!("cannot take its arguments: {why}"))
    }

    pub fn bad_result(why: Error) -> Self {
        let kind = if matches!(why, Error::Memory(_)) { FaultKind::Memory } else { FaultKind::Agent };
        Self::new(kind, format!("cannot send its result: {why}"))
    }

    pub fn failed(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        let fault = Fault::new(FaultKind::Handler, format!("failed: {}", describe(&*error)));
        Self(Fault { given_code: code_in(&*error), ..fault })
    }

    fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Self::new(FaultKind::Panic, format!("{PANICKED}{}", abridged(text.unwrap_or("the payload is not text"))))
    }
}

/// Runs the user's code within its call's span, and catches a panic.
pub(super) fn guard<T>(span: &Span, work: impl FnOnce() -> Result<T, Trouble>) -> Result<T, Trouble> {
    span.in_scope(|| catch_unwind(AssertUnwindSafe(work))).unwrap_or_else(|payload| Err(Trouble::panicked(payload)))
}

/// A call that has not been answered.
pub(super) struct Duty {
    pub responder: Responder,
    pub function: CompactString,
    pub span: Span,
}

impl Duty {
    pub fn new(responder: Responder, function: CompactString) -> Self {
        let span = tracing::info_span!(
            target: "farcall",
            "call",
            function = function.as_str(),
            caller = responder.served().caller().name.as_str(),
            worker = responder.agent().card().name.as_str(),
        );
        Self { responder, function, span }
    }

    /// As [`guard`], for one poll on an executor.
    pub fn guard_poll<T>(&mut self, poll: impl FnOnce() -> Poll<Result<T, Trouble>>) -> Poll<Result<T, Trouble>> {
        // An asynchronous function has its place in the order of its caller's calls only once the executor has it.
        self.responder.started();
        let guarded = self.responder.served().on_executor().enter(|| guard(&self.span, || Ok(poll())));
        guarded.unwrap_or_else(|trouble| Poll::Ready(Err(trouble)))
    }

    pub fn answer(self, outcome: Result<Answer, Trouble>) {
        let nothing = || Outgoing { format: Format::Packed, ..Outgoing::default() };
        match outcome {
            Ok(Answer::Reply(result)) => self.responder.reply(result.into_outgoing()),
            Ok(Answer::Keep(value)) => self.responder.keep(value),
            Ok(Answer::EndOfStream) => self.responder.reply(nothing()),
            Err(Trouble(mut fault)) => {
                fault.message = fault_text(&self.function, &self.responder.agent().card().name, &fault.message);
                // As a field, a caller's text is escaped in the log.
                let (code, error) = (fault.code(), fault.message.as_str());
                tracing::warn!(target: "farcall", parent: &self.span, code, error, "a call has failed");
                self.responder.fail(fault, nothing());
            }
        }
    }
}
