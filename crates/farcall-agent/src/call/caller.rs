//! The caller's side: sending requests, and the table of calls in flight.

mod ending;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_link::Ticket;
use farcall_proto::WorkerId;
use farcall_proto::credit::WindowId;
use farcall_proto::envelope::{Control, Envelope, Op};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Call, Reply};
use crate::local::{Local, deadline};
use crate::message::{Messenger, own_lane, window_of};
use crate::net::{Network, Peer, Urgency};
use crate::refs::References;
use crate::scheduler::Scheduler;
use crate::status::Activity;
use crate::trace::{Step, trace};
use crate::{Direction, Error, Outgoing, Ref};

/// Asynchronous requests this close together share a system call: 8 µs a call instead of 17.
const BURST: Duration = Duration::from_micros(20);

/// A call to make.
pub struct Invocation<'a> {
    /// The callee.
    pub to: WorkerId,
    /// What it should do.
    pub op: Op,
    /// The function's name.
    pub function: CompactString,
    /// The arguments.
    pub message: Outgoing<'a>,
    /// How long the reply may take. `None` is for ever.
    pub timeout: Option<Duration>,
}

struct Sent<'a> {
    call: Arc<Call>,
    /// Set while the request is read in place.
    ticket: Option<Ticket<'a>>,
    created: Option<Ref>,
}

pub(crate) struct Caller {
    local: Arc<Local>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) network: Arc<Network>,
    references: Arc<References>,
    pub(super) messenger: Arc<Messenger>,
    table: Mutex<Table>,
    numbers: AtomicU64,
    /// Counts a call until its hook has run, so that shutdown sees no gap before the work that it spawns.
    /// Streams do not count, since a shutdown closes them.
    unfinished: AtomicUsize,
}

#[derive(Default)]
struct Table {
    pending: FxHashMap<u64, Arc<Call>>,
    /// Of asynchronous calls. A blocked caller keeps its own time.
    deadlines: BTreeSet<(Instant, u64)>,
    /// When the housekeeper will next look.
    alarm: Option<Instant>,
}

/// Making calls.
impl Caller {
    pub fn new(
        local: &Arc<Local>,
        scheduler: &Arc<Scheduler>,
        network: &Arc<Network>,
        references: &Arc<References>,
        messenger: &Arc<Messenger>,
    ) -> Arc<Self> {
        Arc::new(Self {
            local: local.clone(),
            scheduler: scheduler.clone(),
            network: network.clone(),
            references: references.clone(),
            messenger: messenger.clone(),
            table: Mutex::default(),
            numbers: AtomicU64::new(0),
            unfinished: AtomicUsize::new(0),
        })
    }

    pub fn call(&self, invocation: Invocation<'_>) -> Result<Reply, Error> {
        self.local.check_running()?;
        let peer = self.network.peer(invocation.to);
        let mut waiter = None;
        let attend = &mut || waiter = Some(self.scheduler.waiter(true));
        let Sent { call, ticket, .. } = self.send(&peer, invocation, Some(attend))?;
        let mut waiter = waiter.unwrap_or_else(|| self.scheduler.waiter(true));
        if let Err(stop) = waiter.until(&call.notify, call.deadline(), || call.is_done().then_some(())) {
            return Err(self.fail(&call, stop.into_error(|| call.timed_out())));
        }
        drop((waiter, ticket));
        call.take().expect("only this thread takes the call's reply")
    }

    pub fn start(&self, invocation: Invocation<'_>) -> Result<Arc<Call>, Error> {
        self.start_any(invocation).map(|(call, _)| call)
    }

    pub fn create(&self, invocation: Invocation<'_>) -> Result<(Arc<Call>, Ref), Error> {
        let (call, created) = self.start_any(invocation)?;
        Ok((call, created.expect("the op creates a value")))
    }

    fn start_any(&self, invocation: Invocation<'_>) -> Result<(Arc<Call>, Option<Ref>), Error> {
        self.local.check_running()?;
        let peer = self.network.peer(invocation.to);
        let Sent { call, ticket, created } = self.send(&peer, invocation, None)?;
        self.messenger.capture(ticket).map_err(|error| self.fail(&call, error))?;
        Ok((call, created))
    }

