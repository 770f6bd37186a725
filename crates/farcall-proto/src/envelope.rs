//! What each message says about itself. Encoded with postcard, ahead of the message's parts.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use crate::actors::{self, Charter, Handover};
use crate::backward::{Mark, MessageId, PassId};
use crate::card::Card;
use crate::contexts::{self, ContextId};
use crate::credit::{Credit, WindowId};
use crate::refs::{self, RefKey};
use crate::roster::Listing;
use crate::tensor::{Descriptor, Device};
use crate::{WorkerId, gather, pairing, share, shutdown, stream};

/// The name of the service that posts a value to a gather or a barrier.
pub const GATHER: &str = "farcall.gather";
/// The name of the service that fails unless the worker's program defines the name in the request's body.
pub const DEFINES: &str = "farcall.defines";

/// What both languages must agree on in a MessagePack body.
pub mod packed {
    /// The extension that holds a tensor's index.
    pub const TENSOR: i8 = 1;
    /// The extension that holds a reference's index.
    pub const REFERENCE: i8 = 2;
    /// How deep values may nest.
    pub const DEPTH: usize = 128;
}

/// The codes that farcall itself gives to failures, in both languages.
pub mod codes {
    /// No function has that name.
    pub const UNKNOWN_FUNCTION: &str = "unknown_function";
    /// The arguments do not fit the function.
    pub const BAD_ARGUMENTS: &str = "bad_arguments";
    /// The function panicked.
    pub const PANIC: &str = "panic";
    /// All of them.
    pub const OWN: [&str; 3] = [UNKNOWN_FUNCTION, BAD_ARGUMENTS, PANIC];
}

/// Every kind of message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Envelope {
    /// Asks for a reply.
    Request {
        /// Unique among the caller's calls.
        call: u64,
        /// Stands for the calling thread. Requests of one lane start in order.
        lane: u32,
        /// How many milliseconds the caller waits for the reply, or zero if there is no limit.
        timeout: u64,
        /// What to do.
        op: Op,
        /// The function's name. It selects the handler if the format is `Packed`, and is a label otherwise.
        function: CompactString,
        /// The arguments.
        contents: Contents,
    },
    /// Ends a call.
    Reply {
        /// The request's number.
        call: u64,
        /// Set if the call failed. The contents may then hold the exception.
        fault: Option<Fault>,
        /// The result.
        contents: Contents,
    },
    /// The gradients of one forward message.
    Gradients(PassId, MessageId, Contents),
    /// More bytes of the block with this transfer number, as the only part. No part ends the block.
    /// An empty part says that the sender has given up, and the next holds its reason.
    Chunk(u64),
    /// Has no parts.
    Control(Control),
    /// The piece of a snapshot with this index, as the only part.
    Piece(RefKey, u32),
    /// The next item of the stream that the request with this number has opened. Its reply follows the last.
    Item(u64, Contents),
    /// A handle to an actor. Its contents are only references.
    Handover(Box<Handover>, Contents),
}

impl Envelope {
    /// Whether it only passes a snapshot on, which its workers could do without each other.
    pub fn is_relayed(&self) -> bool {
        matches!(self, Self::Piece(..) | Self::Control(Control::Share(_)))
    }
}

/// What a request asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    /// Run a function and reply with its result.
    Call,
    /// The same for farcall's own short functions, which do not count against the worker's threads.
    Service,
    /// Run a function, keep its result as the value of the first reference, and reply with nothing.
    Create,
    /// Reply with the value of the first reference, once it exists.
    Fetch,
    /// As `Call`, once the value of the first reference exists.
    CallOn,
    /// As `Create`, once the value of the second reference exists.
    CreateOn,
    /// Walk on from these sent tensors, whose gradients these workers will send; reply with the edges reached.
    Discover(PassId, Vec<Mark>),
    /// Walk on from these too, and run this worker's share of a backward pass.
    Backward(PassId, Vec<Mark>),
    /// Reply with the time for which this worker's share has been at work, rather than waiting for gradients.
    Progress(PassId),
    /// Run a function that gives an iterator, send its items, and then reply with nothing.
    Stream,
    /// As `Stream`, once the value of the first reference exists.
    StreamOn,
    /// As `Create`, for an instance of an actor. If it has a name and may restart, the last reference counts its
    /// handles.
    Construct(Box<Charter>),
    /// As `CallOn`, when it has a turn of the actor that the reference stands for.
    CallActor,
    /// As `CreateOn`, likewise.
    CreateByActor,
    /// As `StreamOn`, with a turn for each item.
    StreamActor,
    /// Take this worker for lost, and reply with nothing.
    Evict(WorkerId),
}

impl Op {
    /// Whether the request runs a user's function, and so needs credit and a place.
    pub fn is_user(&self) -> bool {
        matches!(self, Self::Call | Self::CallOn | Self::CallActor) || self.creates() || self.streams()
    }

    /// Whether the result becomes the value of the first reference.
    pub fn creates(&self) -> bool {
        matches!(self, Self::Create | Self::CreateOn | Self::Construct(_) | Self::CreateByActor)
    }

