//! Opens links. A peer is dialed on first use, by a thread that lives only while there is dialing to do.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use farcall_link::Registry;
use farcall_link::transport::{Blocking, Stream, Transport};
use farcall_proto::card::Card;
use farcall_proto::handshake::{Challenge, Hello, Purpose, Refusal, Secret, Transcript};
use farcall_proto::limits;

use super::{Peer, read_step, write_step};
use crate::Agent;
use crate::call::Ending;

/// How long one attempt to connect may take.
const CONNECT: Duration = Duration::from_secs(3);
/// Peers dialed at once.
const MOST_DIALERS: usize = 32;
const RETRY: Duration = Duration::from_millis(50);
/// A process on this host that does not answer is stopped, not lost.
const FOR_EVER: Duration = Duration::from_secs(1 << 30);
/// How long a peer whose link has closed may take to say why. It allows for one lost packet, and a dead
/// process is known at once, since its host refuses the connection.
const INQUIRY: Duration = Duration::from_millis(1400);

/// Why a peer is to be dialed.
pub(super) enum Errand {
    /// To link to it, which was first tried at this time.
    Link(Instant),
    /// To learn whether it closed the link because it had declared this worker lost.
    Ask(Ending),
}

/// Why a dial failed.
#[derive(Debug)]
pub(crate) enum DialError {
    /// The worker is not there.
    Absent(String),
    /// It may be there, and answer later.
    Silent(String),
    /// It is there, and can never be linked to.
    Incompatible(String),
    Refused(Refusal),
}

/// What it takes to dial, for an agent or an observer.
pub(crate) struct Dialer<'a> {
    pub name: &'a str,
    pub host: &'a str,
    pub secret: &'a Secret,
    pub transports: &'a Registry<dyn Transport>,
}

