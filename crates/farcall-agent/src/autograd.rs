//! Distributed autograd: the contexts that this worker keeps, and the backward passes that run in them.

mod pass;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use farcall_proto::WorkerId;
use farcall_proto::backward::{MessageId, PassId};
use farcall_proto::contexts::{ContextId, Contexts, Note};
use farcall_proto::envelope::Control;
use parking_lot::Mutex;

use crate::net::Urgency;
use crate::{Agent, Error, Value};
pub use pass::{Graph, Pass};

/// Bits of a context's number below the creator's rank.
const SERIAL_BITS: u32 = 48;

pub(crate) struct Autograd {
    contexts: Mutex<Contexts<Arc<Context>>>,
    serials: AtomicU64,
    clock: AtomicU64,
    passes: Mutex<BTreeMap<PassId, pass::Share>>,
}

impl Autograd {
    pub fn new(me: WorkerId) -> Self {
        // Starting at random keeps a restarted worker's numbers apart from its predecessor's.
        let first = u64::from_le_bytes(farcall_link::random()) >> (64 - SERIAL_BITS + 1);
        Self {
            contexts: Mutex::new(Contexts::new(me)),
            serials: first.into(),
            clock: 0.into(),
            passes: Mutex::default(),
        }
    }
}

/// One worker's part of an autograd context.
pub struct Context {
    id: ContextId,
    callees: Mutex<BTreeSet<u32>>,
    /// Whatever the runtime records in the context.
    pub state: OnceLock<Value>,
}

impl Context {
    fn new(id: ContextId) -> Arc<Self> {
        Arc::new(Self { id, callees: Mutex::default(), state: OnceLock::new() })
    }

    /// The context's number and creator.
    pub fn id(&self) -> ContextId {
        self.id
    }

    /// The ranks that this worker has called within the context.
    pub fn callees(&self) -> Vec<u32> {
        self.callees.lock().iter().copied().collect()
    }

    pub(crate) fn note_callee(&self, callee: WorkerId) {
        self.callees.lock().insert(callee.rank);
    }
}

impl Agent {
    /// Opens a context, which lasts until it is released or this worker is lost.
    pub fn open_context(&self) -> Result<Arc<Context>, Error> {
        self.check_running()?;
        let serial = self.autograd.serials.fetch_add(1, Relaxed) % (1 << SERIAL_BITS);
        let context =
            Context::new(ContextId { number: u64::from(self.id().rank) << SERIAL_BITS | serial, creator: self.id() });
        self.autograd.contexts.lock().open(context.id.number, context.clone());
        Ok(context)
    }

    /// The context with this number.
    pub fn context(&self, number: u64) -> Result<Arc<Context>, Error> {
        self.check_running()?;
        self.autograd.contexts.lock().get(number).cloned().ok_or(Error::UnknownContext(number))
    }

    /// The numbers of the contexts that are here.
    pub fn context_numbers(&self) -> Vec<u64> {
        self.autograd.contexts.lock().states().map(|context| context.id.number).collect()
    }

    /// Ends a context here, and everywhere if this worker opened it. The caller drops what is returned.
    pub fn release_context(&self, number: u64) -> Result<Arc<Context>, Error> {
        self.check_running()?;
        self.with_contexts(|contexts| contexts.release(number)).ok_or(Error::UnknownContext(number))
    }

    /// Stamps a message whose tensors need gradients.
    pub fn stamp(&self) -> MessageId {
        MessageId { time: self.autograd.clock.fetch_add(1, Relaxed).wrapping_add(1), sender: self.id() }
    }

    /// Notes the stamp of a message whose tensors are about to be used.
    pub fn witness(&self, message: MessageId) {
        self.autograd.clock.fetch_max(message.time, Relaxed);
    }

    fn with_contexts<T>(&self, change: impl FnOnce(&mut Contexts<Arc<Context>>) -> T) -> T {
        let mut contexts = self.autograd.contexts.lock();
        let (result, notes) = (change(&mut contexts), contexts.notes());
        drop(contexts);
        notes.into_iter().for_each(|(to, note)| self.tell_worker(to, Control::Contexts(note), Urgency::Soon));
        result
    }

    /// The context that a message carries. It is made here only if the message `enters` it.
    pub(crate) fn meet_context(&self, id: ContextId, enters: bool) -> Option<Arc<Context>> {
        let creator = self.peer(id.creator);
        self.with_contexts(|contexts| match enters && !creator.is_gone() {
            true => contexts.meet(id, || Context::new(id)).cloned(),
            false => contexts.get(id.number).cloned(),
        })
    }

    pub(crate) fn take_context_note(&self, from: WorkerId, note: Note) {
        self.with_contexts(|contexts| contexts.receive(from, note))
            .into_iter()
            .for_each(|context| self.discard(context));
    }

    /// Drops the contexts and fails the passes of the workers that are `lost`.
    pub(crate) fn lose_autograd(&self, lost: impl Fn(WorkerId) -> bool) {
        self.with_contexts(|contexts| contexts.lose(&lost)).into_iter().for_each(|context| self.discard(context));
        self.review_passes(lost);
    }
}