    pub fn await_call(&self, call: &Call, deadline: Option<Instant>) -> Result<(), Error> {
        self.scheduler.wait(&call.notify, deadline, &call.function, || call.is_done().then_some(()))
    }

    /// A stream's timeout is for each item, and is its reader's business.
    fn new_call(
        &self,
        peer: Option<&Arc<Peer>>,
        op: &Op,
        function: CompactString,
        timeout: Option<Duration>,
    ) -> Arc<Call> {
        Call::new(self.numbers.fetch_add(1, SeqCst), peer, op, function, timeout.filter(|_| !op.streams()))
    }

    /// Begins a call that cannot be sent yet. Its time runs, and it can be cancelled. One to an actor whose next owner
    /// is not known has no `peer`.
    pub fn defer(
        &self,
        peer: Option<&Arc<Peer>>,
        op: &Op,
        function: CompactString,
        timeout: Option<Duration>,
    ) -> Result<Arc<Call>, Error> {
        self.local.check_running()?;
        let call = self.new_call(peer, op, function, timeout);
        call.is_deferred.store(true, SeqCst);
        self.register(&call, true);
        self.local.check_running().map_err(|error| self.fail(&call, error))?;
        Ok(call)
    }

    /// Sends such a call.
    pub fn send_deferred(&self, call: &Call, to: WorkerId, op: Op, lane: u32, message: Result<Outgoing<'_>, Error>) {
        let peer = call.peer.get_or_init(|| self.network.peer(to));
        call.is_deferred.store(false, SeqCst);
        let send = || {
            let message = message?;
            if let Some((context, _)) = &message.context {
                context.note_callee(peer.id);
            }
            let packed = self.messenger.pack(peer, Direction::Request, message, call.deadline())?;
            peer.check_live().map_err(|error| call.explain_unsent(error))?;
            trace(&self.local, Step::Call(&op, &call.function), peer, call.number);
            let timeout = milliseconds(call.deadline().map(|due| due.saturating_duration_since(Instant::now())));
            let function = call.function.clone();
            let envelope = |contents| Envelope::Request { call: call.number, lane, timeout, op, function, contents };
            self.messenger.capture(self.messenger.transmit(peer, packed, lane, Urgency::Now, envelope)?)
        };
        if call.is_done() {
            return;
        }
        if let Err(error) = send() {
            self.fail(call, call.explain(error));
        } else if call.error().is_some() {
            // Whoever ended it meanwhile may have told the callee before the request was there.
            self.take_back(call, Control::Cancel(call.number));
        }
    }

