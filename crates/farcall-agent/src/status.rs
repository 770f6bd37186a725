//! What a worker is doing. It is answered without the runtime, so also while Python is stuck.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use farcall_link::host::{self, Beacon};
use farcall_proto::WorkerId;
use farcall_proto::card::Card;
use farcall_proto::handshake::Purpose;
use farcall_proto::refs::Counts;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::group::Directory;
use crate::net::{DialError, Dialer, Distance};
use crate::{Error, Settings, Store, parallel};

/// Bytes in one worker's answer.
const MOST_BYTES: u64 = 16 << 20;
/// Workers asked at once.
const AT_ONCE: usize = 32;
const WRONG_SECRET: &str = "it has another secret; set FARCALL_SECRET or FARCALL_SECRET_FILE as for the workers";

/// A call in flight.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity<Age = Duration, Peer = WorkerId> {
    /// The function's name.
    pub function: CompactString,
    /// The caller of a call that is served here, or the callee of one that was made here.
    pub peer: Peer,
    /// How long ago it arrived or was made.
    pub age: Age,
}

impl fmt::Display for Activity<Duration, String> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} from {} for {:.1?}", self.function, self.peer, self.age)
    }
}

/// How a worker is joined to one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkStatus {
    /// The peer's name.
    pub peer: String,
    /// The transport in use, or `None` if there is no link.
    pub transport: Option<String>,
    /// The channels that both have, best first.
    pub channels: Vec<String>,
    /// Bytes that wait to be sent.
    pub backlog: u64,
}

/// A client, as one member sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientStatus {
    /// The name that it was given.
    pub name: String,
    /// Its host's.
    pub host: String,
    /// The transport in use, or `None` while the member waits to be dialed again.
    pub transport: Option<String>,
    /// Bytes that wait to be sent to it.
    pub backlog: u64,
}

/// The name and the frames of each thread that runs the runtime's code, outermost first. Or why there are none.
pub type Stacks = Result<Vec<(String, Vec<String>)>, String>;

/// One copy of a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotStatus {
    /// The owner's name.
    pub owner: String,
    /// Its number for the reference.
    pub id: u64,
    /// Bytes in the snapshot.
    pub size: u64,
    /// Those of them that this copy has.
    pub kept: u64,
    /// The workers that hold a reference to it. Only the owner lists them.
    pub holders: Vec<String>,
}

/// What one end of a stream is doing.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamState {
    /// It is the reader.
    Reading,
    /// Its generator makes an item, or waits for a place or a turn.
    Writing,
    /// Its generator waits for the reader.
    HeldBack,
}

/// One end of an open stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StreamStatus {
    /// The call that opened it.
    pub call: Activity<Duration, String>,
    /// Which end this is.
    pub state: StreamState,
    /// The items that it has sent, or that its program has taken.
    pub items: u64,
    /// Those that have come, and that its program has not taken.
    pub unread: usize,
}

/// An actor, on its owner.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActorStatus {
    /// Its class.
    pub class: String,
    /// Its name.
    pub name: Option<String>,
    /// The worker that asked for it.
    pub creator: String,
    /// Whether its constructor has ended.
    pub is_made: bool,
    /// The calls that have a turn.
    pub running: u32,
    /// How many may.
    pub concurrency: u32,
    /// The calls that wait for one.
    pub queued: usize,
    /// How often it has been made again.
    pub restarts: u32,
    /// How often it may be.
    pub most_restarts: u32,
}

/// One worker's account of itself. Each list of calls holds at most 1,000, oldest first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// Its process, on its own host.
    pub pid: u32,
    /// The ranks of its fixed-size group that have not joined, or are gone.
    pub missing: Vec<u32>,
    /// Whether it waits in a graceful shutdown for the rest of its fixed-size group.
    pub in_shutdown: bool,
    /// Its open links.
    pub links: Vec<LinkStatus>,
    /// At most 1,000 of its clients.
    pub clients: Vec<ClientStatus>,
    /// The calls that it runs.
    pub running: Vec<Activity<Duration, String>>,
    /// The calls that wait to run there.
    pub queued: Vec<Activity<Duration, String>>,
    /// The calls that it has made and that have not ended.
    pub outgoing: Vec<Activity<Duration, String>>,
    /// At most 1,000 streams that it writes and as many that it reads, oldest first.
    pub streams: Vec<StreamStatus>,
    /// How many it writes.
    pub streams_written: usize,
    /// At most 1,000 of the actors that it owns, the busiest first.
    pub actors: Vec<ActorStatus>,
    /// How many it owns.
    pub actors_owned: usize,
    /// The calls that it has yet to answer. Besides those listed, they may wait for a future or a reference's value.
    pub unanswered: usize,
    /// Its references.
    pub refs: Counts,
    /// Its autograd contexts.
    pub contexts: usize,
    /// Its shares in backward passes.
    pub passes: usize,
    /// The snapshots that it owns or keeps for its host: at most 1,000, largest first.
    pub snapshots: Vec<SnapshotStatus>,
    /// Bytes of memory for messages and snapshots that it keeps for reuse.
    pub pooled: usize,
}

/// What one worker has said.
pub struct Answer {
    /// The worker.
    pub card: Card,
    /// Its status, or the reason that it gave none.
    pub status: Result<Status, String>,
    /// Set if they were asked for, and it has given its status.
    pub stacks: Option<Stacks>,
}

/// Asks each worker that `store` lists for its status, and `with_stacks` for those too, allowing each answer `limit`.
/// Gives the answers by rank.
pub fn survey(
    store: Arc<dyn Store>,
    settings: &Settings,
    limit: Duration,
    with_stacks: bool,
) -> Result<Vec<Answer>, Error> {
    let directory = Directory { store, secret: settings.secret.clone() };
    let cards = directory.listed().map_err(|error| Error::Start(format!("cannot read the store: {error}")))?;
    let (host, transports, handshakes) = (host::id(), &settings.transports(), &Arc::default());
    let beacon = Beacon::light(u64::from_le_bytes(farcall_link::random())).ok();
    let answer = |(target, sealed): &(Card, bool)| {
        let (name, distance) = ("farcall status", Distance::of(target, &host, beacon.as_ref()));
        let dialer = Dialer { name, secret: &settings.secret, transports, handshakes, target, distance, limit };
        let status = if *sealed { ask(&dialer, &Purpose::Status) } else { Err(WRONG_SECRET.to_owned()) };
        let stacks = (with_stacks && status.is_ok()).then(|| ask::<Stacks>(&dialer, &Purpose::Stacks)?);
        Answer { card: target.clone(), status, stacks }
    };
    Ok(parallel::map(&cards, AT_ONCE, answer))
}

fn ask<T: DeserializeOwned>(dialer: &Dialer<'_>, purpose: &Purpose) -> Result<T, String> {
    dialer.ask(purpose).and_then(|asked| asked.read(MOST_BYTES)).map_err(|error| match error {
        DialError::Refused(_) => WRONG_SECRET.to_owned(),
        other => other.explain(dialer.target, &dialer.target.name),
    })
}
