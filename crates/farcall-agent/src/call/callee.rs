//! The callee's side: a request from its arrival until it starts.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_link::Buffer;
use farcall_proto::actors::Charter;
use farcall_proto::credit::Credit;
use farcall_proto::envelope::{Fault, FaultKind, Format, Op};
use farcall_proto::session::Start;
use farcall_proto::{Violation, WorkerId};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::door::{Admission, Door, Stage};
use super::excused::Excused;
use super::{Caller, Responder, Served, Writers};
use crate::actors::{Actors, TurnTaker, is_actors_own};
use crate::autograd::Passes;
use crate::local::Local;
use crate::message::{Messenger, window_of};
use crate::net::{Network, Peer};
use crate::scheduler::{Class, Job, Lane, Scheduler, Work};
use crate::status::Activity;
use crate::trace::{Step, trace};
use crate::{Error, Incoming, Outgoing, Ref, Snapshot};

const LEAVING: &str = "it is shutting down";

/// What a request's envelope says, apart from its contents.
pub(crate) struct Heading {
    pub call: u64,
    pub lane: u32,
    /// In milliseconds, or zero for none.
    pub timeout: u64,
    pub op: Op,
    pub function: CompactString,
    /// Bytes in the request and in the chunks that follow it.
    pub size: u64,
}

/// A call to run.
pub struct Request(Box<Waiting>);

/// A request that has not started.
struct Waiting {
    op: Op,
    function: CompactString,
    message: Incoming,
    responder: Responder,
    arrived: Instant,
}

impl Request {
    /// The request's parts: what is asked, the function's name, the arguments, and the way to answer.
    /// The reference that a request creates is not among the arguments' own, and its subject is the first.
    pub fn open(self) -> (Op, CompactString, Incoming, Responder) {
        let Waiting { op, function, message, responder, .. } = *self.0;
        (op, function, message, responder)
    }
}

impl Waiting {
    fn is_own(&self) -> bool {
        self.message.from == self.responder.callee.local.id()
    }

    /// Why it is not to start after all, if nobody waits for it.
    fn abandonment(&self) -> Option<Error> {
        let Responder { callee, peer, constructs, .. } = &self.responder;
        // An actor may outlive its creator.
        let is_dropped = callee.local.config.drops_abandoned_calls && self.op.is_user() && !constructs;
        if (is_dropped || self.op.takes_turn()) && self.responder.is_overdue() {
            let awaited = if self.op.takes_turn() { "its actor's turn" } else { "its turn" };
            return Some(Error::Timeout(awaited.into()));
        }
        is_dropped.then(|| peer.check_live().err()).flatten()
    }
}

impl Work for Waiting {
    fn class(&self) -> Class {
        if self.op.is_user() { Class::User } else { Class::Service }
    }

    fn activity(&self) -> Activity<Instant> {
        Activity { function: self.function.clone(), peer: self.message.from, age: self.arrived }
    }

    fn is_awaited(&self) -> bool {
        !self.op.streams()
    }

    fn is_new_call(&self) -> bool {
        !self.is_own()
    }

    fn run(mut self: Box<Self>, lane: Option<Lane>) {
        // One that was held has kept its lane shut, and comes back without one.
        self.responder.lane = self.responder.lane.or(lane);
        let callee = self.responder.callee.clone();
        if let Some(request) = callee.clear_to_start(self).and_then(|request| callee.await_subject(request)) {
            callee.start(request);
        }
    }

    fn refuse(self: Box<Self>, fault: Fault) {
        self.responder.fail(fault, Outgoing::default());
    }
}

impl TurnTaker for Waiting {
    fn take_turn(&mut self) {
        if let Some(visit) = &mut self.responder.visit {
            visit.take_turn();
        }
    }

    fn is_async(&self, async_methods: &[String]) -> bool {
        let method = self.function.rsplit('.').next();
        async_methods.iter().any(|name| Some(name.as_str()) == method)
    }

    fn lane(&self) -> Option<Lane> {
        let has_several_turns = self.responder.visit.as_ref()?.instance().charter.get()?.concurrency > 1;
        has_several_turns.then(|| Lane::Value(self.message.from, self.message.refs[0].key().id))
    }

    fn caller(&self) -> Option<WorkerId> {
        Some(self.responder.peer.id)
    }

