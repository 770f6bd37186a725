//! Checks a message that has arrived, and takes in its references and its context.

use std::sync::Arc;

use farcall_link::Buffer;
use farcall_proto::envelope::Contents;
use farcall_proto::frame::Fate;
use farcall_proto::{Violation, limits};
use smallvec::SmallVec;

use super::{Incoming, Messenger};
use crate::Error;
use crate::net::Peer;

impl Messenger {
    /// Checks what a peer says of a message's parts, and takes its references in. A request `enters`
    /// its autograd context; anything else only finds one that is here.
    pub fn unpack(
        &self,
        peer: &Arc<Peer>,
        contents: Contents,
        parts: SmallVec<[Buffer; 2]>,
        enters: bool,
    ) -> Result<Incoming, Violation> {
        let Contents { format, buffers, routed, tensors, refs, context } = contents;
        Violation::check("a tensor count", tensors.len() as u64, limits::TENSORS)?;
        let mut parts = parts.into_iter();
        let body = parts
            .next()
            .filter(|_| buffers as usize <= parts.len())
            .ok_or(Violation::Malformed("message: parts are missing"))?;
        let (buffers, blocks): (Vec<_>, Vec<_>) = (parts.by_ref().take(buffers as usize).collect(), parts.collect());
        if !routed.is_sorted_by(|a, b| a.block < b.block)
            || routed.last().is_some_and(|last| last.block as usize >= blocks.len())
        {
            return Err(Violation::Malformed("list of blocks"));
        }
        let routed_size = routed.iter().fold(0, |sum: u64, routed| sum.saturating_add(routed.size));
        Violation::check("a message size", routed_size, limits::MESSAGE)?;
        for tensor in &tensors {
            let plain = blocks.get(tensor.block as usize).ok_or(Violation::Malformed("tensor descriptor"))?;
            let found = routed.binary_search_by_key(&tensor.block, |routed| routed.block);
            tensor.validate(found.map_or(plain.size() as u64, |at| routed[at].size))?;
        }
        Ok(Incoming {
            from: peer.id,
            format,
            body,
            buffers,
            tensors,
            refs: self.references.import(refs, peer.id),
            context: context.and_then(|(id, recording)| Some((self.contexts.meet(id, enters)?, recording))),
            is_partial: false,
            deadline: None,
            blocks,
            routed: routed.into_iter().map(|routed| self.expect_block(peer, routed)).collect(),
        })
    }

    /// What is left of a message whose parts did not arrive: its references, which its sender has counted.
    pub fn salvage(&self, peer: &Arc<Peer>, contents: Contents) -> Incoming {
        for routed in &contents.routed {
            drop(self.pairs.receipt(peer, routed.loan));
        }
        Incoming {
            from: peer.id,
            format: contents.format,
            body: Buffer::empty(),
            buffers: Vec::new(),
            tensors: Vec::new(),
            refs: self.references.import(contents.refs, peer.id),
            context: contents.context.and_then(|(id, recording)| Some((self.contexts.meet(id, false)?, recording))),
            is_partial: false,
            deadline: None,
            blocks: Vec::new(),
            routed: Vec::new(),
        }
    }

    /// Why the parts of a message of `size` bytes did not arrive, unless they did. Nobody hears of one that was
    /// withdrawn because its call was cancelled.
    pub fn shortage_of(&self, peer: &Peer, fate: Fate, size: u64) -> Option<Error> {
        let me = self.local.name();
        match fate {
            Fate::Whole => None,
            Fate::Refused => Some(format!("{me} has no memory for a message of {size} bytes from {}", peer.name())),
            Fate::Withdrawn => {
                Some(format!("{} had no memory to queue a message of {size} bytes for {me}", peer.name()))
            }
        }
        .map(Error::Memory)
    }
}