impl Dialer<'_> {
    /// Tries each common transport, best first. `watch` sees each stream before its handshake, which
    /// may take `limit`.
    pub fn dial<Guard>(
        &self,
        card: &Card,
        purpose: &Purpose,
        limit: Duration,
        watch: impl Fn(&Arc<dyn Stream>) -> Guard,
    ) -> Result<(Arc<dyn Stream>, String), DialError> {
        let (same_host, from, to) = (card.host == self.host, self.name, &card.name);
        let theirs: Vec<&str> = card.transports.iter().map(|offer| offer.name.as_str()).collect();
        let mut failure = DialError::Incompatible(format!(
            "{from} and {to} have no transport in common that joins their hosts; {to} offers {theirs:?}. Leave _transports unset"
        ));
        for transport in self.transports.shared_with(&card.transports, same_host) {
            let mut addresses = theirs.iter().zip(&card.addresses);
            let Some((_, address)) = addresses.find(|(name, _)| **name == transport.name()) else { continue };
            let error = match transport.connect(address, same_host, CONNECT.min(limit)) {
                Ok(stream) => {
                    let _watched = watch(&stream);
                    match self.handshake(&*stream, card, purpose, limit) {
                        Ok(verdict) => return verdict.map(|()| (stream, transport.name().to_owned())),
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            let place = address.split(' ').next().unwrap_or(address);
            let advice = match same_host {
                true => "",
                false => {
                    " If a firewall or NAT lies between them, set FARCALL_LISTEN to an open port and FARCALL_ADVERTISE to an address that peers can reach."
                }
            };
            let text = format!("{from} cannot reach {to} at {place} over {} ({error}).{advice}", transport.name());
            failure = match error.kind() {
                ErrorKind::TimedOut if same_host => return Err(DialError::Silent(text)),
                ErrorKind::ConnectionRefused => DialError::Absent(text),
                ErrorKind::InvalidData | ErrorKind::PermissionDenied => DialError::Incompatible(text),
                _ => DialError::Silent(text),
            };
        }
        Err(failure)
    }

    fn handshake(
        &self,
        stream: &dyn Stream,
        card: &Card,
        purpose: &Purpose,
        limit: Duration,
    ) -> io::Result<Result<(), DialError>> {
        let stream = &mut Blocking { stream, deadline: Instant::now() + limit };
        let hello = Hello {
            target: card.id,
            target_name: card.name.clone(),
            purpose: purpose.clone(),
            nonce: farcall_link::random(),
        };
        write_step(stream, &hello)?;
        let Some(challenge) = read_step::<Challenge>(stream, limits::HANDSHAKE)? else {
            return Ok(Err(DialError::Absent(format!("another worker now has the address of {}", card.name))));
        };
        let transcript = Transcript::new(self.secret, &card.token, &hello, &challenge);
        write_step(stream, &transcript.prove())?;
        Ok(transcript.judge(read_step(stream, limits::HANDSHAKE)?).map_err(DialError::Refused))
    }
}

impl DialError {
    /// What to tell the user of `me`, who dialed `them`.
    pub fn explain(&self, me: &Card, them: &str) -> String {
        let name = &me.name;
        match self {
            Self::Absent(text) | Self::Silent(text) | Self::Incompatible(text) => text.clone(),
            Self::Refused(Refusal::Unproven) => format!(
                "{name} and {them} do not have the same secret. Give every worker the same FARCALL_SECRET or FARCALL_SECRET_FILE"
            ),
            Self::Refused(Refusal::Size(size)) => match size.zip(me.size) {
                Some((theirs, ours)) => format!("{name} has world_size {ours}, but {them} has {theirs}"),
                None => format!(
                    "RPC group mixes statically and dynamically initialized members which is not supported. Give a world_size to both {name} and {them}, or to neither"
                ),
            },
            Self::Refused(Refusal::Taken(holder)) if holder.name == *name => {
                format!("the name {name:?} is not unique: rank {} on {} has it", holder.id.rank, holder.hostname)
            }
            Self::Refused(Refusal::Taken(holder)) => {
                format!("rank {} is not unique: {} on {} has it", me.id.rank, holder.name, holder.hostname)
            }
            Self::Refused(Refusal::Lost) => {
                format!("{them} has declared {name} lost, which is final. {}", Agent::REJOIN)
            }
            Self::Refused(Refusal::NotReady) => format!("{them} has not joined the group yet"),
            Self::Refused(Refusal::OtherGroup) => format!("{them} is shutting down"),
            Self::Refused(Refusal::Invalid(reason)) => format!("{them} refused {name}: {reason}"),
        }
    }
}

impl Agent {
    pub(crate) const REJOIN: &str = "To rejoin, call shutdown(graceful=False) and then init_rpc again";

    pub(crate) fn dial(
        &self,
        card: &Card,
        purpose: &Purpose,
        limit: Duration,
    ) -> Result<(Arc<dyn Stream>, String), DialError> {
        let (secret, transports) = (&self.config.settings.secret, &self.config.transports);
        let dialer = Dialer { name: &self.card.name, host: &self.card.host, secret, transports };
        let watch = |stream: &Arc<dyn Stream>| self.handshakes.watch(stream, false);
        dialer.dial(card, purpose, limit, watch).map_err(|error| {
            // The card may be left from a job with other settings. A transport that was filtered out can tell.
            let DialError::Incompatible(_) = error else { return error };
            let transports = &self.config.settings.transports();
            match (Dialer { transports, ..dialer }).dial(card, &Purpose::Probe, CONNECT.min(limit), watch) {
                Err(absent @ DialError::Absent(_)) => absent,
                _ => error,
            }
        })
    }

    fn as_peer(&self) -> Purpose {
        Purpose::Link(Box::new(Card::clone(&self.card)), self.group.roster.read().standing())
    }

    /// Dials `card` as a peer, and starts using the link.
    pub(crate) fn introduce(&self, card: &Card, limit: Duration) -> Result<Arc<Peer>, DialError> {
        let (stream, transport) = self.dial(card, &self.as_peer(), limit)?;
        let peer = self.enrol(card, None).map_err(DialError::Refused)?.0;
        self.add_link(&peer, stream, &transport, || Ok(())).map_err(|error| DialError::Absent(error.to_string()))?;
        Ok(peer)
    }

    /// Sees to it that `peer` is linked or lost, sooner or later. Never waits.
    pub(crate) fn connect(&self, peer: &Arc<Peer>) {
        let asked_before = std::mem::replace(&mut peer.connection.lock().wanted, true);
        if !asked_before && peer.card.get().is_some() {
            self.queue_dial(peer);
        }
    }

    pub(crate) fn queue_dial(&self, peer: &Arc<Peer>) {
        if peer.id != self.id() && !peer.linked.load(Relaxed) && !peer.is_gone() {
            self.queue_errand(peer, Errand::Link(Instant::now()));
        }
    }

    /// As `lose`, for a link that has ended. A peer on another host that closed it without a word is asked
    /// first: it may be alive, and have given this worker up during a cut that has since healed.
    pub(crate) fn lose_after_asking(&self, peer: &Arc<Peer>, ending: Ending) {
        let afar = peer.card.get().is_some_and(|card| card.host != self.card.host);
        if !afar || !ending.concerns_only_the_link || peer.is_gone() || self.is_leaving() {
            return self.lose(peer, ending);
        }
        self.close_links(peer);
        // A failed write may have set an earlier time, which would cut the inquiry short.
        peer.connection.lock().doom = Some((Instant::now() + INQUIRY, ending.cause.clone()));
        self.queue_errand(peer, Errand::Ask(ending));
    }

    fn ask(&self, peer: &Peer, ending: Ending) {
        let Some(card) = peer.card.get().filter(|_| !peer.is_gone()) else { return };
        match self.dial(card, &self.as_peer(), INQUIRY) {
            Err(error @ DialError::Refused(Refusal::Lost)) => {
                self.lose(peer, Ending::failure(error.explain(&self.card, &card.name)))
            }
            _ => self.lose(peer, ending),
        }
    }

    fn queue_errand(&self, peer: &Arc<Peer>, errand: Errand) {
        let mut dials = self.handshakes.dials.lock();
        dials.queue.push_back((peer.clone(), errand));
        let agent = self.handle();
        if dials.threads < MOST_DIALERS {
            match thread::Builder::new().name("farcall-dial".into()).spawn(move || agent.run_dials()) {
                Ok(_) => dials.threads += 1,
                Err(error) if dials.threads == 0 => {
                    self.doom(peer, Duration::ZERO, format!("no thread to dial it: {error}"))
                }
                Err(_) => {}
            }
        }
    }

    fn run_dials(&self) {
        loop {
            let mut dials = self.handshakes.dials.lock();
            let Some((peer, errand)) = dials.queue.pop_front().filter(|_| !self.is_stopped()) else {
                dials.threads -= 1;
                return;
            };
            drop(dials);
            match errand {
                Errand::Ask(ending) => self.ask(&peer, ending),
                Errand::Link(since) if self.try_dial(&peer, since) => {}
                Errand::Link(_) => {
                    thread::sleep(RETRY);
                    self.handshakes.dials.lock().queue.push_back((peer, errand));
                }
            }
        }
    }

    /// Returns whether the matter is settled.
    fn try_dial(&self, peer: &Arc<Peer>, since: Instant) -> bool {
        let Some(card) = peer.card.get().filter(|_| !peer.linked.load(Relaxed) && !peer.is_gone()) else { return true };
        let patience = if card.host == self.card.host { FOR_EVER } else { self.config.settings.peer_timeout };
        let Err(error) = self.introduce(card, patience) else { return true };
        match error {
            DialError::Silent(_) if since.elapsed() < patience => return false,
            // The peer needs time to find that this worker's predecessor is dead.
            DialError::Refused(Refusal::Taken(_) | Refusal::NotReady)
                if since.elapsed() < 2 * self.config.settings.peer_timeout =>
            {
                return false;
            }
            _ => self.lose_unless_linked(peer, Ending::failure(error.explain(&self.card, &card.name))),
        }
        true
    }
}
