//! How a channel waits for hardware that can only be polled.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{io, thread};

/// How long a wait polls without sleeping. A copy of 1 GiB within a GPU should take about that.
const SPIN: Duration = Duration::from_millis(1);
/// After that each sleep is this share of the time waited so far, which is the most that sleeping adds.
const SLEEP_SHARE: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// How often a wait asks whether it may go on. That can take Python's lock.
const CHECK: Duration = Duration::from_millis(20);

/// Fails when the waits for one message must end.
type Limit = Rc<dyn Fn() -> io::Result<()>>;

thread_local! {
    static LIMIT: RefCell<Option<Limit>> = const { RefCell::new(None) };
}

/// Polls `ready` until it gives true.
///
/// While a channel sends or receives a block on this thread, this fails once the call has timed out or is
/// interrupted, or either worker has gone. The channel should pass that error on.
pub fn wait_until(mut ready: impl FnMut() -> io::Result<bool>) -> io::Result<()> {
    let began = Instant::now();
    let mut next_check = CHECK;
    while !ready()? {
        let waited = began.elapsed();
        if waited >= next_check {
            next_check = waited + CHECK;
            LIMIT.with_borrow(Clone::clone).map_or(Ok(()), |limit| limit())?;
        }
        if waited < SPIN {
            thread::yield_now();
        } else {
            thread::sleep(LONGEST_SLEEP.min(waited / SLEEP_SHARE));
        }
    }
    Ok(())
}

/// Limits this thread's [`wait_until`] for as long as it lives.
pub struct WaitLimit {
    outer: Option<Limit>,
}

impl WaitLimit {
    /// `check` fails when waiting must end.
    pub fn new(check: impl Fn() -> io::Result<()> + 'static) -> Self {
        Self { outer: LIMIT.replace(Some(Rc::new(check))) }
    }
}

impl Drop for WaitLimit {
    fn drop(&mut self) {
        LIMIT.set(self.outer.take());
    }
}
