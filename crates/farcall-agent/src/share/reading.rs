//! The reader's side: from the owner's offer to the end of the fetch.

use std::io;
use std::sync::Arc;

use farcall_link::Buffer;
use farcall_link::region::View;
use farcall_proto::envelope::Control;
use farcall_proto::share::{Failure, Found, Location, Manifest, Note, Offer, Pieces, Supply};
use farcall_proto::{Violation, WorkerId, decode};

use super::Snapshots;
use super::host::{Memory, shortage};
use crate::net::Urgency;
use crate::{Error, Incoming, Ref, Reply};

/// A fetch whose offer has come.
pub(super) struct Reading {
    call: u64,
    /// Keeps the snapshot until its bytes are here, even if the call has ended meanwhile.
    subject: Ref,
    manifest: Manifest,
    refs: Vec<Ref>,
    /// Those that are wanted.
    pieces: Pieces,
    /// Whether the owner waits to hear that it has ended.
    is_counted: bool,
}

/// A region of this worker's, as a reader's own: mapped if it can be, and otherwise with these `pieces` copied.
pub(super) fn own_bytes(region: &Memory, pieces: &Pieces) -> io::Result<Buffer> {
    match region.view() {
        Some(Ok(view)) => view.map(),
        _ => region.copy(pieces.spans(region.size())),
    }
}

impl Snapshots {
    /// Takes the reply to a fetch, which the snapshot's owner has sent.
    pub fn take_offer(
        self: &Arc<Self>,
        owner: WorkerId,
        call: u64,
        reply: Result<Incoming, Error>,
    ) -> Result<(), Violation> {
        let mut reply = match reply {
            Ok(reply) => reply,
            Err(shortage) => {
                self.tell_finished(owner);
                self.caller.finish(call, owner, Err(shortage));
                return Ok(());
            }
        };
        let Offer::<Manifest> { manifest, pieces, supply } = decode(&reply.body, "offer")?;
        manifest.validate()?;
        let mut refs = reply.refs.into_iter();
        let subject = refs.next().filter(|subject| subject.key().owner == owner);
        let subject = subject.ok_or(Violation::Malformed("offer: it lacks its reference"))?;
        let pieces = pieces.common(&Pieces::all(manifest.size()));
        let is_counted = supply != Supply::Attached;
        let reading = Reading { call, subject, manifest, refs: refs.collect(), pieces, is_counted };
        match supply {
            Supply::Attached => {
                let bytes = reply.buffers.pop().filter(|bytes| bytes.size() as u64 == reading.manifest.size());
                self.finish(reading, Ok(bytes.ok_or(Violation::Malformed("offer: it lacks its bytes"))?), true);
            }
            Supply::Mapped(location) => self.map(reading, owner, &location),
            Supply::Kept(keeper) => self.read_from(reading, keeper),
        }
        Ok(())
    }

    fn read_from(self: &Arc<Self>, reading: Reading, keeper: WorkerId) {
        let (call, key, size) = (reading.call, reading.subject.key(), reading.manifest.size());
        let pieces = reading.pieces.clone();
        let _repeated = self.readings.lock().insert(call, reading);
        self.update(|machine| machine.read(call, key, size, &pieces, keeper));
    }

    pub(super) fn take_outcome(self: &Arc<Self>, call: u64, outcome: Result<Found<Memory>, Failure>) {
        let Some(reading) = self.readings.lock().remove(&call) else { return };
        match outcome {
            Ok(Found::There(keeper, location)) => self.map(reading, keeper, &location),
            Ok(Found::Here(region)) => self.open_own(reading, region),
            Err(Failure::Memory(text)) => self.fail(&reading, Error::Memory(text)),
            Err(Failure::Gone) => {
                let freed = Error::Message("the snapshot's owner no longer has it".into());
                self.fail(&reading, self.network.peer(reading.owner()).check_live().err().unwrap_or(freed));
            }
        }
    }

    /// Maps another worker's copy. Only the owner's is sure to be whole, and to last while there is a reference.
    fn map(self: &Arc<Self>, reading: Reading, keeper: WorkerId, location: &Location) {
        let view = match View::open(location, reading.manifest.size()) {
            Ok(view) => view,
            Err(error) => {
                tracing::debug!("{} cannot map its host's copy of a snapshot: {error}", self.local.name());
                return self.read_from(reading, self.local.id());
            }
        };
        let (bytes, is_owners) = (view.map(), keeper == reading.owner());
        if !is_owners
            && bytes.is_ok()
            && let Ok(pin) = view.pin()
        {
            self.references.attach(reading.subject.key(), keeper, Box::new(pin));
        }
        self.finish(reading, bytes, is_owners);
    }

    fn open_own(self: &Arc<Self>, reading: Reading, region: Memory) {
        let view = region.view().and_then(Result::ok);
        let (this, is_mapped) = (self.clone(), view.is_some());
        let open = move || {
            let bytes = view.map_or_else(|| region.copy(reading.pieces.spans(region.size())), |view| view.map());
            let is_owner = reading.owner() == this.local.id();
            if !is_owner && bytes.is_ok() {
                this.references.attach(reading.subject.key(), this.local.id(), Box::new(region));
            }
            this.finish(reading, bytes, is_owner && is_mapped);
        };
        if is_mapped {
            return open();
        }
        // A copy takes too long for a thread that reads a link.
        let runtime = self.local.runtime.clone();
        self.scheduler.spawn(move || runtime.leave(Box::new(open)));
    }

    /// `is_whole` says that the bytes include those which were not wanted.
    fn finish(&self, reading: Reading, bytes: io::Result<Buffer>, is_whole: bool) {
        let (owner, size) = (reading.owner(), reading.manifest.size());
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(error) => return self.fail(&reading, Error::Memory(shortage(&self.local, size, &error))),
        };
        let Reading { call, subject, manifest, refs, pieces, is_counted } = reading;
        if is_counted {
            self.tell_finished(owner);
        }
        // Its user may drop the last reference as soon as the call ends, and expect the snapshot to go.
        drop(subject);
        let mut message = Incoming::of_snapshot(owner, manifest, bytes, refs);
        message.is_partial = !is_whole && pieces != Pieces::all(size);
        self.caller.finish(call, owner, Ok(Reply { fault: None, message }));
    }

    fn fail(&self, reading: &Reading, error: Error) {
        if reading.is_counted {
            self.tell_finished(reading.owner());
        }
        self.caller.finish(reading.call, reading.owner(), Err(error));
    }

    fn tell_finished(&self, owner: WorkerId) {
        self.network.tell_worker(owner, Control::Share(Note::Finished.into()), Urgency::Soon);
    }
}

impl Reading {
    fn owner(&self) -> WorkerId {
        self.subject.key().owner
    }
}
