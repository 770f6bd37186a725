//! Asks the runtime what its threads are doing, without waiting for one that is stuck.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::Runtime;
use crate::status::Stacks;

/// How long the runtime may take.
const LIMIT: Duration = Duration::from_secs(2);
const STUCK: &str = "its interpreter does not answer. A thread may hold the GIL in native code";

/// Asks on a thread of its own, since the pool's may all be busy. While one such thread is stuck, no other starts.
#[derive(Default)]
pub(super) struct StackTaker {
    is_busy: Arc<AtomicBool>,
}

impl StackTaker {
    pub fn take(&self, runtime: &Arc<dyn Runtime>) -> Stacks {
        if self.is_busy.swap(true, SeqCst) {
            return Err(format!("an earlier request for them has not ended, so {STUCK}"));
        }
        let (runtime, is_busy, (sender, answer)) = (runtime.clone(), self.is_busy.clone(), mpsc::channel());
        let ask = move || {
            let stacks = runtime.stacks();
            is_busy.store(false, SeqCst);
            let _nobody_waits = sender.send(stacks);
        };
        if let Err(error) = thread::Builder::new().name("farcall-stacks".into()).spawn(ask) {
            self.is_busy.store(false, SeqCst);
            return Err(format!("it cannot start a thread: {error}"));
        }
        answer.recv_timeout(LIMIT).unwrap_or_else(|_| Err(STUCK.into()))
    }
}
