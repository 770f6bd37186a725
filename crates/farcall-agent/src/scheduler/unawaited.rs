//! Tasks that no shutdown waits for. It would wait for plain ones, and so for an endless stream.

use std::sync::Arc;
use std::time::Instant;

use farcall_proto::envelope::Fault;

use super::{Class, Job, Lane, Scheduler, Work};
use crate::status::Activity;

struct Unawaited {
    scheduler: Arc<Scheduler>,
    activity: Activity<Instant>,
    task: Option<Box<dyn FnOnce() + Send>>,
}

impl Scheduler {
    /// As [`spawn`](Self::spawn), for a task that is part of `activity`.
    pub fn spawn_unawaited(&self, activity: Activity<Instant>, task: impl FnOnce() + Send + 'static) {
        let work = Unawaited { scheduler: self.handle(), activity, task: Some(Box::new(task)) };
        self.submit(Some(Lane::Tasks), Job::Request(Box::new(work)));
    }
}

impl Work for Unawaited {
    fn class(&self) -> Class {
        Class::Service
    }

    fn activity(&self) -> Activity<Instant> {
        self.activity.clone()
    }

    fn is_awaited(&self) -> bool {
        false
    }

    fn run(mut self: Box<Self>, lane: Option<Lane>) {
        if let Some(lane) = lane {
            self.scheduler.open_lane(lane);
        }
        if let Some(task) = self.task.take() {
            task();
        }
    }

    fn refuse(self: Box<Self>, _: Fault) {}
}

/// A scheduler that stops drops its jobs, and the task must still learn of the end.
impl Drop for Unawaited {
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            self.scheduler.spawn(task);
        }
    }
}
