//! The one thread that keeps time: it accepts connections, expires calls, and once a tick checks on
//! peers, stuck calls and idle memory. It never enters the runtime, so it runs while Python is stuck.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farcall_link::transport::wait_readable;
use farcall_proto::envelope::{Control, Fault, FaultKind};
use parking_lot::Mutex;

use crate::Agent;
use crate::agent::Listeners;
use crate::call::Ending;
use crate::net::Urgency;
use crate::scheduler::{Job, MOST_PARKED};

const TICK: Duration = Duration::from_millis(500);
/// Memory that is not needed for this long goes back to the system.
const TRIM: Duration = Duration::from_secs(2);
/// When no user's function has started or resumed for this long while others queue, they are stuck.
const STUCK: Duration = Duration::from_secs(10);

pub(crate) struct Housekeeper {
    alarm: (PipeReader, PipeWriter),
    rung: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Housekeeper {
    pub fn new() -> io::Result<Self> {
        Ok(Self { alarm: io::pipe()?, rung: AtomicBool::new(false), thread: Mutex::new(None) })
    }

    /// Has it look at the time and at whether the agent has stopped.
    pub fn wake(&self) {
        if !self.rung.swap(true, SeqCst) {
            let _ = (&self.alarm.1).write(&[0]);
        }
    }

    /// Waits for it to end and close the listeners, once the agent has stopped.
    pub fn join(&self) {
        self.wake();
        let thread = self.thread.lock().take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Agent {
    pub(crate) fn start_housekeeper(&self, listeners: Listeners) -> io::Result<()> {
        let agent = self.handle();
        let thread =
            thread::Builder::new().name("farcall-keeper".into()).spawn(move || agent.keep_house(&listeners))?;
        *self.housekeeper.thread.lock() = Some(thread);
        Ok(())
    }

    fn keep_house(&self, listeners: &Listeners) {
        let (keeper, tick) = (&self.housekeeper, TICK.min(self.config.settings.peer_timeout / 8));
        let (mut next_tick, mut next_trim, mut congestion) = (self.began + tick, self.began + TRIM, None);
        while !self.is_stopped() {
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + tick;
                self.check_peers(tick);
                self.check_congestion(&mut congestion);
            }
            if now >= next_trim {
                next_trim = now + TRIM;
                self.pool.trim();
            }
            let next = self.expire_calls(next_tick);
            let fds = listeners.iter().map(|(_, listener)| listener.fd()).chain([keeper.alarm.0.as_fd()]);
            let waited = wait_readable(fds, next.saturating_duration_since(Instant::now()));
            if keeper.rung.load(SeqCst) {
                let _ = (&keeper.alarm.0).read(&mut [0]);
                keeper.rung.store(false, SeqCst);
            }
            // Out of descriptors, a listener stays readable, and would make this a busy loop.
            if listeners.iter().filter(|(name, listener)| !self.accept(name, &**listener)).count() > 0
                || waited.is_err()
            {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Silence is counted in ticks rather than by the clock, so that a worker which was itself
    /// suspended does not wake to find everyone lost.
    fn check_peers(&self, tick: Duration) {
        let timeout = self.config.settings.peer_timeout;
        for peer in self.live_peers() {
            let afar = peer.linked.load(Relaxed) && peer.card.get().is_some_and(|card| card.host != self.card.host);
            let mut connection = peer.connection.lock();
            connection.silence = if !afar || peer.heard.swap(false, Relaxed) { 0 } else { connection.silence + 1 };
            let silent = tick * connection.silence >= timeout;
            let doom = connection.doom.take_if(|(time, _)| *time <= Instant::now());
            drop(connection);
            if let Some((_, cause)) = doom {
                self.lose(&peer, Ending::failure(cause));
            } else if silent {
                let cause = format!(
                    "{} heard nothing from it for {timeout:?} (FARCALL_PEER_TIMEOUT). Loss is final even if the network heals; the worker that was cut off must rejoin. {}",
                    self.card.name,
                    Self::REJOIN
                );
                self.lose(&peer, Ending::failure(cause));
            } else if afar && !peer.outbox.wants_to_write() {
                self.tell(&peer, Control::Heartbeat, Urgency::Now);
            }
        }
    }

    /// `since` is the progress at which calls were first seen stuck, when, and whether that has been logged.
    fn check_congestion(&self, since: &mut Option<(u64, Instant, bool)>) {
        let Some(congestion) = self.scheduler.congestion() else { return *since = None };
        since.take_if(|(progress, ..)| *progress != congestion.progress);
        let (_, began, logged) = since.get_or_insert((congestion.progress, Instant::now(), false));
        if began.elapsed() < STUCK {
            return;
        }
        let name = &self.card.name;
        if !std::mem::replace(logged, true) {
            let holders: Vec<String> = self.status().running.iter().take(16).map(ToString::to_string).collect();
            tracing::warn!(
                "no call has started on {name} for {STUCK:?}, since these hold every place: {}",
                holders.join("; ")
            );
        }
        if congestion.parked_at_cap {
            let message = format!(
                "{name} cannot run the call: {MOST_PARKED} calls there already wait for others, which is the limit"
            );
            for job in self.withdraw(|request| request.op().is_user()) {
                if let Job::Request(request) = job {
                    request.refuse(Fault::new(FaultKind::Agent, &message));
                }
            }
        }
    }
}
