//! A reference as the runtime holds it.

use std::sync::Arc;
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::envelope::{Fault, FaultKind};
use farcall_proto::refs::{RefKey, Status};

use super::{Machine, References, Slot};
use crate::local::{KeptAgent, deadline};
use crate::scheduler::{Lane, Work};
use crate::{Agent, Error, Value};

/// A handle to a value on some worker. The value lives while a handle does, on any live worker.
#[derive(Clone)]
pub struct Ref(Arc<Handle>);

struct Handle {
    references: Arc<References>,
    agent: KeptAgent,
    key: RefKey,
    /// False for a reference that was dead when it arrived.
    counted: bool,
    /// Set on the owner.
    slot: Option<Arc<Slot>>,
}

impl Handle {
    fn uncount(&mut self, free: impl Fn(&References, Value)) {
        let references = &self.references;
        if std::mem::take(&mut self.counted) && !references.local.is_stopped() {
            references.update_freeing_with(|machine| machine.drop_handle(self.key), |value| free(references, value));
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.uncount(|references, value| references.scheduler.discard(value));
    }
}

impl Ref {
    pub(super) fn new(references: &Arc<References>, machine: &Machine, key: RefKey, counted: bool) -> Self {
        let is_owned = counted && key.owner == references.local.id();
        let slot = if is_owned { machine.place(key.id).cloned() } else { None };
        Self(Arc::new(Handle {
            references: references.clone(),
            agent: references.local.keep_agent(),
            key,
            counted,
            slot,
        }))
    }

    /// The value's owner and id.
    pub fn key(&self) -> RefKey {
        self.0.key
    }

    /// The agent that holds this handle.
    pub fn agent(&self) -> &Arc<Agent> {
        self.0.agent.get()
    }

    /// Whether the owner keeps the value for this handle.
    pub fn status(&self) -> Status {
        let Handle { references, key, counted, slot, .. } = &*self.0;
        if !counted || references.local.is_stopped() {
            Status::Gone
        } else if slot.is_some() {
            Status::Live
        } else {
            references.machine.lock().status(*key)
        }
    }

    /// Says why the reference cannot be used, if it cannot.
    pub fn check(&self) -> Result<(), Error> {
        let References { local, network, .. } = self.references();
        local.check_running()?;
        if self.status() == Status::Gone {
            let owner = network.peer(self.key().owner);
            owner.check_live()?;
            let cause = "the worker that passed this reference on had lost it, so the value was not kept";
            return Err(network.error_of(Fault::new(FaultKind::Lost(owner.id), cause)));
        }
        Ok(())
    }

    /// On the owner: the value, or why there is none, if that is known yet.
    pub fn value(&self) -> Option<Result<Value, Error>> {
        let References { local, network, .. } = self.references();
        let Some(slot) = self.slot().filter(|_| !local.is_stopped()) else {
            return Some(self.check().and(Err(Error::Message("the value lives on another worker".into()))));
        };
        match slot.value()? {
            Err(Error::Fault(fault)) => Some(Err(network.error_of(fault))),
            outcome => Some(outcome),
        }
    }

    /// On the owner: waits for the value.
    pub fn await_value(&self, deadline: Option<Instant>) -> Result<Value, Error> {
        let References { scheduler, changed, .. } = self.references();
        scheduler.wait(changed, deadline, "a reference's value to be made", || self.value())?
    }

    /// Drops this handle on a thread that may drop the runtime's values, so that the value goes at once
    /// if this was the last.
    pub fn release(self) {
        if let Some(mut handle) = Arc::into_inner(self.0) {
            handle.uncount(|_, value| drop(value));
        }
    }

    fn references(&self) -> &References {
        &self.0.references
    }

    fn slot(&self) -> Option<&Slot> {
        self.0.slot.as_deref()
    }

    pub(super) fn is_counted(&self) -> bool {
        self.0.counted
    }

    pub(crate) fn belongs_to(&self, references: &References) -> bool {
        std::ptr::eq(self.references(), references)
    }

    /// Waits until the owner knows of this holder, or is lost.
    pub(crate) fn confirm(&self, due: Option<Instant>) -> Result<(), Error> {
        let References { local, scheduler, changed, .. } = self.references();
        let due = due.or_else(|| deadline(local.timeout()));
        let confirmed = || (self.status() != Status::Unconfirmed).then_some(());
        scheduler.wait_for_arrival(changed, due, "the owner of a reference to confirm it", confirmed)
    }

    pub(crate) fn fulfil(&self, outcome: Result<Value, Fault>) {
        if let Some(slot) = self.slot() {
            self.references().fulfil(slot, outcome);
        }
    }

    /// As [`Slot::defer`], for a request from `caller`. Call [`note_deferred_start`](Self::note_deferred_start)
    /// when one that was kept starts.
    pub(crate) fn defer<W: Work + 'static>(
        &self,
        caller: WorkerId,
        work: Box<W>,
        prepare: impl FnOnce(&mut W, bool),
    ) -> Option<Box<W>> {
        let Some(slot) = self.slot() else { return Some(work) };
        slot.defer(work, Lane::Value(caller, self.key().id), &self.references().scheduler, prepare)
    }

    pub(crate) fn note_deferred_start(&self) {
        if let Some(slot) = self.slot() {
            slot.note_deferred_start();
        }
    }

    /// Notes that the request that makes the value has arrived.
    pub(crate) fn note_request(&self) {
        if let Some(slot) = self.slot() {
            slot.note_request();
        }
        self.references().update(|machine| machine.created(self.key().id));
    }
}
