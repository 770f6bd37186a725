//! The futures of asynchronous functions.
//!
//! The executor gets only a handle to each. The future itself lies here, so that a worker which stops can drop it even
//! if the executor never polls again.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use async_task::Runnable;
use farcall_proto::WorkerId;
use farcall_proto::envelope::FaultKind;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::answer::{self, Duty, Trouble};
use super::function::Later;
use crate::waking::Sleeper;

/// Asynchronous functions that may have started and not ended. They hold no thread, so nothing else would bound them.
const MOST_TASKS: usize = 65_536;

type Boxed = Pin<Box<dyn Future<Output = ()> + Send>>;
pub(crate) type Spawner = Box<dyn Fn(Boxed) + Send + Sync>;
type Origin = (WorkerId, u64);

pub(super) struct Tasks {
    /// Without one, farcall's own threads poll.
    spawner: Option<Spawner>,
    running: Mutex<FxHashMap<Origin, Arc<Task>>>,
}

struct Task {
    /// Locked while it is polled.
    future: Mutex<Option<Boxed>>,
    sleeper: Sleeper,
    is_cancelled: AtomicBool,
}

/// Ends the task when the executor drops it, whether or not it has finished.
struct Handle {
    tasks: Arc<Tasks>,
    origin: Origin,
    task: Arc<Task>,
}

/// What a task works on, and its call. They are dropped in this order, so no answer comes before the user's cleanup.
pub(super) struct Work<T> {
    pub source: T,
    pub duty: Duty,
}

impl<T> Work<T> {
    pub fn end(self, outcome: Result<answer::Answer, Trouble>) {
        let Self { source, duty } = self;
        let cleanup = answer::guard(&duty.span, || {
            drop(source);
            Ok(())
        });
        duty.answer(outcome.and_then(|answer| cleanup.map(|()| answer)));
    }
}

impl Tasks {
    pub fn new(spawner: Option<Spawner>) -> Arc<Self> {
        Arc::new(Self { spawner, running: Mutex::default() })
    }

    pub fn check_room(&self) -> Result<(), Trouble> {
        if self.running.lock().len() < MOST_TASKS {
            return Ok(());
        }
        Err(Trouble::cannot_run(FaultKind::Agent, &format!("{MOST_TASKS} asynchronous functions are running there")))
    }

    pub fn answer_later(self: &Arc<Self>, duty: Duty, future: Later) {
        self.spawn(Work { source: future, duty }, |mut work| async move {
            let outcome = poll_fn(|waker| work.duty.guard_poll(|| work.source.as_mut().poll(waker))).await;
            work.end(outcome);
        });
    }

    pub fn spawn<T, F>(self: &Arc<Self>, work: Work<T>, run: impl FnOnce(Work<T>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (call, function) = (work.duty.responder.served(), work.duty.function.clone());
        let agent = work.duty.responder.agent().clone();
        let future = Mutex::new(Some(Box::pin(run(work)) as Boxed));
        let task = Arc::new(Task { future, sleeper: Sleeper::default(), is_cancelled: AtomicBool::new(false) });
        let handle = Handle { tasks: self.clone(), origin: call.origin(), task: task.clone() };
        let _earlier_part_of_the_stream = self.running.lock().insert(handle.origin, task);
        // Looked at only now, so that neither can fall in between.
        if agent.is_stopped() || call.was_cancelled() {
            return;
        }
        let future = poll_fn(move |waker| if agent.is_stopped() { Poll::Ready(()) } else { handle.poll(waker) });
        if let Some(spawner) = &self.spawner {
            return spawner(Box::pin(future));
        }
        let schedule = move |step: Runnable| call.spawn(function.clone(), move || _ = step.run());
        let (first_step, task) = async_task::spawn(future, schedule);
        task.detach();
        first_step.run();
    }

    pub fn cancel(&self, origin: Origin) {
        let task = self.running.lock().get(&origin).cloned();
        if let Some(task) = task {
            task.cancel();
        }
    }

    /// One that is being polled is dropped when that is over.
    pub fn drop_all(&self) {
        let running = std::mem::take(&mut *self.running.lock());
        for task in running.into_values() {
            let future = task.future.try_lock().and_then(|mut future| future.take());
            drop(future);
            task.cancel();
        }
    }
}

impl Task {
    fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.sleeper.wake();
    }
}

impl Handle {
    fn poll(&self, context: &mut Context<'_>) -> Poll<()> {
        self.task.sleeper.note(context);
        match &mut *self.task.future.lock() {
            Some(future) if !self.task.is_cancelled.load(SeqCst) => future.as_mut().poll(context),
            _ => Poll::Ready(()),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut running = self.tasks.running.lock();
        if running.get(&self.origin).is_some_and(|task| Arc::ptr_eq(task, &self.task)) {
            running.remove(&self.origin);
        }
        drop(running);
        let _future = self.task.future.lock().take();
    }
}
