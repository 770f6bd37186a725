//! The callee's side of a stream: when its generator makes an item, pauses or closes.
//!
//! 1. A generator that may make no item is kept here as data, and holds no thread, place or turn.
//! 2. Whatever closes a stream also resumes its generator, so that the runtime can wind it up.
//! 3. A generator is never dropped while it is paused: its cleanup would run without its state, on any thread.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_proto::WorkerId;
use farcall_proto::envelope::{Envelope, Fault, FaultKind};
use farcall_proto::stream::{Allowance, Grant};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Responder;
use crate::actors::{Dependant, TurnTaker, Visit};
use crate::local::Local;
use crate::message::fresh_lane;
use crate::net::Urgency;
use crate::scheduler::{Class, Job, Lane, Scheduler, Work};
use crate::status::Activity;
use crate::trace::{self, trace};
use crate::{Direction, Error, Outgoing};

/// Items this close together share a write.
const BURST: Duration = Duration::from_micros(20);
/// A write carries no more of them, so that the reader can begin on those.
const MOST_IN_A_WRITE: u64 = 64;
/// After so many items in a row a generator pauses in any case, which lets go of its runtime's lock.
const LONGEST_RUN: u32 = 1024;
/// How long a worker that stops lets its generators wind up, since its process may end next.
const GRACE: Duration = Duration::from_millis(500);

/// What a stream's generator does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Make an item and [send](Responder::send_item) it, or answer if there is none.
    Make,
    /// [`pause`].
    Pause,
    /// Wind up, and then answer.
    Close,
}

/// What makes a stream's items, while it is paused.
pub trait Generator: Send + 'static {
    /// The stream's call.
    fn responder(&mut self) -> &mut Responder;

    /// Whether it makes its items on an event loop, so that resuming only wakes that.
    fn is_async(&self) -> bool;

    /// Goes on, within the runtime.
    fn resume(self: Box<Self>);
}

/// Keeps a generator until it may make an item or must close, and then resumes it as a job.
pub fn pause(mut generator: Box<dyn Generator>) {
    let responder = generator.responder();
    let Some(flow) = responder.flow.clone() else { return };
    responder.flush_items();
    if let Some(visit) = &mut responder.visit {
        visit.give_turn_back();
    }
    flow.change(|state| (state.paused, state.run) = (Some(generator), 0));
}

/// One stream that this worker writes.
pub(super) struct Flow {
    scheduler: Arc<Scheduler>,
    activity: Activity<Instant>,
    /// Keeps the items and the reply in order.
    pub lane: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    allowance: Allowance,
    /// Why it closes before its generator is exhausted.
    closure: Option<Fault>,
    paused: Option<Box<dyn Generator>>,
    sent: u64,
    /// Items since it last resumed.
    run: u32,
    last_sent: Option<Instant>,
}

impl Flow {
    /// Resumes the generator afterwards, if it has something to do.
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_due = state.closure.is_some() || state.allowance.has_room();
        let resumed = state.paused.take_if(|_| is_due);
        drop(state);
        if let Some(generator) = resumed {
            Box::new(Resumption { flow: self.clone(), is_async: generator.is_async(), generator: Some(generator) })
                .queue();
        }
        result
    }

    /// Returns whether it was open.
    fn close(self: &Arc<Self>, fault: Fault) -> bool {
        self.change(|state| {
            let was_open = state.closure.is_none();
            state.closure.get_or_insert(fault);
            was_open
        })
    }

    pub fn closure(&self) -> Option<Fault> {
        self.state.lock().closure.clone()
    }
}

/// The job that lets a paused generator go on.
struct Resumption {
    flow: Arc<Flow>,
    is_async: bool,
    /// Taken when the job ends.
    generator: Option<Box<dyn Generator>>,
}

impl Resumption {
    fn visit(&mut self) -> Option<&mut Visit> {
        self.generator.as_mut()?.responder().visit.as_mut()
    }

    fn queue(mut self: Box<Self>) {
        match self.visit().map(|visit| visit.instance().clone()) {
            Some(instance) => instance.queue_again(self),
            None => self.flow.scheduler.clone().submit(self.lane(), Job::Request(self)),
        }
    }
}

/// A scheduler that stops drops its jobs, but still runs a task.
impl Drop for Resumption {
    fn drop(&mut self) {
        if let Some(generator) = self.generator.take() {
            self.flow.scheduler.spawn(move || generator.resume());
        }
    }
}

