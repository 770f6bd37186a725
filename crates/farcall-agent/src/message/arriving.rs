//! A block whose message has arrived, and that has yet to pass through its channel.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use farcall_link::Buffer;
use farcall_link::channel::{AnyChannel, Arrival, Route};
use farcall_proto::envelope::Routed;
use farcall_proto::pairing::Course;

use super::Messenger;
use super::limit::Limit;
use super::pairs::{Receipt, ReceivingEnd};
use super::transfer::Transfer;
use crate::Error;
use crate::local::Local;
use crate::net::Peer;

pub(super) struct Arriving {
    /// Its place among the message's blocks.
    pub index: u32,
    local: Arc<Local>,
    sender: Arc<Peer>,
    course: Course,
    size: u64,
    transfer: Option<Transfer>,
    /// Taken as the message arrives, so that the block outlives its sender.
    receiver: Option<ReceivingEnd>,
    receipt: Receipt,
}

impl Messenger {
    pub(super) fn expect_block(&self, sender: &Arc<Peer>, routed: Routed) -> Arriving {
        let Routed { block, channel, source, target, size, transfer, loan } = routed;
        let course = Course { channel, source, target };
        Arriving {
            index: block,
            local: self.local.clone(),
            sender: sender.clone(),
            size,
            transfer: transfer.map(|number| self.transfers.open(sender, number, size)),
            receiver: self.pairs.receiver(sender, &course),
            receipt: self.pairs.receipt(sender, loan),
            course,
        }
    }
}

impl Arriving {
    /// `first` is the block's part of the message.
    pub fn receive(mut self, first: Buffer, deadline: Option<Instant>) -> Result<Arrival, Error> {
        let limit = Limit::of_receiving(&self.local, &self.sender, deadline);
        if let Some(transfer) = &mut self.transfer {
            transfer.deadline = deadline;
        }
        let arrival = self.pass_through_channel(first).and_then(|arrival| match arrival {
            Arrival::Host(buffer) if buffer.size() as u64 != self.size => {
                Err(io::Error::other("the block has the wrong size"))
            }
            arrival => Ok(arrival),
        });
        self.receipt.settle(arrival.is_ok());
        arrival.map_err(|error| {
            let (me, Course { channel, source, target }) = (self.local.name(), &self.course);
            let failure = format!("{me} cannot receive a tensor from {source} to {target} by channel {channel}");
            match (limit.explain(&failure, error), self.sender.check_live()) {
                // Its memory has gone with it.
                (Error::Message(_), Err(lost)) if self.receiver.is_some() => lost,
                (error, _) => error,
            }
        })
    }

    fn pass_through_channel(&self, first: Buffer) -> io::Result<Arrival> {
        let (Course { channel, source, target }, pool) = (&self.course, &self.local.pool);
        if let Some(receiver) = &self.receiver {
            return receiver.get().receive(&first, self.size, pool);
        }
        let channel = self.local.config.channels.get(channel).filter(|channel| channel.serves(source, target));
        let Some(AnyChannel::Plain(channel)) = channel.map(Arc::as_ref) else {
            return Err(io::Error::other("it has no such channel"));
        };
        let mut rest = self.transfer.iter().flat_map(|transfer| std::iter::from_fn(|| transfer.next().transpose()));
        channel.receive(
            first,
            &mut rest,
            &Route { source: source.clone(), target: target.clone(), size: self.size },
            pool,
        )
    }
}
