//! Remote references: handles that drive the counting machine, and the values that this worker keeps.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Instant;

use farcall_proto::WorkerId;
use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::refs::{Counts, Effect, Note, RefId, RefKey, Refs, Status};
use parking_lot::Mutex;

use crate::agent::deadline;
use crate::net::Urgency;
use crate::scheduler::{Job, Lane};
use crate::{Agent, Error, Notify, Request, Value};

pub(crate) struct References {
    machine: Mutex<Refs<Arc<Slot>>>,
    serials: AtomicU64,
    /// Notified when a value is made or a hold is confirmed.
    changed: Notify,
}

impl References {
    pub fn new(me: WorkerId) -> Self {
        Self { machine: Mutex::new(Refs::new(me)), serials: AtomicU64::new(0), changed: Notify::default() }
    }
}

/// Where an owned value is kept.
#[derive(Default)]
pub(crate) struct Slot {
    state: Mutex<SlotState>,
    /// Requests that had to wait for the value and have not started. Later ones queue behind them.
    behind: AtomicUsize,
    /// Whether the request that makes the value has arrived.
    requested: AtomicBool,
}

enum SlotState {
    Awaited(Vec<Request>),
    Made(Result<Value, Box<Fault>>),
    Freed,
}

impl Default for SlotState {
    fn default() -> Self {
        Self::Awaited(Vec::new())
    }
}

/// A handle to a value on some worker. The value lives while a handle does, on any live worker.
#[derive(Clone)]
pub struct Ref(Arc<Handle>);

struct Handle {
    agent: Arc<Agent>,
    key: RefKey,
    /// False for a reference that was dead when it arrived.
    counted: bool,
    slot: Option<Arc<Slot>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.counted && !self.agent.is_stopped() {
            self.agent.with_refs(|refs| refs.drop_handle(self.key));
        }
    }
}

impl Ref {
    /// The value's owner and id.
    pub fn key(&self) -> RefKey {
        self.0.key
    }

    /// The agent that holds this handle.
    pub fn agent(&self) -> &Arc<Agent> {
        &self.0.agent
    }

    pub(crate) fn belongs_to(&self, agent: &Agent) -> bool {
        std::ptr::eq(&*self.0.agent, agent)
    }

    /// Whether the owner keeps the value for this handle.
    pub fn status(&self) -> Status {
        let Handle { agent, key, counted, slot } = &*self.0;
        match () {
            () if !counted || agent.is_stopped() => Status::Gone,
            () if slot.is_some() => Status::Live,
            () => agent.refs.machine.lock().status(*key),
        }
    }

    pub(crate) fn confirm(&self, due: Option<Instant>) -> Result<(), Error> {
        let agent = self.agent();
        let confirmed = || (self.status() != Status::Unconfirmed).then_some(());
        agent.wait(
            &agent.refs.changed,
            due.or_else(|| deadline(agent.timeout())),
            "the owner of a reference to confirm it",
            confirmed,
        )
    }

    /// Says why the reference cannot be used, if it cannot.
    pub fn check(&self) -> Result<(), Error> {
        let agent = self.agent();
        agent.check_running()?;
        if self.status() == Status::Gone {
            let owner = agent.peer(self.key().owner);
            owner.check_live()?;
            let cause = "the worker that passed this reference on had lost it, so the value was not kept";
            return Err(agent.error_of(Fault::new(FaultKind::Lost(owner.id), cause)));
        }
        Ok(())
    }

    /// On the owner: the value, or why there is none, if that is known yet.
    pub fn value(&self) -> Option<Result<Value, Error>> {
        let Some(slot) = self.0.slot.as_ref().filter(|_| !self.agent().is_stopped()) else {
            return Some(self.check().and(Err(Error::Message("the value lives on another worker".into()))));
        };
        let fault = match &*slot.state.lock() {
            SlotState::Awaited(_) => return None,
            SlotState::Made(Ok(value)) => return Some(Ok(value.clone())),
            SlotState::Made(Err(fault)) => Fault::clone(fault),
            SlotState::Freed => return Some(Err(Error::Stopped)),
        };
        Some(Err(self.agent().error_of(fault)))
    }

    /// On the owner: waits for the value.
    pub fn await_value(&self, deadline: Option<Instant>) -> Result<Value, Error> {
        self.agent().wait(&self.agent().refs.changed, deadline, "a reference's value to be made", || self.value())?
    }

    /// Drops this handle on a thread that may drop the runtime's values, so that the value goes at once
    /// if this was the last.
    pub fn release(self) {
        if let Some(mut handle) = Arc::into_inner(self.0).filter(|handle| handle.counted && !handle.agent.is_stopped())
        {
            handle.counted = false;
            handle.agent.update_refs(|refs| refs.drop_handle(handle.key), drop);
        }
    }

    pub(crate) fn fulfil(&self, outcome: Result<Value, Fault>) {
        self.0.slot.iter().for_each(|slot| self.agent().fulfil(self.key().id, slot, outcome.clone()));
    }