impl Work for Resumption {
    fn class(&self) -> Class {
        if self.is_async { Class::Service } else { Class::User }
    }

    fn activity(&self) -> Activity<Instant> {
        self.flow.activity.clone()
    }

    fn is_awaited(&self) -> bool {
        false
    }

    fn run(mut self: Box<Self>, lane: Option<Lane>) {
        if let Some(lane) = lane {
            self.flow.scheduler.open_lane(lane);
        }
        if let Some(mut generator) = self.generator.take() {
            generator.responder().served().enter(|| generator.resume());
        }
    }

    fn refuse(mut self: Box<Self>, fault: Fault) {
        self.flow.close(fault);
        if let Some(generator) = self.generator.take() {
            pause(generator);
        }
    }
}

impl TurnTaker for Resumption {
    fn take_turn(&mut self) {
        if let Some(visit) = self.visit() {
            visit.take_turn();
        }
    }

    fn is_async(&self, _: &[String]) -> bool {
        self.is_async
    }

    /// Many that only wake an event loop would otherwise take a thread each to wait for the runtime's lock.
    fn lane(&self) -> Option<Lane> {
        self.is_async.then_some(Lane::Tasks)
    }
}

/// Closes a stream when the actor that makes its items ends.
struct Closer {
    writers: Weak<Writers>,
    reader: WorkerId,
    call: u64,
}

impl Dependant for Closer {
    fn end(&self, fault: &Fault) {
        if let Some(writers) = self.writers.upgrade() {
            writers.close(self.reader, self.call, fault.clone());
        }
    }
}

/// One stream, for debugging.
pub(crate) struct Written {
    pub activity: Activity<Instant>,
    pub items: u64,
    pub is_held_back: bool,
}

/// The streams that this worker writes, by reader and call.
pub(crate) struct Writers {
    local: Arc<Local>,
    scheduler: Arc<Scheduler>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    flows: FxHashMap<(WorkerId, u64), Arc<Flow>>,
    /// Set once the worker's work has ended.
    is_shut: bool,
}

impl Writers {
    pub fn new(local: &Arc<Local>, scheduler: &Arc<Scheduler>) -> Arc<Self> {
        Arc::new(Self { local: local.clone(), scheduler: scheduler.clone(), table: Mutex::default() })
    }

    /// Makes a stream of a call that is about to start.
    pub(super) fn open(self: &Arc<Self>, responder: &mut Responder, function: CompactString) {
        let (reader, call) = responder.origin();
        let activity = Activity { function, peer: reader, age: Instant::now() };
        let flow = Flow { scheduler: self.scheduler.clone(), activity, lane: fresh_lane(), state: Mutex::default() };
        let flow = responder.flow.insert(Arc::new(flow)).clone();
        let mut table = self.table.lock();
        table.flows.insert((reader, call), flow.clone());
        let is_shut = table.is_shut;
        drop(table);
        // Looked at only now, so that nothing that closes it can fall in between.
        if is_shut {
            flow.close(self.shutting_down());
        } else if responder.is_cancelled() || responder.peer.is_gone() {
            flow.close(Error::Cancelled.into());
        }
        if let Some(visit) = &mut responder.visit {
            visit.depend(Box::new(Closer { writers: Arc::downgrade(self), reader, call }));
        }
    }

    pub(super) fn remove(&self, reader: WorkerId, call: u64) {
        let mut table = self.table.lock();
        let (_flow, is_awaited) = (table.flows.remove(&(reader, call)), table.is_shut);
        drop(table);
        if is_awaited {
            self.local.news.notify();
        }
    }

    fn find(&self, reader: WorkerId, call: u64) -> Option<Arc<Flow>> {
        self.table.lock().flows.get(&(reader, call)).cloned()
    }

    pub fn refund(&self, reader: WorkerId, call: u64, grant: Grant) {
        if let Some(flow) = self.find(reader, call) {
            flow.change(|state| state.allowance.refund(grant));
        }
    }

    /// Returns whether the call is a stream.
    pub fn close(&self, reader: WorkerId, call: u64, fault: Fault) -> bool {
        let Some(flow) = self.find(reader, call) else { return false };
        if flow.close(fault) {
            // An asynchronous generator may be waiting for something that never comes.
            let runtime = self.local.runtime.clone();
            self.scheduler.spawn(move || runtime.cancel(reader, call));
        }
        true
    }

