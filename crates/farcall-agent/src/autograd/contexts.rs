//! The autograd contexts that are open here, and the clock that orders their messages.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use farcall_proto::WorkerId;
use farcall_proto::backward::{Lineage, MessageId, PassId};
use farcall_proto::contexts::{ContextId, Contexts, Note};
use farcall_proto::envelope::Control;
use parking_lot::Mutex;

use super::Gradients;
use crate::local::Local;
use crate::net::{Network, Urgency};
use crate::scheduler::Scheduler;
use crate::{Error, Value};

/// Bits of a context's number below the creator's rank.
const SERIAL_BITS: u32 = 48;
/// Gradients that come early beyond so many messages are dropped, and their pass times out.
const MOST_EARLY: usize = 1 << 20;

/// One worker's part of an autograd context.
pub struct Context {
    id: ContextId,
    is_orphan: AtomicBool,
    callees: Mutex<BTreeSet<u32>>,
    /// Gradients that have come before the leader's word of their pass.
    early: Mutex<Vec<(PassId, Gradients)>>,
    /// What this worker knows of how the context's tensors were made.
    pub lineage: Mutex<Lineage>,
    /// Whatever the runtime records in the context.
    pub state: OnceLock<Value>,
}

impl Context {
    fn new(id: ContextId) -> Arc<Self> {
        let (is_orphan, callees, early, lineage, state) = Default::default();
        Arc::new(Self { id, is_orphan, callees, early, lineage, state })
    }

    /// Whether this worker has lost the creator, and so keeps the context only for the calls that run in it. They are
    /// still recorded, so that a pass which needs them comes here and fails, rather than stop short.
    pub fn is_orphan(&self) -> bool {
        self.is_orphan.load(Relaxed)
    }

    fn orphaned(self: Arc<Self>) -> Arc<Self> {
        self.is_orphan.store(true, Relaxed);
        self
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

    /// Those of a pass that has failed stay until the context ends.
    pub(super) fn keep_early(&self, pass: PassId, gradients: Gradients) {
        let mut early = self.early.lock();
        if early.len() < MOST_EARLY {
            early.push((pass, gradients));
        }
    }

    pub(super) fn take_early(&self, pass: PassId) -> Vec<Gradients> {
        self.early.lock().extract_if(.., |(of, _)| *of == pass).map(|(_, gradients)| gradients).collect()
    }
}

pub(crate) struct ContextTable {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    network: Arc<Network>,
    machine: Mutex<Contexts<Arc<Context>>>,
    serials: AtomicU64,
    clock: AtomicU64,
}

impl ContextTable {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>, network: &Arc<Network>) -> Arc<Self> {
        // Starting at random keeps a restarted worker's numbers apart from its predecessor's.
        let first = u64::from_le_bytes(farcall_link::random()) >> (64 - SERIAL_BITS + 1);
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            machine: Mutex::new(Contexts::new(local.id())),
            serials: first.into(),
            clock: 0.into(),
        })
    }

    pub fn open(&self) -> Result<Arc<Context>, Error> {
        self.local.check_running()?;
        let (creator, serial) = (self.local.id(), self.serials.fetch_add(1, Relaxed) % (1 << SERIAL_BITS));
        // A client's numbers too must fit in the signed integers that torch has for them.
        let rank = if creator.is_client() { i16::MAX as u64 } else { creator.rank.into() };
        let context = Context::new(ContextId { number: rank << SERIAL_BITS | serial, creator });
        self.machine.lock().open(context.id.number, context.clone());
        Ok(context)
    }

    pub fn get(&self, number: u64) -> Result<Arc<Context>, Error> {
        self.local.check_running()?;
        self.machine.lock().get(number).cloned().ok_or(Error::UnknownContext(number))
    }

    pub fn count(&self) -> usize {
        self.machine.lock().states().len()
    }

    pub fn release(&self, number: u64) -> Result<Arc<Context>, Error> {
        self.local.check_running()?;
        self.update(|machine| machine.release(number)).ok_or(Error::UnknownContext(number))
    }

    pub fn stamp(&self) -> MessageId {
        MessageId { time: self.clock.fetch_add(1, Relaxed).wrapping_add(1), sender: self.local.id() }
    }

    pub fn witness(&self, message: MessageId) {
        self.clock.fetch_max(message.time, Relaxed);
    }

    /// The context that a message carries. It is made here only if the message `enters` it.
    pub fn meet(&self, id: ContextId, enters: bool) -> Option<Arc<Context>> {
        let creator = self.network.peer(id.creator);
        self.update(|machine| match enters {
            true if creator.is_gone() => Some(Context::new(id).orphaned()),
            true => machine.meet(id, || Context::new(id)).cloned(),
            false => machine.get(id.number).cloned(),
        })
    }

    pub fn receive(&self, from: WorkerId, note: Note) {
        if let Some(ended) = self.update(|machine| machine.receive(from, note)) {
            self.scheduler.discard(ended);
        }
    }

    /// Drops the contexts of the workers that are `lost`.
    pub fn lose(&self, lost: impl Fn(WorkerId) -> bool) {
        // Marked under the lock, so that whoever misses one in the table sees that it is an orphan.
        let orphans: Vec<_> = self.update(|machine| machine.lose(lost).into_iter().map(Context::orphaned).collect());
        for ended in orphans {
            self.scheduler.discard(ended);
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Contexts<Arc<Context>>) -> T) -> T {
        let mut machine = self.machine.lock();
        let (result, notes) = (change(&mut machine), machine.notes());
        drop(machine);
        for (to, note) in notes {
            self.network.tell_worker(to, Control::Contexts(note), Urgency::Soon);
        }
        result
    }
}
