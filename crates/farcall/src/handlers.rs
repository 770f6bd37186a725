//! The callee's side: the functions of a worker, as the agent's runtime.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use farcall_agent::{Incoming, Outgoing, Request, Responder, Runtime, Value};
use farcall_proto::WorkerId;
use farcall_proto::envelope::{Fault, FaultKind, Format, Op};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::arguments::List;
use crate::codec::{Codec, MessagePack};
use crate::error::{abridged, describe};
use crate::message::{Encoded, Received};
use crate::rref::Kept;
use crate::{BoxError, Error, Member, Parameters, Worker};

/// Names listed in the error for an unknown one.
const MOST_LISTED: usize = 32;

/// What a function knows of the call that it serves.
///
/// ```
/// # use farcall::{Worker, backend::Native};
/// # let folder = tempfile::tempdir()?;
/// # let backend = || Native::directory(folder.path()).listen("127.0.0.1");
/// let server = Worker::builder("server", 0)
///     .function("greet", |context, ()| {
///         let title: String = context.worker().call(&context.caller(), "title", ())?;
///         Ok(format!("hello, {title} {}", context.caller().name()))
///     })
///     .join(backend())?;
/// let client = Worker::builder("client", 1).function("title", |_, ()| Ok("dear")).join(backend())?;
///
/// assert_eq!(client.call::<String>("server", "greet", ())?, "hello, dear client");
/// # Ok::<(), farcall::BoxError>(())
/// ```
pub struct Context<C = MessagePack> {
    worker: Worker<C>,
    caller: WorkerId,
}

impl<C: Codec> Context<C> {
    /// The worker that runs the function. While a function waits for a call of its own, another may run.
    pub fn worker(&self) -> &Worker<C> {
        &self.worker
    }

    /// The worker that made the call.
    pub fn caller(&self) -> Member {
        Member(self.worker.agent.card_of(self.caller).expect("a worker introduces itself before it calls"))
    }
}

enum Answer {
    Reply(Encoded),
    Keep(Value),
}

/// A fault whose text is still to be prefixed with the function and the worker.
type Failure = (FaultKind, String);

type Function = Box<dyn Fn(Received, &mut Responder) -> Result<Answer, Failure> + Send + Sync>;

pub(crate) struct Handlers<C> {
    functions: FxHashMap<String, Function>,
    codec: PhantomData<fn() -> C>,
}

impl<C: Codec> Handlers<C> {
    pub fn new() -> Self {
        Self { functions: FxHashMap::default(), codec: PhantomData }
    }

    /// Returns whether the name was free.
    pub fn add<P: Parameters, R: Serialize + Send + Sync + 'static>(
        &mut self,
        name: &str,
        function: impl Fn(&Context<C>, P) -> Result<R, BoxError> + Send + Sync + 'static,
    ) -> bool {
        let run = move |message: Received, responder: &mut Responder| {
            let List(arguments) = message.decode::<C, _>().map_err(bad_arguments)?;
            let context = Context { worker: Worker::new(responder.agent().clone()), caller: responder.origin().0 };
            responder.started();
            let result = function(&context, arguments)
                .map_err(|error| (FaultKind::Handler, format!("failed: {}", describe(&*error))))?;
            match responder.creates() {
                true => Ok(Answer::Keep(Kept::value::<C, R>(result))),
                false => Encoded::new::<C>(&result).map(Answer::Reply).map_err(bad_result),
            }
        };
        self.functions.insert(name.to_owned(), Box::new(run)).is_none()
    }

    fn answer(&self, op: &Op, name: &str, message: Incoming, responder: &mut Responder) -> Result<Answer, Failure> {
        let open = |message| Received::new(message).map_err(bad_arguments);
        match op {
            _ if message.format != Format::Packed => {
                let why = "cannot run: the request is a pickle, which a Rust worker never reads. Name the function with a string";
                Err((FaultKind::Arguments, why.to_owned()))
            }
            Op::Call | Op::Create => self.functions.get(name).ok_or_else(|| self.unknown())?(open(message)?, responder),
            _ => Err((FaultKind::UnknownFunction, "cannot run: a Rust worker offers only its named functions".into())),
        }
    }

    fn unknown(&self) -> Failure {
        let mut names: Vec<&String> = self.functions.keys().collect();
        names.sort_unstable();
        let more = if names.len() > MOST_LISTED { " and more" } else { "" };
        names.truncate(MOST_LISTED);
        (FaultKind::UnknownFunction, format!("is an unknown function. That worker offers {names:?}{more}"))
    }
}

fn bad_arguments(why: Error) -> Failure {
    let kind = if matches!(why, Error::Memory(_)) { FaultKind::Memory } else { FaultKind::Arguments };
    (kind, format!("cannot take its arguments: {why}"))
}

fn bad_result(why: Error) -> Failure {
    let kind = if matches!(why, Error::Memory(_)) { FaultKind::Memory } else { FaultKind::Agent };
    (kind, format!("cannot send its result: {why}"))
}

fn panicked(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    (FaultKind::Handler, format!("panicked: {}", abridged(text.unwrap_or("the payload is not text"))))
}

impl<C: Codec> Runtime for Handlers<C> {
    fn serve(&self, request: Request) {
        let (op, name, message, mut responder) = request.open();
        let fetched = match (op == Op::Fetch).then(|| message.refs[0].await_value(None)) {
            Some(Err(error)) => return responder.fail(error.into(), Outgoing::default()),
            fetched => fetched.and_then(Result::ok).map(Kept::of),
        };
        let work = || match fetched {
            Some(kept) => kept.encode().map(Answer::Reply).map_err(bad_result),
            None => self.answer(&op, &name, message, &mut responder),
        };
        match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| Err(panicked(payload))) {
            Ok(Answer::Reply(result)) => responder.reply(result.outgoing()),
            Ok(Answer::Keep(value)) => responder.keep(value),
            Err((kind, what)) => {
                let fault = Fault::new(kind, format!("{name:?} on {} {what}", responder.agent().card().name));
                responder.fail(fault, Outgoing { format: Format::Packed, ..Outgoing::default() });
            }
        }
    }
}
