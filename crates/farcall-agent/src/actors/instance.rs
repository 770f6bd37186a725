//! One life of an actor, on its owner: its object, and the calls that wait for a turn.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, ThreadId};
use std::{io, mem};

use farcall_proto::WorkerId;
use farcall_proto::actors::{Charter, Turns};
use farcall_proto::envelope::{Fault, FaultKind};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::local::Local;
use crate::scheduler::{Job, Lane, STACK, Scheduler, Work};
use crate::{Error, Ref, Value};

/// A job that needs a turn.
pub(crate) trait TurnTaker: Work {
    /// Has its [`Visit`] take the turn that it has been granted.
    fn take_turn(&mut self);

    /// Whether it only starts or wakes a coroutine, given the actor's asynchronous methods.
    fn is_async(&self, async_methods: &[String]) -> bool;

    /// What keeps it in order with others that have a turn too.
    fn lane(&self) -> Option<Lane>;

    /// Its caller, if it is a call that has not started.
    fn caller(&self) -> Option<WorkerId> {
        None
    }

    /// Whether its caller has too many replies unread. If so, [`Instance::release_held`] follows once they have drained.
    fn must_be_held(&self) -> bool {
        false
    }
}

/// What must hear when an instance ends.
pub(crate) trait Dependant: Send {
    fn end(&self, fault: &Fault);
}

type Chore = Box<dyn FnOnce() + Send>;

/// It ends when this is dropped, once it has done what it was given.
struct OwnThread {
    id: ThreadId,
    chores: mpsc::Sender<Chore>,
}

pub(crate) struct Instance {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    /// Unset until the request that makes it has come. Its creator's calls may come first.
    pub charter: OnceLock<Charter>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    turns: Turns<Box<dyn TurnTaker>>,
    /// By caller, the calls that wait for the replies to it to drain. They have no turn, so others are served.
    held: FxHashMap<WorkerId, VecDeque<Box<dyn TurnTaker>>>,
    /// The request that makes it, until its name is granted.
    construction: Option<Box<dyn Work>>,
    /// What the constructor gave.
    object: Option<Result<Value, Fault>>,
    async_methods: Vec<String>,
    thread: Option<OwnThread>,
    /// What its calls fail with, once it has ended.
    ending: Option<Fault>,
    /// Its object stays until it has ended and these are over.
    visits: usize,
    dependants: FxHashMap<u64, Box<dyn Dependant>>,
    dependants_ever: u64,
}

impl State {
    /// Gives the next call that may start a turn, if one is free.
    fn grant(&mut self) -> Option<Box<dyn TurnTaker>> {
        loop {
            let call = self.turns.grant()?;
            match call.caller() {
                Some(caller) if self.held.contains_key(&caller) || call.must_be_held() => {
                    self.turns.release();
                    self.held.entry(caller).or_default().push_back(call);
                }
                _ => return Some(call),
            }
        }
    }

    /// Removes the calls that have no turn.
    fn drain(&mut self) -> Vec<Box<dyn TurnTaker>> {
        mem::take(&mut self.held).into_values().flatten().chain(self.turns.drain()).collect()
    }
}

/// An instance's calls, for debugging.
pub(crate) struct Load {
    pub is_made: bool,
    pub running: u32,
    pub queued: usize,
}