    /// Keeps `request` until the value exists and those that came before it have started. Gives it
    /// back if it need not wait.
    pub(crate) fn defer(&self, mut request: Request) -> Option<Request> {
        let Some(slot) = &self.0.slot else { return Some(request) };
        let mut state = slot.state.lock();
        if !matches!(*state, SlotState::Awaited(_)) && slot.behind.load(SeqCst) == 0 {
            return Some(request);
        }
        slot.behind.fetch_add(1, SeqCst);
        request.responder().awaited = Some(self.clone());
        if let SlotState::Awaited(waiting) = &mut *state {
            // The request that makes the value may be waiting for the very credit that this one holds.
            if !slot.requested.load(SeqCst) {
                request.responder().refund();
            }
            waiting.push(request);
        } else {
            drop(state);
            self.agent().submit(Some(Lane::Value(self.key().id)), Job::Request(request));
        }
        None
    }

    /// Notes that the request that makes the value has arrived.
    pub(crate) fn note_request(&self) {
        self.0.slot.iter().for_each(|slot| slot.requested.store(true, SeqCst));
        self.agent().with_refs(|refs| refs.created(self.key().id));
    }

    pub(crate) fn waiter_started(&self) {
        self.0.slot.iter().for_each(|slot| _ = slot.behind.fetch_sub(1, SeqCst));
    }
}

impl Agent {
    /// A reference to a value that this worker has already.
    pub fn own(&self, value: Value) -> Result<Ref, Error> {
        self.check_running()?;
        let reference = self.new_ref(self.id());
        reference.fulfil(Ok(value));
        Ok(reference)
    }

    /// The sizes of the reference tables.
    pub fn ref_counts(&self) -> Counts {
        self.refs.machine.lock().counts()
    }

    pub(crate) fn refs_are_settled(&self) -> bool {
        self.refs.machine.lock().is_settled()
    }

    pub(crate) fn new_ref(&self, owner: WorkerId) -> Ref {
        let key = RefKey { owner, id: RefId { creator: self.id(), serial: self.refs.serials.fetch_add(1, Relaxed) } };
        self.with_refs(|refs| {
            refs.create(key);
            self.make_handle(refs, key, true)
        })
    }

    fn make_handle(&self, refs: &Refs<Arc<Slot>>, key: RefKey, counted: bool) -> Ref {
        let slot = (counted && key.owner == self.id()).then(|| refs.place(key.id).cloned()).flatten();
        Ref(Arc::new(Handle { agent: self.handle(), key, counted, slot }))
    }

    pub(crate) fn export_refs(&self, handles: &[Ref], to: WorkerId) -> Vec<(RefKey, bool)> {
        if handles.is_empty() {
            return Vec::new();
        }
        self.with_refs(|refs| {
            handles.iter().map(|handle| (handle.key(), handle.0.counted && refs.export(handle.key(), to))).collect()
        })
    }

    pub(crate) fn import_refs(&self, keys: Vec<(RefKey, bool)>, from: WorkerId) -> Vec<Ref> {
        if keys.is_empty() {
            return Vec::new();
        }
        self.with_refs(|refs| {
            let import = |(key, live)| {
                if live {
                    refs.import(key, from);
                }
                self.make_handle(refs, key, live)
            };
            keys.into_iter().map(import).collect()
        })
    }

    pub(crate) fn with_refs<T>(&self, change: impl FnOnce(&mut Refs<Arc<Slot>>) -> T) -> T {
        self.update_refs(change, |value| self.discard(value))
    }

    /// Changes the machine, and then carries out its effects without its lock.
    fn update_refs<T>(&self, change: impl FnOnce(&mut Refs<Arc<Slot>>) -> T, free: impl Fn(Value)) -> T {
        let mut machine = self.refs.machine.lock();
        let (result, effects) = (change(&mut machine), machine.effects());
        drop(machine);
        for effect in effects {
            match effect {
                Effect::Send(to, note) => {
                    // Nobody waits for these two, so they share a write with whatever goes next.
                    let patient = matches!(note, Note::Release { .. } | Note::Landed(_));
                    self.tell_worker(to, Control::Refs(note), if patient { Urgency::Soon } else { Urgency::Now });
                }
                Effect::Watch(worker) => self.watch(worker),
                Effect::Free(_, slot) => {
                    let state = std::mem::replace(&mut *slot.state.lock(), SlotState::Freed);
                    if let SlotState::Made(Ok(value)) = state {
                        free(value);
                    }
                }
                Effect::Orphan(id, slot) => {
                    let cause = "it was gone before its request to make this reference's value arrived";
                    self.fulfil(id, &slot, Err(Fault::new(FaultKind::Lost(id.creator), cause)));
                }
            }
        }
        result
    }

    pub(crate) fn refs_changed(&self) {
        self.refs.changed.notify();
    }

    fn fulfil(&self, id: RefId, slot: &Slot, outcome: Result<Value, Fault>) {
        let mut state = slot.state.lock();
        let SlotState::Awaited(waiting) = &mut *state else { return };
        let waiting = std::mem::take(waiting);
        *state = SlotState::Made(outcome.map_err(Box::new));
        // Queued under the lock, so that no later request for this value can get ahead of them.
        let refused: Vec<Job> = waiting
            .into_iter()
            .filter_map(|request| self.try_submit(Some(Lane::Value(id)), Job::Request(request)))
            .collect();
        drop(state);
        drop(refused);
        self.refs_changed();
    }
}
