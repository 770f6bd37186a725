//! The owner's side: making a snapshot, and offering it to those who fetch it.

use std::io;
use std::sync::Arc;

use farcall_link::Part;
use farcall_link::channel::Block;
use farcall_link::region::{self, Region};
use farcall_proto::envelope::Format;
use farcall_proto::refs::RefId;
use farcall_proto::share::{Manifest, Offer, Pieces, Supply};
use farcall_proto::{decode, encode};

use super::Snapshots;
use super::host::{Memory, shortage};
use super::reading::own_bytes;
use crate::local::deadline;
use crate::message::Limit;
use crate::{Error, Incoming, Outgoing, Ref};

/// Reads a block that lies on an accelerator: gives its bytes to the second argument, chunk by chunk.
pub type Download<'d> = dyn FnMut(&Block<'_>, &mut dyn FnMut(Part<'_>) -> io::Result<()>) -> io::Result<()> + 'd;

/// The value of a reference that [`Agent::share`](crate::Agent::share) has made.
pub struct Snapshot {
    snapshots: Arc<Snapshots>,
    id: RefId,
    manifest: Manifest,
    refs: Vec<Ref>,
    region: Memory,
}

impl Snapshots {
    pub fn share(
        self: &Arc<Self>,
        message: Outgoing<'_>,
        is_divisible: bool,
        download: &mut Download<'_>,
    ) -> Result<Ref, Error> {
        self.local.check_running()?;
        self.messenger.check(&message)?;
        let Outgoing { format, body, buffers, blocks, mut tensors, refs, .. } = message;
        for tensor in &mut tensors {
            tensor.requires_grad = false;
        }
        let head: Vec<&Part<'_>> = std::iter::once(&body).chain(&buffers).collect();
        let lengths = head.iter().map(|part| part.size()).chain(blocks.iter().map(|(_, _, size)| *size)).collect();
        let manifest = Manifest { format, lengths, buffers: buffers.len() as u32, tensors, is_divisible };
        let blocks = blocks.iter().map(|(block, ..)| block).collect();
        let region = Arc::new(self.capture(&manifest, head, blocks, download)?);

        let reference = self.references.create(self.local.id());
        let id = reference.key().id;
        self.update(|machine| machine.publish(id, region.size(), region.clone()));
        reference.fulfil(Ok(Arc::new(Snapshot { snapshots: self.clone(), id, manifest, refs, region })));
        Ok(reference)
    }

    fn capture(
        &self,
        manifest: &Manifest,
        head: Vec<&Part<'_>>,
        blocks: Vec<&Block<'_>>,
        download: &mut Download<'_>,
    ) -> Result<Region, Error> {
        let no_memory = |error| Error::Memory(shortage(&self.local, manifest.size(), &error));
        let mut spans = manifest.spans();
        let mut on_host: Vec<_> = head.into_iter().zip(&mut spans).map(|(part, span)| (span.start, part)).collect();
        let mut elsewhere = Vec::new();
        for (block, span) in blocks.into_iter().zip(spans) {
            match block {
                Block::Host(part) => on_host.push((span.start, part)),
                Block::Foreign(_) => elsewhere.push((block, span)),
            }
        }
        let mut region = self.regions.take(manifest.size()).map_err(no_memory)?;
        region.fill(&on_host).map_err(no_memory)?;

        let me = self.network.peer(self.local.id());
        let limit = Limit::of_sending(&self.local, &me, deadline(self.local.timeout()));
        for (block, mut left) in elsewhere {
            let mut put = |chunk: Part<'_>| {
                let offset = left.start;
                left.start += chunk.size();
                if left.start <= left.end { region.put(offset, &chunk) } else { Err(io::ErrorKind::InvalidData.into()) }
            };
            download(block, &mut put).map_err(|error| limit.explain("cannot copy a tensor from its device", error))?;
        }
        Ok(region)
    }
}

impl Snapshot {
    /// The message that was shared. What is written to it stays in it.
    pub fn open(&self) -> Result<Incoming, Error> {
        let (local, size) = (&self.snapshots.local, self.region.size());
        local.check_running()?;
        let bytes = own_bytes(&self.region, &Pieces::all(size));
        let bytes = bytes.map_err(|error| Error::Memory(shortage(local, size, &error)))?;
        Ok(Incoming::of_snapshot(local.id(), self.manifest.clone(), bytes, self.refs.clone()))
    }

    /// Whether the agent can answer this fetch. The runtime must if it names a function, or cannot read the format.
    pub(crate) fn answers(&self, fetch: &Incoming) -> bool {
        match fetch.format {
            _ if self.manifest.format == Format::Packed => true,
            Format::Snapshot => true,
            Format::Pickle => fetch.body.is_empty(),
            Format::Packed => false,
        }
    }

    pub(crate) fn offer(&self, fetch: &Incoming) -> Outgoing<'_> {
        let size = self.region.size();
        let asked = (fetch.format == Format::Snapshot).then(|| decode(&fetch.body, "list of pieces").ok()).flatten();
        let pieces = asked.map_or_else(|| Pieces::all(size), |asked| self.manifest.needed_for(&asked));
        let (supply, buffers) = match size <= region::SMALL {
            true => (Supply::Attached, vec![self.region.part(0..size)]),
            false => (self.snapshots.update(|machine| machine.supply(self.id, fetch.from)), Vec::new()),
        };
        let body = Part::owned(encode(&Offer { manifest: &self.manifest, pieces, supply }));
        let refs = fetch.refs[..1].iter().chain(&self.refs).cloned().collect();
        Outgoing { format: Format::Snapshot, body, buffers, refs, ..Outgoing::default() }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !self.snapshots.local.is_stopped() {
            self.snapshots.update(|machine| machine.withdraw(self.id));
        }
    }
}