impl Instance {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>) -> Arc<Self> {
        let (charter, state) = Default::default();
        Arc::new(Self { local: local.clone(), scheduler: scheduler.clone(), charter, state })
    }

    /// Counts a call that concerns it. `reference` keeps it from ending for lack of handles meanwhile.
    pub fn visit(self: &Arc<Self>, reference: Ref) -> Visit {
        self.state.lock().visits += 1;
        Visit { instance: self.clone(), _reference: reference, has_turn: false, dependant: None }
    }

    /// Keeps the request that makes it until [`begin`](Self::begin).
    pub fn keep_construction(&self, work: Box<dyn Work>) {
        let mut state = self.state.lock();
        let Some(fault) = state.ending.clone() else { return state.construction = Some(work) };
        drop(state);
        work.refuse(fault);
    }

    /// Runs the constructor.
    pub fn begin(self: &Arc<Self>) {
        let Some(work) = self.state.lock().construction.take() else { return };
        if !self.charter.get().is_some_and(|charter| charter.own_thread) {
            return self.scheduler.submit(None, Job::Request(work));
        }
        // As a task, since nothing may run before the worker serves.
        let instance = self.clone();
        self.scheduler.spawn(move || match instance.start_thread() {
            Ok(thread) => {
                let chores = instance.state.lock().thread.insert(thread).chores.clone();
                let _thread_has_ended = chores.send(Box::new(move || work.run(None)));
            }
            Err(error) => {
                let text = format!("{} cannot start a thread for an actor: {error}", instance.local.name());
                work.refuse(Fault::new(FaultKind::Agent, text));
            }
        });
    }

    fn start_thread(&self) -> io::Result<OwnThread> {
        self.local.check_running().map_err(io::Error::other)?;
        let (local, (chores, queue)) = (self.local.clone(), mpsc::channel::<Chore>());
        let live = move || {
            for chore in queue {
                let mut chore = Some(chore);
                local.runtime.enter(&mut || {
                    if chore.take().is_some_and(|chore| catch_unwind(AssertUnwindSafe(chore)).is_err()) {
                        tracing::error!("a job on {} panicked", local.name());
                    }
                });
            }
            local.runtime.retire_thread();
        };
        let thread = thread::Builder::new().name("farcall-actor".into()).stack_size(STACK).spawn(live)?;
        Ok(OwnThread { id: thread.thread().id(), chores })
    }

    /// Takes the constructor's outcome, unless there is one, and lets the calls begin.
    pub fn open(&self, object: Result<Value, Fault>, async_methods: Vec<String>) {
        let mut state = self.state.lock();
        if state.object.is_none() {
            (state.object, state.async_methods) = (Some(object), async_methods);
            state.turns.open(self.charter.get().map_or(1, |charter| charter.concurrency));
            self.grant_turns(state);
        }
    }

    /// Queues a new call, or fails it if the instance has ended.
    pub fn queue(&self, call: Box<dyn TurnTaker>) {
        let mut state = self.state.lock();
        if let Some(fault) = state.ending.clone() {
            drop(state);
            return call.refuse(fault);
        }
        state.turns.push(call);
        self.grant_turns(state);
    }

    /// Queues a generator that has paused. After the end it still gets a turn, in which to wind up.
    pub fn queue_again(&self, generator: Box<dyn TurnTaker>) {
        let mut state = self.state.lock();
        state.turns.push(generator);
        self.grant_turns(state);
    }

    /// Puts the calls that were held for `caller` back at the head of the queue.
    pub fn release_held(&self, caller: WorkerId) {
        let mut state = self.state.lock();
        let Some(held) = state.held.remove(&caller) else { return };
        for call in held.into_iter().chain(state.turns.drain()) {
            state.turns.push(call);
        }
        self.grant_turns(state);
    }

    /// Jobs are handed on under the lock, so that they keep their order.
    fn grant_turns(&self, mut state: MutexGuard<'_, State>) {
        let mut refused = Vec::new();
        while let Some(mut call) = state.grant() {
            call.take_turn();
            match state.thread.as_ref().filter(|_| !call.is_async(&state.async_methods)) {
                Some(thread) => thread.chores.send(Box::new(move || call.run(None))).expect("it ends only after this"),
                None => refused.extend(self.scheduler.try_submit(call.lane(), Job::Request(call))),
            }
        }
        // Once the scheduler has stopped, each that is dropped would otherwise hand its turn to the next, recursively.
        let rest = (!refused.is_empty()).then(|| state.drain());
        drop(state);
        drop((rest, refused));
    }

    /// Fails the calls that wait, and those that come. Those that run go on.
    pub fn end(&self, fault: Fault) {
        let mut state = self.state.lock();
        if state.ending.is_some() {
            return;
        }
        state.ending = Some(fault.clone());
        let (construction, waiting) = (state.construction.take(), state.drain());
        let dependants = mem::take(&mut state.dependants);
        self.vacate_if_unused(state);
        for dependant in dependants.into_values() {
            dependant.end(&fault);
        }
        for call in waiting {
            call.refuse(fault.clone());
        }
        if let Some(construction) = construction {
            construction.refuse(fault);
        }
    }

    /// Drops the object where it was made, since it may be bound to that thread.
    fn vacate_if_unused(&self, mut state: MutexGuard<'_, State>) {
        let Some(fault) = state.ending.clone().filter(|_| state.visits == 0) else { return };
        let (object, thread) = (state.object.replace(Err(fault)), state.thread.take());
        drop(state);
        match (object, thread) {
            (Some(Ok(object)), Some(thread)) => drop(thread.chores.send(Box::new(move || drop(object)))),
            (Some(Ok(object)), None) => self.scheduler.discard(object),
            _ => {}
        }
    }

    pub fn has_waiting_calls(&self) -> bool {
        self.state.lock().turns.waiting() > 0
    }

    /// Whether a call of `method` that this thread waits for could not start before that wait has ended, if the thread
    /// has one of the turns.
    pub fn would_deadlock(&self, method: &str) -> bool {
        let state = self.state.lock();
        let is_own_thread = state.thread.as_ref().is_some_and(|own| own.id == thread::current().id());
        let needs_this_thread = is_own_thread && !state.async_methods.iter().any(|name| name == method);
        state.ending.is_none() && (needs_this_thread || !state.turns.has_free_turn())
    }

    pub fn load(&self) -> Load {
        let state = self.state.lock();
        let queued = state.turns.waiting() + state.held.values().map(VecDeque::len).sum::<usize>();
        Load { is_made: state.object.is_some(), running: state.turns.running(), queued }
    }
}

/// One call's stay with an instance.
pub(crate) struct Visit {
    instance: Arc<Instance>,
    _reference: Ref,
    has_turn: bool,
    dependant: Option<u64>,
}

impl Visit {
    pub fn instance(&self) -> &Arc<Instance> {
        &self.instance
    }

    /// What the constructor gave. Call it only with a turn.
    pub fn object(&self) -> Result<Value, Error> {
        self.instance.state.lock().object.clone().map_or(Err(Error::Stopped), |object| object.map_err(Error::Fault))
    }

    pub fn take_turn(&mut self) {
        self.has_turn = true;
    }

    pub fn give_turn_back(&mut self) {
        if mem::take(&mut self.has_turn) {
            let mut state = self.instance.state.lock();
            state.turns.release();
            self.instance.grant_turns(state);
        }
    }

    /// Has `dependant` told if the instance ends during this visit, or has ended.
    pub fn depend(&mut self, dependant: Box<dyn Dependant>) {
        let mut state = self.instance.state.lock();
        if let Some(fault) = state.ending.clone() {
            drop(state);
            return dependant.end(&fault);
        }
        state.dependants_ever += 1;
        let number = *self.dependant.insert(state.dependants_ever);
        state.dependants.insert(number, dependant);
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if self.instance.local.is_inherited() {
            return;
        }
        self.give_turn_back();
        let mut state = self.instance.state.lock();
        state.visits -= 1;
        if let Some(number) = self.dependant {
            state.dependants.remove(&number);
        }
        self.instance.vacate_if_unused(state);
    }
}