    fn close_where(&self, concerns: impl Fn(WorkerId) -> bool, fault: &Fault) {
        let calls: Vec<_> = self.table.lock().flows.keys().filter(|(reader, _)| concerns(*reader)).copied().collect();
        for (reader, call) in calls {
            self.close(reader, call, fault.clone());
        }
    }

    pub fn lose(&self, reader: WorkerId) {
        self.close_where(|other| other == reader, &Error::Cancelled.into());
    }

    pub fn close_all(&self) {
        self.close_where(|_| true, &self.shutting_down());
    }

    /// Closes every stream, and those that are opened from now on. A worker that is stopping waits for them to wind
    /// up, for at most [`GRACE`].
    pub fn shut(&self) {
        self.table.lock().is_shut = true;
        self.close_all();
        if self.local.is_leaving() && self.count() > 0 {
            let step = || if self.count() == 0 { Break(()) } else { Continue(GRACE) };
            let _the_rest_close_at_their_next_yield = self.scheduler.repeat(Some(Instant::now() + GRACE), step);
        }
    }

    fn shutting_down(&self) -> Fault {
        Fault::new(FaultKind::Lost(self.local.id()), "it has shut down")
    }

    pub fn count(&self) -> usize {
        self.table.lock().flows.len()
    }

    pub fn list(&self, most: usize) -> Vec<Written> {
        let flows: Vec<Arc<Flow>> = self.table.lock().flows.values().take(most).cloned().collect();
        let describe = |flow: Arc<Flow>| {
            let state = flow.state.lock();
            Written { activity: flow.activity.clone(), items: state.sent, is_held_back: state.paused.is_some() }
        };
        flows.into_iter().map(describe).collect()
    }
}

/// The call of a stream.
impl Responder {
    /// What its generator does next.
    pub fn next_step(&self) -> Step {
        let Some(flow) = self.flow.as_ref().filter(|_| !self.callee.local.is_stopped()) else { return Step::Close };
        let state = flow.state.lock();
        let (is_closed, has_room, run) = (state.closure.is_some(), state.allowance.has_room(), state.run);
        drop(state);
        let is_in_the_way = || {
            let scheduler = &self.callee.scheduler;
            self.visit.as_ref().is_some_and(|visit| visit.instance().has_waiting_calls()) || scheduler.lacks_a_place()
        };
        if is_closed {
            Step::Close
        } else if !has_room || run >= LONGEST_RUN || (run > 0 && is_in_the_way()) {
            Step::Pause
        } else {
            Step::Make
        }
    }

    /// Whether the next step is to close.
    pub fn is_stream_closed(&self) -> bool {
        self.callee.local.is_stopped() || self.flow.as_ref().is_none_or(|flow| flow.state.lock().closure.is_some())
    }

    /// Sends an item. Waits only while the link takes a large one promptly.
    pub fn send_item(&self, item: Outgoing<'_>) -> Result<(), Error> {
        let (messenger, peer) = (&self.callee.messenger, &self.peer);
        let flow = self.flow.as_ref().ok_or_else(|| Error::Message("the call is no stream".into()))?;
        self.callee.local.check_running()?;
        let packed = messenger.pack(peer, Direction::Reply, item, None)?;

        let mut state = flow.state.lock();
        state.allowance.spend(packed.size());
        (state.sent, state.run) = (state.sent + 1, state.run + 1);
        let is_in_burst = state.last_sent.is_some_and(|last| last.elapsed() < BURST);
        let urgency = if is_in_burst && state.sent % MOST_IN_A_WRITE != 0 { Urgency::Soon } else { Urgency::Now };
        drop(state);

        trace(&self.callee.local, trace::Step::Item, peer, self.call);
        let envelope = |contents| Envelope::Item(self.call, contents);
        messenger.capture(messenger.transmit(peer, packed, flow.lane, urgency, envelope)?)?;
        if peer.has_costly_writes() {
            flow.state.lock().last_sent = Some(Instant::now());
        }
        Ok(())
    }

    fn flush_items(&self) {
        if self.peer.has_costly_writes() && !self.callee.local.is_stopped() {
            self.callee.network.flush(&self.peer, Urgency::Now);
        }
    }
}
