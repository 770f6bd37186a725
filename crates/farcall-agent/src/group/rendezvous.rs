//! Joining a group through its store: attempt after attempt, until one succeeds, one meets an error, or
//! time is up. Meanwhile the worker says what it waits for.

mod claims;
mod dynamic;
mod fixed;
mod successor;

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, process};

use farcall_proto::handshake::Standing;
use parking_lot::Mutex;

use super::{Directory, Store};
use crate::agent::Listeners;
use crate::{Agent, Config, Error, Runtime};
pub(super) use fixed::Arrivals;

/// The shortest and the longest pause between attempts.
const PAUSES: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(250)];
/// When a waiting worker first says what it waits for, and how often after that.
const REPORTS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// How long a newcomer waits for a member that neither answers nor is dead. Dialing goes on after it.
const MEETING: Duration = Duration::from_secs(10);
/// How long the workers of a group that this process has left may take to go as well.
const AFTERMATH: Duration = Duration::from_secs(3);

/// The group that this process last left, and when. It is the one thing that outlives an agent: without
/// it, a worker that starts the next group early would be taken for a restart by the last.
static JUST_LEFT: Mutex<Option<(u32, u64, Instant)>> = Mutex::new(None);

pub(super) fn group_just_left() -> Option<u64> {
    JUST_LEFT
        .lock()
        .filter(|(pid, _, when)| *pid == process::id() && when.elapsed() < AFTERMATH)
        .map(|(_, group, _)| group)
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

fn listen(config: &Config) -> Result<Listeners, Error> {
    let (mut listeners, name) = (Listeners::new(), &config.name);
    for transport in config.transports.iter() {
        match transport.listen() {
            Ok(listener) => listeners.push((transport.name().to_owned(), listener)),
            Err(error) if transport.same_host_only() => {
                tracing::info!("{name} goes without {}: {error}", transport.name())
            }
            Err(error) => return Err(Error::Start(format!("{name} cannot listen for {}: {error}", transport.name()))),
        }
    }
    if listeners.is_empty() {
        return Err(Error::Start(format!("{name} has no transport that works here. Leave _transports unset")));
    }
    static WARNED: std::sync::Once = std::sync::Once::new();
    if config.settings.secret.is_empty() && listeners.iter().any(|(_, listener)| listener.is_exposed()) {
        WARNED.call_once(|| {
            tracing::warn!("{name} listens beyond loopback with no secret: whoever can reach the store can run code on it. Set FARCALL_SECRET or FARCALL_SECRET_FILE on every worker");
        });
    }
    Ok(listeners)
}

impl Agent {
    /// Starts an agent and waits until it has joined its group. Requests queue until [`serve`](Self::serve).
    pub fn join(config: Config, runtime: Arc<dyn Runtime>, store: Arc<dyn Store>) -> Result<Arc<Self>, Error> {
        let directory = Directory { store, secret: config.settings.secret.clone() };
        let listeners = listen(&config)?;
        let agent = Self::launch(config, runtime, u64::from_le_bytes(farcall_link::random()), listeners)?;
        if let Err(error) = agent.rendezvous(&directory) {
            agent.stop(false);
            return Err(error);
        }
        *agent.group.directory.lock() = Some(directory);
        agent.seek_rank_zero();
        Ok(agent)
    }

    fn rendezvous(&self, directory: &Directory) -> Result<(), Error> {
        let (name, limit) = (&self.card.name, self.config.settings.start_timeout);
        let (mut awaited, mut report, mut attempt) = (String::new(), self.began + REPORTS[0].min(limit / 2), 0);
        let step = || {
            attempt += 1;
            if group_just_left().is_none() {
                self.group.roster.write().stop_avoiding();
            }
            let outcome = match self.card.size {
                None => self.join_dynamic(directory),
                Some(_) if self.id().rank == 0 => self.form(directory, &mut attempt),
                Some(size) => self.join_fixed(directory, size, attempt),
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
            Continue((self.began.elapsed() / 50).clamp(PAUSES[0], PAUSES[1]))
        };
        let outcome = self.repeat(self.began.checked_add(limit), step);
        let gave_up = || Error::Start(format!("{name} waited {limit:?} (FARCALL_START_TIMEOUT) for {awaited}"));
        outcome.map_err(|stop| stop.into_error(gave_up))?
    }

    /// Notes that this process has left its group, unless it may want back in at once.
    pub(super) fn note_leaving(&self, finished: bool) {
        let lost_anyone =
            self.group.peers.read().values().any(|peer| peer.departure.get().is_some_and(|gone| !gone.orderly));
        match self.group.roster.read().standing() {
            Standing::Member(group) if finished || !lost_anyone => {
                *JUST_LEFT.lock() = Some((process::id(), group, Instant::now()))
            }
            _ => {}
        }
    }
}