    fn must_be_held(&self) -> bool {
        let Responder { callee, peer, call, visit: Some(visit), .. } = &self.responder else { return false };
        let is_early = || peer.outbox.session().may_start(*call) == Start::Later;
        if !is_early() {
            return false;
        }
        // Asked again under the lock, so that the replies cannot drain unnoticed.
        let mut held = callee.held.lock();
        if !is_early() {
            return false;
        }
        let (instance, caller) = (visit.instance().clone(), peer.id);
        held.entry(caller).or_default().push(Job::Task(Box::new(move || instance.release_held(caller))));
        true
    }
}

pub(crate) struct Callee {
    pub(super) local: Arc<Local>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) network: Arc<Network>,
    pub(super) messenger: Arc<Messenger>,
    pub(super) caller: Arc<Caller>,
    passes: Arc<Passes>,
    actors: Arc<Actors>,
    pub writers: Arc<Writers>,
    /// By caller, the requests that wait for the replies to it to drain: at most one of each lane.
    /// An actor keeps its own, and has a task here that releases them.
    held: Mutex<FxHashMap<WorkerId, Vec<Job>>>,
    /// Requests that have been taken in and not answered.
    pub(super) unanswered: AtomicUsize,
    pub excused: Excused,
    pub door: Door,
    /// The workers to take for lost, for the housekeeper.
    evictions: Mutex<Vec<(WorkerId, Responder)>>,
}

