//! Runs the work of peer channels that may wait, such as opening and closing their ends.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::local::Local;
use crate::scheduler::Scheduler;

/// How long a worker that leaves waits for its channels to close. Freeing a GPU's memory waits for all its work.
const CLOSING: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Chores {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    unfinished: AtomicUsize,
}

impl Chores {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>) -> Arc<Self> {
        Arc::new(Self { local: local.clone(), scheduler: scheduler.clone(), unfinished: AtomicUsize::new(0) })
    }

    /// Runs `job` on another thread, outside the runtime. In a forked child it never runs, and is never dropped.
    pub fn spawn(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        if self.local.is_inherited() {
            return std::mem::forget(job);
        }
        self.unfinished.fetch_add(1, SeqCst);
        let (chores, runtime) = (self.clone(), self.local.runtime.clone());
        let job: Job = Box::new(move || {
            job();
            chores.unfinished.fetch_sub(1, SeqCst);
        });
        if self.local.is_leaving() {
            run_on_new_thread(job);
        } else {
            self.scheduler.spawn(move || runtime.leave(job));
        }
    }

    /// Waits for every job, for at most [`CLOSING`].
    pub fn finish(&self) {
        let began = Instant::now();
        while self.unfinished.load(SeqCst) > 0 && began.elapsed() < CLOSING {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Runs `job` here if the system has no thread for it.
fn run_on_new_thread(job: Job) {
    let (hand_over, handed) = mpsc::channel::<Job>();
    let _started = thread::Builder::new().name("farcall-close".into()).spawn(move || handed.recv().map(|job| job()));
    if let Err(mpsc::SendError(job)) = hand_over.send(job) {
        job();
    }
}

/// A channel's sender or receiver. Whichever thread lets go of it last, it is dropped as a chore.
pub(super) struct End<T: ?Sized + Send + 'static> {
    /// `None` only while dropping.
    end: Option<Box<T>>,
    chores: Arc<Chores>,
}

impl<T: ?Sized + Send> End<T> {
    pub fn new(end: Box<T>, chores: &Arc<Chores>) -> Arc<Self> {
        Arc::new(Self { end: Some(end), chores: chores.clone() })
    }

    pub fn get(&self) -> &T {
        self.end.as_ref().expect("the end is there until the drop")
    }
}

impl<T: ?Sized + Send> Drop for End<T> {
    fn drop(&mut self) {
        let end = self.end.take();
        self.chores.spawn(move || drop(end));
    }
}
