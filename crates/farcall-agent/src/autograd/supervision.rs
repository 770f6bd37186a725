//! The timeout of a backward pass. Each worker is charged only for the time in which it has something to do.
//!
//! The leader asks the others for that time, once it has itself waited for a while. It fails the pass if one of them
//! is over the timeout, or does not say within it, or if for that long none of them has worked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farcall_proto::envelope::{Fault, FaultKind, Op};
use farcall_proto::{WorkerId, decode};

use super::Pass;
use crate::{Call, Error};

/// A stopwatch of one share's work.
#[derive(Default)]
pub(super) struct Workload {
    before: Duration,
    since: Option<Instant>,
}

impl Workload {
    pub fn resume(&mut self) {
        self.since.get_or_insert_with(Instant::now);
    }

    pub fn pause(&mut self) {
        (self.before, self.since) = (self.total(), None);
    }

    pub fn total(&self) -> Duration {
        self.before + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

struct Watched {
    worker: WorkerId,
    share: Arc<Call>,
    question: Option<Arc<Call>>,
    worked: Duration,
}

/// The leader's account of the other shares.
#[derive(Default)]
pub(super) struct Supervisor {
    watched: Vec<Watched>,
    /// How many looks in a row have found no work done.
    idle_looks: u32,
}

impl Supervisor {
    /// How many looks there are in each timeout. A pass fails at most two of them late.
    const LOOKS: u32 = 8;

    pub fn interval(limit: Duration) -> Duration {
        limit / Self::LOOKS
    }

    pub fn watch(&mut self, worker: WorkerId, share: Arc<Call>) {
        self.watched.push(Watched { worker, share, question: None, worked: Duration::ZERO });
    }

    pub fn note_progress(&mut self) {
        self.idle_looks = 0;
    }
}

impl Pass {
    /// Reads the answers to the last look, and asks again. Only the thread that leads the pass calls this.
    pub(super) fn look_after_others(&self, limit: Duration) {
        let mut supervisor = std::mem::take(&mut *self.supervisor.lock());
        if let Err(fault) = self.look(&mut supervisor, limit) {
            self.fail(fault);
        }
        *self.supervisor.lock() = supervisor;
    }

    fn look(&self, supervisor: &mut Supervisor, limit: Duration) -> Result<(), Fault> {
        supervisor.watched.retain(|watched| !watched.share.is_done());
        supervisor.idle_looks += 1;
        for watched in &mut supervisor.watched {
            if watched.question.as_ref().is_some_and(|question| !question.is_done()) {
                // The question's own timeout will say who is at fault.
                supervisor.idle_looks = 0;
                continue;
            }
            if let Some(question) = watched.question.take() {
                let worked = decode(&self.answer(&question)?.body, "time");
                let worked = worked.map_err(|violation| Fault::new(FaultKind::Agent, violation))?;
                if std::mem::replace(&mut watched.worked, worked) != worked {
                    supervisor.idle_looks = 0;
                }
            }
            if watched.worked > limit {
                let worker = self.passes.network.peer(watched.worker).name();
                return Err(Error::CallTimeout { worker, function: "backward".into(), limit }.into());
            }
            watched.question = Some(self.ask(watched.worker, Op::Progress(self.id), &[], Some(limit))?);
        }
        if supervisor.idle_looks > Supervisor::LOOKS {
            return Err(Error::Timeout("gradients from another worker".into()).into());
        }
        Ok(())
    }
}