    /// A caller that will block gives `attend`, which is called if all that is left is a write to the link.
    fn send<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        invocation: Invocation<'a>,
        attend: Option<&mut dyn FnMut()>,
    ) -> Result<Sent<'a>, Error> {
        let Invocation { op, function, message, timeout, .. } = invocation;
        let call = self.new_call(Some(peer), &op, function.clone(), timeout);
        let blocking = attend.is_some();
        if op.is_user() && !message.admitted {
            let (window, due) = (window_before_creation(&op, &message), deadline(timeout));
            self.messenger.await_room(peer, window, due, || call.timed_out_after(timeout))?;
        }
        if let Some((context, _)) = &message.context {
            context.note_callee(peer.id);
        }
        let mut packed = match self.messenger.pack(peer, Direction::Request, message, call.deadline()) {
            Ok(packed) => packed,
            // A value that was never asked for can have no reference.
            Err(error) if op.creates() => return Err(call.explain(error)),
            Err(error) => {
                self.register(&call, false);
                let error = call.explain_unsent(error);
                return self.end_unsent(call, error, None);
            }
        };
        let created = op.creates().then(|| self.references.create(peer.id));
        if let Some(reference) = &created {
            packed.refs.insert(0, reference.clone());
        }

        trace(&self.local, Step::Call(&op, &function), peer, call.number);
        self.register(&call, !blocking);
        // Checked after registering, so that either this or the sweep that follows a loss ends the call.
        if let Err(error) = self.local.check_running().and_then(|()| peer.check_live()) {
            self.fail(&call, call.explain_unsent(error));
            return Ok(Sent { call, ticket: None, created });
        }

        let paced = !blocking && op.is_user() && peer.has_costly_writes();
        let urgency = if paced && self.is_in_burst(&call) { Urgency::Soon } else { Urgency::Now };
        let lane = if op.is_user() || op == Op::Fetch { own_lane() } else { 0 };
        let timeout = milliseconds(timeout.filter(|_| !call.streams));
        let envelope = |contents| Envelope::Request { call: call.number, lane, timeout, op, function, contents };
        if let Some(attend) = attend.filter(|_| packed.trailing.is_empty() && peer.id != self.local.id()) {
            attend();
        }
        let ticket = self.messenger.transmit(peer, packed, lane, urgency, envelope);
        if paced {
            peer.last_request.store(self.local.age(), Relaxed);
        }
        match ticket {
            Ok(ticket) => Ok(Sent { call, ticket, created }),
            Err(error) => self.end_unsent(call, error, created),
        }
    }

    /// A timeout or a lost callee is the call's outcome, whenever it comes. Any other failure to send is an error.
    fn end_unsent<'a>(&self, call: Arc<Call>, error: Error, created: Option<Ref>) -> Result<Sent<'a>, Error> {
        match self.fail(&call, call.explain(error)) {
            Error::CallTimeout { .. } | Error::Lost { .. } => Ok(Sent { call, ticket: None, created }),
            error => Err(error),
        }
    }

    fn is_in_burst(&self, call: &Call) -> bool {
        let last_request = Duration::from_nanos(call.peer().map_or(0, |peer| peer.last_request.load(Relaxed)));
        call.began - self.local.began < last_request + BURST
    }

    fn register(&self, call: &Arc<Call>, timed_here: bool) {
        self.unfinished.fetch_add(usize::from(!call.streams), SeqCst);
        let mut table = self.table.lock();
        table.pending.insert(call.number, call.clone());
        if let Some(deadline) = call.deadline().filter(|_| timed_here) {
            table.deadlines.insert((deadline, call.number));
            if table.alarm.is_none_or(|alarm| deadline < alarm) {
                table.alarm = Some(deadline);
                self.local.alarm.ring();
            }
        }
    }
}

/// Looking at calls.
impl Caller {
    /// The count of calls ever made.
    pub fn made(&self) -> u64 {
        self.numbers.load(SeqCst)
    }

    /// The calls that have not ended, but for streams.
    pub fn in_flight(&self) -> Vec<Arc<Call>> {
        self.table.lock().pending.values().filter(|call| !call.streams).cloned().collect()
    }

    /// Whether a call to `callee` has not ended, streams apart.
    pub fn is_calling(&self, callee: WorkerId) -> bool {
        self.table.lock().pending.values().any(|call| !call.streams && call.callee() == Some(callee))
    }

    /// The count of calls ever made, if none is in flight.
    pub fn made_if_idle(&self) -> Option<u64> {
        let made = self.made();
        (self.unfinished.load(SeqCst) == 0).then_some(made)
    }

    /// The calls in flight, but for streams.
    pub fn activities(&self, most: usize) -> Vec<Activity<Instant>> {
        let table = self.table.lock();
        table.pending.values().filter(|call| !call.streams).filter_map(|call| call.activity()).take(most).collect()
    }

    /// The streams that this worker reads: for each, how many items the program has taken and how many wait for it.
    pub fn streams(&self, most: usize) -> Vec<(Activity<Instant>, (u64, usize))> {
        let calls: Vec<_> =
            self.table.lock().pending.values().filter(|call| call.streams).take(most).cloned().collect();
        calls.iter().filter_map(|call| Some((call.activity()?, call.state.lock().inbox().counts()))).collect()
    }
}

/// A timeout as a request states it.
fn milliseconds(timeout: Option<Duration>) -> u64 {
    timeout.map_or(0, |timeout| u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX).max(1))
}

/// The window of a request that does not have the reference that it creates yet, so that its subject is the first.
pub(crate) fn window_before_creation(op: &Op, message: &Outgoing<'_>) -> WindowId {
    window_of(if op.takes_turn() { &Op::CallActor } else { op }, &message.refs)
}
