//! Waking a task from another thread.

use std::task::{Context, Waker};

use parking_lot::Mutex;

/// The task that has polled last. It must be noted before it looks at what it waits for, and woken after that changes.
#[derive(Default)]
pub(crate) struct Sleeper(Mutex<Option<Waker>>);

impl Sleeper {
    pub fn note(&self, context: &Context<'_>) {
        *self.0.lock() = Some(context.waker().clone());
    }

    pub fn wake(&self) {
        let waker = self.0.lock().take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
