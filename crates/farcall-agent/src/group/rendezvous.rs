//! Joining a group through its store: attempt after attempt, until one succeeds, one meets an error, or
//! time is up. Meanwhile the worker says what it waits for.

mod claims;
mod client;
mod dynamic;
mod fixed;
mod roll_call;
mod successor;

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, process};

use farcall_proto::handshake::Standing;
use parking_lot::Mutex;

use super::{Directory, Members};
use crate::Error;
use crate::local::Local;
use crate::net::Network;
use crate::scheduler::Scheduler;

/// The shortest and the longest pause between attempts.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(250)];
/// When a waiting worker first says what it waits for, and how often after that.
const REPORTS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// How long a newcomer waits for a member that neither answers nor is dead. Dialing goes on after it.
const LINKING: Duration = Duration::from_secs(10);
/// How long the workers of a group that this process has left may take to go as well.
const AFTERMATH: Duration = Duration::from_secs(3);

/// The group that this process last left, and when. It is the one thing that outlives an agent: without
/// it, a worker that starts the next group early would be taken for a restart by the last.
static JUST_LEFT: Mutex<Option<Left>> = Mutex::new(None);

#[derive(Clone, Copy)]
struct Left {
    process: u32,
    group: u64,
    when: Instant,
}

pub(crate) fn group_just_left() -> Option<u64> {
    let left = (*JUST_LEFT.lock())?;
    (left.process == process::id() && left.when.elapsed() < AFTERMATH).then_some(left.group)
}

/// Why one attempt to join did not succeed.
enum Setback {
    /// Try again. This is what the worker waits for.
    Waiting(String),
    Fatal(Error),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        let waiting = |error| Self::Waiting(format!("the store, which rank 0 or the launcher hosts ({error})"));
        error.downcast::<Error>().map_or_else(waiting, Self::Fatal)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

pub(crate) struct Rendezvous {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    members: Arc<Members>,
    /// Set while the worker has joined, and kept only to find a rank 0 that has restarted.
    directory: Mutex<Option<Directory>>,
    seeking_rank_zero: AtomicBool,
    has_given_up_place: AtomicBool,
    /// The ranks that rank 0 last said it lacks.
    missing: Mutex<Vec<u32>>,
}

impl Rendezvous {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        members: &Arc<Members>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            members: members.clone(),
            directory: Mutex::default(),
            seeking_rank_zero: AtomicBool::new(false),
            has_given_up_place: AtomicBool::new(false),
            missing: Mutex::default(),
        })
    }

    pub fn join(self: &Arc<Self>, directory: Directory) -> Result<(), Error> {
        let (name, began, limit) = (self.local.name(), self.local.began, self.local.config.settings.start_timeout);
        let (mut awaited, mut report, mut attempt) = (String::new(), began + REPORTS[0].min(limit / 2), 0);
        let step = || {
            attempt += 1;
            if group_just_left().is_none() {
                self.members.stop_avoiding();
            }
            let outcome = match self.local.card.size {
                None if self.local.id().is_client() => self.join_as_client(&directory),
                None => self.join_dynamic(&directory),
                Some(_) if self.local.id().rank == 0 => self.form(&directory, &mut attempt),
                Some(size) => self.join_fixed(&directory, size, attempt),
            };
            match outcome {
                Ok(()) => return Break(Ok(())),
                Err(Setback::Fatal(error)) => return Break(Err(error)),
                Err(Setback::Waiting(what)) => awaited = what,
            }
            if Instant::now() >= report {
                report = Instant::now() + REPORTS[1];
                tracing::warn!("{name} is waiting for {awaited}");
                self.announce_missing();
            }
            Continue((began.elapsed() / 50).clamp(PAUSES[0], PAUSES[1]))
        };
        let outcome = self.scheduler.repeat(began.checked_add(limit), step);
        let gave_up = || Error::Start(format!("{name} waited {limit:?} (FARCALL_START_TIMEOUT) for {awaited}"));
        outcome.map_err(|stop| stop.into_error(gave_up))??;
        *self.directory.lock() = Some(directory);
        self.seek_rank_zero();
        Ok(())
    }

    pub fn has_joined(&self) -> bool {
        self.directory.lock().is_some()
    }

    /// Admits nobody more, and looks for no new rank 0.
    pub fn give_up_place(&self) {
        self.has_given_up_place.store(true, SeqCst);
        self.members.close();
    }

    pub fn has_given_up_place(&self) -> bool {
        self.has_given_up_place.load(SeqCst)
    }

    /// Admits nobody more, and gives the store for the caller to drop. The process then avoids this group for a
    /// while, unless it may want back in at once.
    pub fn leave(&self, group_finished: bool) -> Option<Directory> {
        self.members.close();
        if let Standing::Member(group) = self.members.standing()
            && (group_finished || !self.network.has_lost_anyone())
        {
            *JUST_LEFT.lock() = Some(Left { process: process::id(), group, when: Instant::now() });
        }
        self.directory.lock().take()
    }
}
