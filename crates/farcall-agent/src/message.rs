//! A message as the runtime sees it, and its way through the channels.

mod arriving;
mod chores;
mod limit;
mod pack;
mod pairs;
pub(crate) mod routes;
mod send;
mod transfer;
mod unpack;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use farcall_link::channel::{Arrival, Block};
use farcall_link::{Buffer, Part};
use farcall_proto::WorkerId;
use farcall_proto::envelope::Format;
use farcall_proto::refs::Status;
use farcall_proto::share::Manifest;
use farcall_proto::tensor::{Descriptor, Device};

use crate::autograd::ContextTable;
use crate::local::Local;
use crate::net::Network;
use crate::refs::References;
use crate::scheduler::Scheduler;
use crate::{Context, Error, Ref};
use arriving::Arriving;
pub(crate) use limit::Limit;
pub(crate) use pack::trailing_size;
use pairs::Pairs;
use send::OwnBacklog;
pub(crate) use send::{ROOM_POLL, fresh_lane, own_lane, window_of};
use transfer::Transfers;

/// Which way a message goes through the device map between a caller and its callee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Through the sender's map for the receiver.
    Request,
    /// Through the inverse of the receiver's map for the sender.
    Reply,
}

/// A message to send. It is captured by the time the sending method returns.
#[derive(Default)]
pub struct Outgoing<'a> {
    /// The body's encoding.
    pub format: Format,
    /// The encoded value.
    pub body: Part<'a>,
    /// Plain bytes that the body keeps out of band.
    pub buffers: Vec<Part<'a>>,
    /// Tensor memory, with its device and size.
    pub blocks: Vec<(Block<'a>, Device, u64)>,
    /// Views of the blocks.
    pub tensors: Vec<Descriptor>,
    /// The references in the body.
    pub refs: Vec<Ref>,
    /// The autograd context, and whether gradients are being recorded in it.
    pub context: Option<(Arc<Context>, bool)>,
    /// Set by a sender that [`Agent::is_quick`](crate::Agent::is_quick) has told that there is room, and that therefore cannot wait for it.
    pub admitted: bool,
}

/// A message that has arrived.
pub struct Incoming {
    /// Its sender.
    pub from: WorkerId,
    /// The body's encoding.
    pub format: Format,
    /// The encoded value.
    pub body: Buffer,
    /// Plain bytes that the body keeps out of band.
    pub buffers: Vec<Buffer>,
    /// Views of the [blocks](Self::take_blocks), each checked to lie within its block.
    pub tensors: Vec<Descriptor>,
    /// The references in the body. Use none before [`confirm`](Self::confirm).
    pub refs: Vec<Ref>,
    /// The autograd context if it has not ended, and whether gradients are being recorded in it.
    pub context: Option<(Arc<Context>, bool)>,
    /// Set for a snapshot of which only some bytes were asked for and are here. They are counted from the body's first.
    pub is_partial: bool,
    deadline: Option<Instant>,
    blocks: Vec<Buffer>,
    routed: Vec<Arriving>,
}

impl Incoming {
    /// The message that lies in `bytes`. The manifest must be valid, and of their size.
    pub(crate) fn of_snapshot(owner: WorkerId, manifest: Manifest, bytes: Buffer, refs: Vec<Ref>) -> Self {
        let mut parts = bytes.split(manifest.spans().map(|span| span.start as usize..span.end as usize));
        let body = parts.next().expect("a valid manifest has a body");
        let (buffers, blocks) = (parts.by_ref().take(manifest.buffers as usize).collect(), parts.collect());
        Self {
            from: owner,
            format: manifest.format,
            body,
            buffers,
            tensors: manifest.tensors,
            refs,
            context: None,
            is_partial: false,
            deadline: None,
            blocks,
            routed: Vec::new(),
        }
    }

    /// Whether [`confirm`](Self::confirm) and [`take_blocks`](Self::take_blocks) will not wait.
    pub fn is_whole(&self) -> bool {
        self.routed.is_empty() && self.refs.iter().all(|reference| reference.status() != Status::Unconfirmed)
    }

    /// Whether it has neither references nor blocks that a channel must deliver, and so is whole at once.
    pub(crate) fn is_plain(&self) -> bool {
        self.routed.is_empty() && self.refs.is_empty()
    }

    pub(crate) fn has_routed_blocks(&self) -> bool {
        !self.routed.is_empty()
    }

    /// Waits until the owner of each reference knows of this holder, or is lost.
    pub fn confirm(&self) -> Result<(), Error> {
        self.refs.iter().try_for_each(|reference| reference.confirm(self.deadline))
    }

    /// Makes the blocks and confirmations that are still coming due by `deadline`.
    pub(crate) fn expire_at(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    /// The tensor memory, each block on its target device. Waits for those that are still coming.
    pub fn take_blocks(&mut self) -> Result<Vec<Arrival>, Error> {
        let mut routed = std::mem::take(&mut self.routed).into_iter().peekable();
        let arrive = |(first, index): (Buffer, u32)| match routed.next_if(|next| next.index == index) {
            Some(block) => block.receive(first, self.deadline),
            None => Ok(Arrival::Host(first)),
        };
        std::mem::take(&mut self.blocks).into_iter().zip(0..).map(arrive).collect()
    }
}

/// Turns the runtime's messages into envelopes and parts, sends them, and turns them back.
pub(crate) struct Messenger {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    references: Arc<References>,
    contexts: Arc<ContextTable>,
    pub transfers: Arc<Transfers>,
    pub pairs: Arc<Pairs>,
    pub queued_for_self: OwnBacklog,
    warned_of_backlog: AtomicBool,
}

impl Messenger {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        references: &Arc<References>,
        contexts: &Arc<ContextTable>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            references: references.clone(),
            contexts: contexts.clone(),
            transfers: Transfers::new(local, scheduler),
            pairs: Pairs::new(local, scheduler, network),
            queued_for_self: OwnBacklog::default(),
            warned_of_backlog: AtomicBool::new(false),
        })
    }
}
