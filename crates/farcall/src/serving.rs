//! The callee's side: the functions of a worker, as the agent's runtime.

mod answer;
mod function;
mod tasks;
mod writing;

use std::sync::Arc;

use farcall_agent::{Incoming, Outgoing, Request, Runtime};
use farcall_proto::WorkerId;
use farcall_proto::envelope::{FaultKind, Format, Op};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use crate::joining;
use crate::message::Received;
use crate::rref::Kept;
use answer::{Answer, Duty, Trouble};
use function::Begun;
pub(crate) use function::Function;
pub(crate) use tasks::Spawner;
use tasks::Tasks;

/// Names listed in the error for an unknown one.
const MOST_LISTED: usize = 32;

pub(crate) type Functions = FxHashMap<String, Arc<Function>>;

pub(crate) struct Server {
    /// Emptied when the worker has stopped. What they capture may hold the worker, so nothing else would drop them.
    functions: RwLock<Functions>,
    tasks: Arc<Tasks>,
}

impl Server {
    pub fn new(functions: Functions, spawner: Option<Spawner>) -> Self {
        Self { functions: RwLock::new(functions), tasks: Tasks::new(spawner) }
    }

    /// The function is let go of before the call is answered, and so before a shutdown can end.
    fn begin(&self, op: &Op, message: Incoming, duty: &mut Duty) -> Result<Begun, Trouble> {
        if message.format != Format::Packed {
            let why = "the request is a pickle, which a Rust worker never reads. Name the function with a string";
            return Err(Trouble::cannot_run(FaultKind::Arguments, why));
        }
        if !matches!(op, Op::Call | Op::Create | Op::Stream) {
            return Err(Trouble::cannot_run(
                FaultKind::UnknownFunction,
                "a Rust worker offers only its named functions",
            ));
        }
        let function = self.functions.read().get(duty.function.as_str()).cloned();
        let function = function.ok_or_else(|| self.unknown())?;
        if function.streams != op.streams() {
            let why =
                if function.streams { "it gives a stream. Read it as one" } else { "it gives no stream. Call it" };
            return Err(Trouble::cannot_run(FaultKind::UnknownFunction, why));
        }
        if function.is_async {
            self.tasks.check_room()?;
        }
        (function.begin)(Received::new(message).map_err(Trouble::bad_arguments)?, &mut duty.responder)
    }

    fn unknown(&self) -> Trouble {
        let functions = self.functions.read();
        let mut names: Vec<&String> = functions.keys().collect();
        names.sort_unstable();
        let more = if names.len() > MOST_LISTED { " and more" } else { "" };
        names.truncate(MOST_LISTED);
        Trouble::new(FaultKind::UnknownFunction, format!("is an unknown function. That worker offers {names:?}{more}"))
    }
}

fn serve_fetch(message: Incoming, duty: Duty) {
    let kept = match message.refs[0].await_value(None) {
        Ok(value) => Kept::of(value),
        Err(error) => return duty.responder.fail(error.into(), Outgoing::default()),
    };
    let outcome = answer::guard(&duty.span, || kept.encode().map(Answer::Reply).map_err(Trouble::bad_result));
    duty.answer(outcome);
}

impl Runtime for Server {
    fn serve(&self, request: Request) {
        let (op, function, message, responder) = request.open();
        let mut duty = Duty::new(responder, function);
        if op == Op::Fetch {
            return serve_fetch(message, duty);
        }
        match answer::guard(&duty.span.clone(), || self.begin(&op, message, &mut duty)) {
            Ok(Begun::Answered(answer)) => duty.answer(Ok(answer)),
            Ok(Begun::Future(future)) => self.tasks.answer_later(duty, future),
            Ok(Begun::Items(items)) => writing::write(duty, items),
            Ok(Begun::AsyncItems(items)) => writing::write_later(&self.tasks, duty, items),
            Err(trouble) => duty.answer(Err(trouble)),
        }
    }

    fn release(&self) {
        let functions = std::mem::take(&mut *self.functions.write());
        self.tasks.drop_all();
        drop(functions);
    }

    fn is_interruptible(&self) -> bool {
        joining::can_be_abandoned()
    }

    fn interrupted(&self) -> bool {
        joining::is_abandoned()
    }

    fn cancel(&self, caller: WorkerId, call: u64) {
        self.tasks.cancel((caller, call));
    }
}
