//! What a worker is doing. It is answered without the runtime, so also while Python is stuck.

use std::fmt;
use std::time::Duration;

use compact_str::CompactString;
use farcall_proto::WorkerId;
use farcall_proto::refs::Counts;
use serde::{Deserialize, Serialize};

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
