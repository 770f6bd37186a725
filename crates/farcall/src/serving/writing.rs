//! Makes and sends the items of a stream, for as long as its reader has room for them.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::ready;

use farcall_agent::{Generator, Responder, Step, pause};

use super::answer::{self, Answer, Duty, Trouble};
use super::function::{AsyncItems, Items};
use super::tasks::{Tasks, Work};
use crate::error::convert;
use crate::message::Encoded;

pub(super) fn write(duty: Duty, items: Items) {
    Box::new(Work { source: items, duty }).resume();
}

pub(super) fn write_later(tasks: &Arc<Tasks>, duty: Duty, items: AsyncItems) {
    Box::new(Paused { tasks: tasks.clone(), work: Work { source: items, duty } }).resume();
}

/// Breaks with the call's outcome at the stream's end.
fn send(duty: &Duty, made: Result<Option<Encoded>, Trouble>) -> ControlFlow<Result<Answer, Trouble>> {
    match made {
        Ok(Some(item)) if !duty.responder.is_stream_closed() => match duty.responder.send_item(item.into_outgoing()) {
            Ok(()) => Continue(()),
            Err(error) => Break(Err(Trouble::bad_result(convert(error)))),
        },
        Ok(_) => Break(Ok(Answer::EndOfStream)),
        Err(trouble) => Break(Err(trouble)),
    }
}

impl Generator for Work<Items> {
    fn responder(&mut self) -> &mut Responder {
        &mut self.duty.responder
    }

    fn is_async(&self) -> bool {
        false
    }

    fn resume(mut self: Box<Self>) {
        loop {
            let made = match self.duty.responder.next_step() {
                Step::Make => answer::guard(&self.duty.span, || self.source.next().transpose()),
                Step::Pause => return pause(self),
                Step::Close => Ok(None),
            };
            if let Break(outcome) = send(&self.duty, made) {
                return self.end(outcome);
            }
        }
    }
}

/// An asynchronous stream has a task only while it may make items.
struct Paused {
    tasks: Arc<Tasks>,
    work: Work<AsyncItems>,
}

impl Generator for Paused {
    fn responder(&mut self) -> &mut Responder {
        &mut self.work.duty.responder
    }

    fn is_async(&self) -> bool {
        true
    }

    fn resume(self: Box<Self>) {
        let Self { tasks, work } = *self;
        tasks.clone().spawn(work, |work| run(tasks, work));
    }
}

async fn run(tasks: Arc<Tasks>, mut work: Work<AsyncItems>) {
    loop {
        let Work { source, duty } = &mut work;
        let made = match duty.responder.next_step() {
            Step::Make => poll_fn(|waker| duty.guard_poll(|| ready!(source(waker)).transpose().into())).await,
            Step::Pause => return pause(Box::new(Paused { tasks, work })),
            Step::Close => Ok(None),
        };
        if let Break(outcome) = send(duty, made) {
            return work.end(outcome);
        }
    }
}