    /// Whether items come before the reply.
    pub fn streams(&self) -> bool {
        matches!(self, Self::Stream | Self::StreamOn | Self::StreamActor)
    }

    /// Whether the request runs a method of an actor, and so waits for a turn.
    pub fn takes_turn(&self) -> bool {
        matches!(self, Self::CallActor | Self::CreateByActor | Self::StreamActor)
    }

    /// The index of the reference whose value must exist before the request starts.
    pub fn subject(&self) -> Option<usize> {
        match self {
            Self::Fetch | Self::CallOn | Self::StreamOn | Self::CallActor | Self::StreamActor => Some(0),
            Self::CreateOn | Self::CreateByActor => Some(1),
            _ => None,
        }
    }
}

/// How a message's body is encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// A pickle, or a shorter form of one, which only a Python worker can read.
    #[default]
    Pickle,
    /// MessagePack, which any worker can read.
    Packed,
    /// For agents only. In a fetch, the [`share::Pieces`] that are wanted if the value is a snapshot. In its reply,
    /// a [`share::Offer`].
    Snapshot,
}

/// Describes a message's parts: the body, then `buffers` plain buffers, then one for each block.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    /// The body's encoding.
    pub format: Format,
    /// How many buffers the body keeps out of band.
    pub buffers: u32,
    /// Those blocks that are not simply their part's bytes in host memory.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ crate::limits::TENSORS }, _, _, _>")]
    pub routed: Vec<Routed>,
    /// The tensors that the body refers to by index.
    #[serde(deserialize_with = "crate::bounded::at_most::<{ crate::limits::TENSORS }, _, _, _>")]
    pub tensors: Vec<Descriptor>,
    /// The references that the body refers to by index, and whether each is live.
    pub refs: Vec<(RefKey, bool)>,
    /// The autograd context, and whether gradients are being recorded in it.
    pub context: Option<(ContextId, bool)>,
}

/// A block of tensor memory that a channel other than the plain one carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routed {
    /// The block's index.
    pub block: u32,
    /// The channel's name.
    pub channel: CompactString,
    /// Where the block was.
    pub source: Device,
    /// Where it must arrive.
    pub target: Device,
    /// Its size there.
    pub size: u64,
    /// The number of the chunks that follow this message, if any do.
    pub transfer: Option<u64>,
    /// The number under which to settle the block, if its channel wants to know what became of it.
    pub loan: Option<u64>,
}

/// Why a call failed on the callee.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// The same for people.
    pub message: String,
    /// What the function has given with its error, for programs to match on.
    pub given_code: Option<Box<str>>,
}

/// What went wrong with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    /// The function raised or returned an error.
    Handler,
    /// No function has that name.
    UnknownFunction,
    /// The arguments cannot be decoded, or do not fit the function.
    Arguments,
    /// The callee could not run the function, or could not send its result.
    Agent,
    /// The call needed this other worker, which is gone.
    Lost(WorkerId),
    /// There was no memory for the request or for its result.
    Memory,
    /// A wait that was part of the call ran out of time.
    Timeout,
    /// The function panicked.
    Panic,
    /// This worker is leaving, and the function has not run.
    Refused(WorkerId),
}

impl Fault {
    /// A fault of `kind`.
    pub fn new(kind: FaultKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), given_code: None }
    }

    /// The function's code, or else farcall's own for this kind.
    pub fn code(&self) -> Option<&str> {
        match self.kind {
            FaultKind::UnknownFunction => Some(codes::UNKNOWN_FUNCTION),
            FaultKind::Arguments => Some(codes::BAD_ARGUMENTS),
            FaultKind::Panic => Some(codes::PANIC),
            _ => self.given_code.as_deref(),
        }
    }
}

/// Messages between agents. They never wait for credit, and need no handler thread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Control {
    /// Returns credit.
    Grant(WindowId, Credit),
    /// Drops the call with this number if it has not started. It follows the request.
    Cancel(u64),
    /// About references.
    Refs(refs::Note),
    /// About autograd contexts.
    Contexts(contexts::Note),
    /// About the end of a fixed-size group.
    Shutdown(shutdown::Note),
    /// Ends a backward pass, for this reason.
    Abort(PassId, String),
    /// From rank 0 while the group forms: these ranks have not come.
    Missing(Vec<u32>),
    /// The members of a fixed-size group, or why it cannot form.
    Roster(Result<Listing, String>),
    /// The sender's last message.
    Goodbye {
        /// Whether every reference that it forwarded has landed.
        settled: bool,
        /// Whether the whole group has finished.
        finished: bool,
        /// Whether it has answered each call of the receiver's that it has started, streams apart.
        answered: bool,
    },
    /// About a barrier or an all-gather.
    Gather(gather::Note),
    /// About a peer channel.
    Pairing(Box<pairing::Note>),
    /// About a snapshot.
    Share(Box<share::Note>),
    /// Lets the stream that the request with this number has opened go on.
    Pull(u64, stream::Grant),
    /// As `Cancel`, but a function that has started is not told.
    Expire(u64),
    /// About an actor.
    Actors(Box<actors::Note>),
    /// To a client: members, and whether each is live. It is told of all at first, and then of each newcomer.
    Members(Vec<(Card, bool)>),
}