impl Callee {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        messenger: &Arc<Messenger>,
        caller: &Arc<Caller>,
        passes: &Arc<Passes>,
        actors: &Arc<Actors>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            messenger: messenger.clone(),
            caller: caller.clone(),
            passes: passes.clone(),
            actors: actors.clone(),
            writers: Writers::new(local, scheduler),
            held: Mutex::default(),
            unanswered: AtomicUsize::new(0),
            excused: Excused::default(),
            door: Door::default(),
            evictions: Mutex::default(),
        })
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered.load(SeqCst)
    }

    /// As [`unanswered`](Self::unanswered), without the calls that are excused.
    pub fn unanswered_but_excused(&self) -> usize {
        // In this order, a call that is answered meanwhile makes the count too high rather than too low.
        let unanswered = self.unanswered();
        unanswered.saturating_sub(self.excused.count_plain())
    }

    /// Keeps the worker's end from waiting for `call`, until all else is done. Returns false if that has been answered,
    /// or is another worker's.
    pub fn excuse(self: &Arc<Self>, call: &Served) -> bool {
        Arc::ptr_eq(self, &call.callee) && self.excused.add(call)
    }

    /// Notes that a call's answer has been queued.
    pub(super) fn note_answer(&self, origin: (WorkerId, u64), is_counted: bool) {
        self.excused.note_answer(origin);
        self.unanswered.fetch_sub(usize::from(is_counted), SeqCst);
    }

    /// Moves the door on to `stage`, and refuses the queued calls that can no longer start.
    pub fn close_door(&self, stage: Stage) {
        self.door.close_to(stage);
        if !self.door.lets_start(false) {
            for request in self.scheduler.withdraw_new_calls() {
                request.refuse(self.refusal());
            }
        }
    }

    fn refusal(&self) -> Fault {
        Fault::new(FaultKind::Refused(self.local.id()), LEAVING)
    }

    pub fn take_evictions(&self) -> Vec<(WorkerId, Responder)> {
        std::mem::take(&mut *self.evictions.lock())
    }

    /// Queues a request that has arrived, or refuses it: with the `shortage` that cost it its parts, if there was one.
    pub fn take(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        Heading { call, lane, timeout, op, function, size }: Heading,
        mut message: Incoming,
        shortage: Option<Error>,
    ) -> Result<(), Violation> {
        self.check_references(peer, &op, &message)?;
        let is_own = peer.id == self.local.id();
        let charge = op.is_user().then(|| (window_of(&op, &message.refs), size));
        let credit = charge.filter(|_| !is_own).map(|(window, size)| (window, Credit::cost(size)));
        peer.outbox.session().open_call(call, credit)?;
        if let Some((window, size)) = charge.filter(|_| is_own) {
            self.messenger.queued_for_self.add(window, size);
        }
        if let Op::Discover(pass, _) | Op::Backward(pass, _) = &op {
            self.passes.join(*pass, &message);
        }
        let created = op.creates().then(|| message.refs.remove(0));
        if let Some(reference) = &created {
            reference.note_request();
        }
        let arrived = Instant::now();
        let deadline = arrived.checked_add(Duration::from_millis(timeout)).filter(|_| timeout > 0);
        let (instance, created) = if let Op::Construct(_) = op { (created, None) } else { (None, created) };
        let responder = Responder::new(self, peer, call, deadline, charge, created, op.streams());
        let mut request = Box::new(Waiting { op, function, message, responder, arrived });
        let refusal = shortage.map(Fault::from).or_else(|| self.admit(&mut request).err());
        match (instance, &request.op, refusal) {
            (Some(reference), Op::Construct(charter), refusal) => {
                return self.take_construction(Charter::clone(charter), reference, request, refusal);
            }
            (_, _, Some(refusal)) => request.refuse(refusal),
            (_, &Op::Evict(worker), None) => {
                self.evictions.lock().push((worker, request.responder));
                self.local.alarm.ring();
            }
            (_, op, None) if op.takes_turn() => self.queue_for_turn(request),
            _ => self.scheduler.submit((lane != 0).then_some(Lane::Caller(peer.id, lane)), Job::Request(request)),
        }
        Ok(())
    }

    fn admit(&self, request: &mut Waiting) -> Result<(), Fault> {
        let is_unwanted_client = request.message.from.is_client() && self.door.turns_clients_away();
        if !request.op.is_user() {
            // This is no refusal: the call that made a value which cannot be fetched has run.
            let is_turned_away = is_unwanted_client && !matches!(request.op, Op::Evict(_));
            return if is_turned_away { Err(Fault::new(FaultKind::Lost(self.local.id()), LEAVING)) } else { Ok(()) };
        }
        self.local.check_member("serves no calls")?;
        if is_unwanted_client {
            return Err(self.refusal());
        }
        let is_counted = request.responder.is_counted;
        let others = || self.unanswered_but_excused().saturating_sub(usize::from(is_counted));
        match self.door.admit(request.is_own(), &self.caller, others) {
            Admission::Refused => return Err(self.refusal()),
            Admission::Late(made) if is_counted => {
                self.door.begin_late_call();
                request.responder.lateness = Some(made);
            }
            // A stream has no end at which to tell whether it has made calls, and is about to be closed anyway.
            Admission::Late(_) if !request.is_own() => return Err(self.refusal()),
            Admission::Late(_) | Admission::Free => {}
        }
        Ok(())
    }

    /// Even after a `refusal` there is an instance, so that each use of the actor is told of that.
    fn take_construction(
        &self,
        charter: Charter,
        reference: Ref,
        mut request: Box<Waiting>,
        refusal: Option<Fault>,
    ) -> Result<(), Violation> {
        let Ok(instance) = self.actors.instance_of(&reference) else {
            request.refuse(Fault::new(FaultKind::Agent, "the reference to the actor is not live"));
            return Ok(());
        };
        let has_anchor = charter.name.is_some() && charter.restarts > 0;
        let (creator, anchor) = (request.message.from, request.message.refs.pop_if(|_| has_anchor));
        (request.responder.visit, request.responder.constructs) = (Some(instance.visit(reference.clone())), true);
        match refusal {
            Some(refusal) => request.refuse(refusal),
            None => instance.keep_construction(request),
        }
        self.actors.own(creator, &instance, charter, (reference, anchor))
    }

    fn queue_for_turn(&self, mut request: Box<Waiting>) {
        let subject = request.message.refs[0].clone();
        match self.actors.instance_of(&subject) {
            Ok(instance) => {
                request.responder.visit = Some(instance.visit(subject));
                instance.queue(request);
            }
            Err(error) => request.refuse(error.into()),
        }
    }

    fn check_references(&self, peer: &Peer, op: &Op, message: &Incoming) -> Result<(), Violation> {
        let needed = op.subject().map_or(usize::from(op.creates()), |subject| subject + 1);
        let lacking = || Violation::Malformed("request: it lacks its references");
        let refs = message.refs.get(..needed).ok_or_else(lacking)?;
        let are_owned = refs.iter().all(|reference| reference.key().owner == self.local.id());
        let is_creator = !op.creates() || refs[0].key().id.creator == peer.id;
        if are_owned && is_creator { Ok(()) } else { Err(lacking()) }
    }

    pub fn take_cancellation(&self, peer: &Peer, call: u64) {
        let is_news = peer.outbox.session().cancel_call(call);
        if is_news && !self.writers.close(peer.id, call, Error::Cancelled.into()) {
            let (runtime, caller) = (self.local.runtime.clone(), peer.id);
            self.scheduler.spawn(move || runtime.cancel(caller, call));
        }
    }

    /// Gives a request back if it may start. Refuses one that comes too late or is no longer wanted, and holds one whose
    /// caller has too many replies unread.
    fn clear_to_start(&self, request: Box<Waiting>) -> Option<Box<Waiting>> {
        if request.op.is_user() && !self.door.lets_start(request.is_own()) {
            request.refuse(self.refusal());
            return None;
        }
        let (peer, call) = (&request.responder.peer, request.responder.call);
        let ask = || peer.outbox.session().may_start(call);
        let mut start = ask();
        // An actor has asked before it gave the turn. Held here, its call would keep that, and leave the actor's thread.
        let can_be_held = (request.op.is_user() || request.op == Op::Fetch) && request.responder.visit.is_none();
        if start == Start::Later && can_be_held {
            // Asked again under the lock, so that the replies cannot drain unnoticed.
            let mut held = self.held.lock();
            start = ask();
            if start == Start::Later {
                held.entry(peer.id).or_default().push(Job::Request(request));
                return None;
            }
        }
        if let Some(error) = if start == Start::Never { Some(Error::Cancelled) } else { request.abandonment() } {
            request.refuse(error.into());
            return None;
        }
        Some(request)
    }

    /// Queues the requests that were held for `caller`, whose replies have drained or been dropped.
    pub fn release_held(&self, caller: WorkerId) {
        let held = self.held.lock().remove(&caller);
        for job in held.unwrap_or_default() {
            self.scheduler.submit(None, job);
        }
    }

    /// Gives a request back unless it must wait for the value that it is about. Its lane goes on meanwhile.
    fn await_subject(&self, mut request: Box<Waiting>) -> Option<Box<Waiting>> {
        if request.op.subject().is_none() || request.op.takes_turn() || request.responder.awaited.is_some() {
            return Some(request);
        }
        let (subject, caller) = (request.message.refs[0].clone(), request.message.from);
        let lane = request.responder.lane.take();
        let mut ready = subject.defer(caller, request, |request, precedes_creation| {
            request.responder.awaited = Some(subject.clone());
            // The request that makes the value may be waiting for the very credit that this one holds.
            if precedes_creation {
                request.responder.refund();
            }
        });
        if let Some(request) = &mut ready {
            request.responder.lane = lane;
        } else if let Some(lane) = lane {
            self.scheduler.open_lane(lane);
        }
        ready
    }

    fn start_fetch(&self, mut request: Box<Waiting>) {
        let value = request.message.refs[0].value().and_then(Result::ok);
        if value.as_ref().is_some_and(is_actors_own) {
            return request.refuse(Fault::new(FaultKind::Agent, "an actor cannot be fetched"));
        }
        let snapshot = value.as_ref().and_then(|value| value.downcast_ref::<Snapshot>());
        if let Some(snapshot) = snapshot.filter(|snapshot| snapshot.answers(&request.message)) {
            return request.responder.reply(snapshot.offer(&request.message));
        }
        // Any other value travels whole.
        if request.message.format == Format::Snapshot {
            (request.message.format, request.message.body) = (Format::Pickle, Buffer::empty());
        }
        self.local.runtime.serve(Request(request));
    }

    fn start(&self, mut request: Box<Waiting>) {
        let Waiting { op, function, responder, .. } = &mut *request;
        trace(&self.local, Step::Serve(op, function), &responder.peer, responder.call);
        if op.streams() {
            self.writers.open(responder, function.clone());
        }
        if request.op == Op::Fetch {
            return self.start_fetch(request);
        }
        if !matches!(request.op, Op::Discover(..) | Op::Backward(..) | Op::Progress(_)) {
            return request.responder.served().enter(|| self.local.runtime.serve(Request(request)));
        }
        let Waiting { op, message, mut responder, .. } = *request;
        responder.started();
        let outcome = match op {
            Op::Discover(pass, marks) => self.passes.discover(pass, marks),
            Op::Backward(pass, marks) => self.passes.run(pass, marks, &message.body).map(|()| Vec::new()),
            Op::Progress(pass) => Ok(self.passes.progress(pass)),
            _ => unreachable!("the runtime serves the other ops"),
        };
        match outcome {
            Ok(body) => responder.reply(Outgoing { body: body.as_slice().into(), ..Outgoing::default() }),
            Err(fault) => responder.fail(fault, Outgoing::default()),
        }
    }
}
