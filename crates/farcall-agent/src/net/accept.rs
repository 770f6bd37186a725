//! Answers those who dial this worker. Until one has proven itself, it can cost only a thread, for a
//! bounded time, and a bounded number of those.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::transport::{Blocking, Listener, Stream};
use farcall_proto::envelope::Control;
use farcall_proto::handshake::{Challenge, Hello, Purpose, Refusal, Transcript};
use farcall_proto::{Violation, limits};
use parking_lot::Mutex;

use super::dial::Errand;
use super::{Peer, Urgency, read_step, write_step};
use crate::Agent;

/// Unfinished handshakes that others began. One more closes the oldest, whose dialer tries again.
const MOST_UNFINISHED: usize = 64;
/// How long one may take.
const LIMIT: Duration = Duration::from_secs(10);

/// A handshake's stream, and whether the other end began it.
type Opening = (Arc<dyn Stream>, bool);

#[derive(Default)]
pub(crate) struct Handshakes {
    /// Oldest first.
    unfinished: Mutex<BTreeMap<u64, Opening>>,
    serial: AtomicU64,
    refused_any: AtomicBool,
    pub(super) dials: Mutex<Dials>,
}

#[derive(Default)]
pub(super) struct Dials {
    pub queue: VecDeque<(Arc<Peer>, Errand)>,
    pub threads: usize,
}

/// Marks a handshake as unfinished while it lives.
pub(crate) struct Unfinished<'a>(&'a Handshakes, u64);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.unfinished.lock().remove(&self.1);
    }
}

impl Handshakes {
    pub(crate) fn watch(&self, stream: &Arc<dyn Stream>, incoming: bool) -> Unfinished<'_> {
        let serial = self.serial.fetch_add(1, Relaxed);
        let mut unfinished = self.unfinished.lock();
        unfinished.insert(serial, (stream.clone(), incoming));
        let oldest =
            unfinished.iter().rev().filter(|(_, entry)| entry.1).nth(MOST_UNFINISHED).map(|(serial, _)| *serial);
        if let Some((stream, _)) = oldest.and_then(|serial| unfinished.remove(&serial)) {
            stream.close();
        }
        Unfinished(self, serial)
    }

    pub(crate) fn close_all(&self) {
        self.dials.lock().queue.clear();
        self.unfinished.lock().values().for_each(|(stream, _)| stream.close());
    }
}

impl Agent {
    /// Starts a handshake with the next dialer, if there is one. Returns false if the listener is in trouble.
    pub(crate) fn accept(&self, transport: &str, listener: &dyn Listener) -> bool {
        let (agent, transport) = (self.handle(), transport.to_owned());
        let started = listener.accept().and_then(|stream| {
            thread::Builder::new().name("farcall-accept".into()).spawn(move || {
                if let Err(error) = agent.answer(&stream, &transport) {
                    tracing::debug!("{} closed a connection during its handshake: {error}", agent.card.name);
                }
            })
        });
        let trouble = started.err().filter(|error| error.kind() != ErrorKind::WouldBlock);
        trouble.inspect(|error| tracing::debug!("{} cannot accept a connection: {error}", self.card.name)).is_none()
    }

    fn answer(&self, shared: &Arc<dyn Stream>, transport: &str) -> io::Result<()> {
        let unfinished = self.handshakes.watch(shared, true);
        let stream = &mut Blocking { stream: &**shared, deadline: Instant::now() + LIMIT };
        let hello: Hello = read_step(stream, limits::HANDSHAKE).inspect_err(|error| {
            // Any step of ours tells a worker of another version which one this is.
            if matches!(error.get_ref().and_then(|inner| inner.downcast_ref()), Some(Violation::Version(_))) {
                let _ = write_step(stream, &());
            }
        })?;
        let challenge: Challenge =
            (hello.target == self.id() && hello.target_name == self.card.name).then(farcall_link::random);
        write_step(stream, &challenge)?;
        let Some(challenge) = challenge else { return Ok(()) };
        let transcript = Transcript::new(&self.config.settings.secret, &self.card.token, &hello, &challenge);
        if !transcript.is_proven(&read_step(stream, limits::HANDSHAKE)?) {
            // Once, and without the name that it gave, since a stranger must not be able to write to the log.
            if !self.handshakes.refused_any.swap(true, Relaxed) {
                tracing::warn!(
                    "{} has refused a process that does not have its secret (FARCALL_SECRET)",
                    self.card.name
                );
            }
            return write_step(stream, &transcript.verdict(Some(Refusal::Unproven)));
        }
        drop(unfinished);
        if let Purpose::Link(card, standing) = &hello.purpose {
            self.note_arrival(card.id, *standing);
        }
        match hello.purpose {
            Purpose::Probe => write_step(stream, &transcript.verdict(self.is_leaving().then_some(Refusal::OtherGroup))),
            Purpose::Status => {
                write_step(stream, &transcript.verdict(None)).and_then(|()| write_step(stream, &self.status()))
            }
            Purpose::Link(card, standing) => match self.enrol(&card, Some(standing)) {
                Ok((peer, snapshot)) => {
                    let welcomed = self
                        .add_link(&peer, shared.clone(), transport, || write_step(stream, &transcript.verdict(None)));
                    if let Some(snapshot) = snapshot {
                        self.tell(&peer, Control::Roster(Ok(snapshot)), Urgency::Now);
                    }
                    // A member that is never linked would never be found dead.
                    welcomed.inspect_err(|_| self.connect(&peer))
                }
                Err(refusal) => {
                    if let Refusal::Taken(holder) = &refusal {
                        self.watch(holder.id);
                    }
                    write_step(stream, &transcript.verdict(Some(refusal)))
                }
            },
        }
    }
}
