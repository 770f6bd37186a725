//! Asks the runtime what its threads are doing, without waiting for one that is stuck.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Runtime;
use crate::status::Stacks;

/// How long the runtime may take.
const LIMIT: Duration = Duration::from_secs(2);
const STUCK: &str = "its interpreter does not answer. A thread may hold the GIL in native code";

/// Asks on a thread of its own, since the pool's may all be busy. While one such thread is stuck, no other starts.
#[derive(Default)]
pub(super) struct StackTaker {
    /// The answer of the latest thread, if that has not come in time.
    overdue: Mutex<Option<mpsc::Receiver<Stacks>>>,
}

impl StackTaker {
    pub fn take(&self, runtime: &Arc<dyn Runtime>) -> Stacks {
        let due = Instant::now() + LIMIT;
        let mut overdue = self.overdue.try_lock_until(due).ok_or(STUCK)?;
        let wait = |answer: &mpsc::Receiver<Stacks>| answer.recv_timeout(due.saturating_duration_since(Instant::now()));
        if overdue.as_ref().is_some_and(|earlier| wait(earlier) == Err(mpsc::RecvTimeoutError::Timeout)) {
            return Err(STUCK.into());
        }
        let (runtime, (sender, answer)) = (runtime.clone(), mpsc::channel());
        let thread = thread::Builder::new().name("farcall-stacks".into());
        thread
            .spawn(move || sender.send(runtime.stacks()))
            .map_err(|error| format!("it has no thread for that: {error}"))?;
        let stacks = wait(&answer);
        *overdue = stacks.is_err().then_some(answer);
        stacks.unwrap_or_else(|_| Err(STUCK.into()))
    }
}
