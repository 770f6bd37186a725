//! The caller's side: calls in flight, and waiting for them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_link::Ticket;
use farcall_proto::WorkerId;
use farcall_proto::envelope::{Control, Envelope, Fault, FaultKind, Op};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::message::{Direction, Incoming, Outgoing};
use super::send::own_lane;
use crate::net::{Peer, Urgency};
use crate::status::Activity;
use crate::trace::Step;
use crate::{Agent, Error, Notify, Ref};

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

/// What a callee answered.
pub struct Reply {
    /// Set if the call failed there. The message may then hold the exception.
    pub fault: Option<Fault>,
    /// The result.
    pub message: Incoming,
}

/// A call, the ticket of a message that is still read in place, and the reference that it creates.
type Sent<'a> = (Arc<Call>, Option<Ticket<'a>>, Option<Ref>);

type Hook = Box<dyn FnOnce() + Send>;

/// A call that has been sent.
pub struct Call {
    number: u64,
    peer: Arc<Peer>,
    function: CompactString,
    began: Instant,
    timeout: Option<Duration>,
    /// The reply then holds nothing, and the call lives as long as its reference.
    creates: bool,
    done: AtomicBool,
    notify: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reply: Option<Box<Reply>>,
    error: Option<Box<Error>>,
    hook: Option<Hook>,
}

impl Call {
    /// Whether the call has ended.
    pub fn is_done(&self) -> bool {
        // Pairs with the release store in `Agent::finish`.
        self.done.load(Acquire)
    }

    /// Why the call ended without a reply, if it did.
    pub fn error(&self) -> Option<Error> {
        self.state.lock().error.as_deref().cloned()
    }

    /// The outcome of a call that has ended. A reply is given only once, and never for an op that creates a value.
    pub fn take(&self) -> Option<Result<Reply, Error>> {
        let mut state = self.state.lock();
        state.reply.take().map(|reply| Ok(*reply)).or_else(|| state.error.as_deref().cloned().map(Err))
    }

    /// Runs `hook` when the call ends, or now if it has, in place of any earlier hook. It runs on
    /// whichever thread ends the call, perhaps while reading a link: it must not wait or enter the runtime.
    pub fn on_done(&self, hook: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if self.is_done() {
            drop(state);
            hook();
        } else {
            let _earlier = state.hook.replace(Box::new(hook));
            drop(state);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.began.checked_add(self.timeout?)
    }

    fn timed_out(&self) -> Error {
        Error::CallTimeout {
            worker: self.peer.name(),
            function: self.function.to_string(),
            limit: self.timeout.unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Calls {
    table: Mutex<Table>,
    numbers: AtomicU64,
    /// Counts a call until its hook has run, so that shutdown sees no gap before the work that it spawns.
    unfinished: AtomicUsize,
    /// Requests that this worker has taken in and not answered.
    pub unanswered: AtomicUsize,
    pub(super) queued_for_self: AtomicU64,
    pub(super) warned_of_backlog: AtomicBool,
}

#[derive(Default)]
struct Table {
    pending: FxHashMap<u64, Arc<Call>>,
    /// Of asynchronous calls. A blocked caller keeps its own time.
    deadlines: BTreeSet<(Instant, u64)>,
    /// When the housekeeper will next look.
    alarm: Option<Instant>,
}

impl Calls {
    /// The count of calls ever made, if none is in flight.
    pub fn made_if_idle(&self) -> Option<u64> {
        let made = self.numbers.load(SeqCst);
        (self.unfinished.load(SeqCst) == 0).then_some(made)
    }

    pub fn activities(&self, most: usize) -> Vec<Activity<Instant>> {
        let activity =
            |call: &Arc<Call>| Activity { function: call.function.clone(), peer: call.peer.id, age: call.began };
        self.table.lock().pending.values().take(most).map(activity).collect()
    }
}

impl Agent {
    /// Makes a call and waits for its reply. The arguments are read in place meanwhile.
    pub fn call(&self, invocation: Invocation<'_>) -> Result<Reply, Error> {
        self.check_running()?;
        let peer = self.peer(invocation.to);
        let mut waiter = None;
        let (call, ticket, _) = self.send_request(&peer, invocation, Some(&mut || waiter = Some(self.waiter(true))))?;
        let mut waiter = waiter.unwrap_or_else(|| self.waiter(true));
        if let Err(stop) = waiter.until(&call.notify, call.deadline(), || call.is_done().then_some(())) {
            let error = stop.into_error(|| call.timed_out());
            self.finish(call.number, peer.id, Err(error.clone()));
            return Err(error);
        }
        drop((waiter, ticket));
        call.take().expect("only this thread takes the call's reply")
    }

    /// Starts a call. It waits only while the link takes a large message promptly, or while the queue to
    /// the callee is full. An error means that the message could not be made; a lost callee fails the call.
    pub fn start(&self, invocation: Invocation<'_>) -> Result<Arc<Call>, Error> {
        self.start_any(invocation).map(|(call, _)| call)
    }

    /// As [`start`](Self::start) for an op that creates a value, whose reference is put first in the message.
    pub fn create(&self, invocation: Invocation<'_>) -> Result<(Arc<Call>, Ref), Error> {
        let (call, reference) = self.start_any(invocation)?;
        Ok((call, reference.expect("the op creates a value")))
    }

    fn start_any(&self, invocation: Invocation<'_>) -> Result<(Arc<Call>, Option<Ref>), Error> {
        self.check_running()?;
        let peer = self.peer(invocation.to);
        let (call, ticket, reference) = self.send_request(&peer, invocation, None)?;
        self.capture(ticket);
        Ok((call, reference))
    }

    /// Waits for a call to end, or for `deadline`. The call's own timeout ends the call.
    pub fn await_call(&self, call: &Call, deadline: Option<Instant>) -> Result<(), Error> {
        self.wait(&call.notify, deadline, &call.function, || call.is_done().then_some(()))
    }

    /// Ends a call here, and asks its callee to drop it if it has not started. Returns whether it was in flight.
    pub fn cancel(&self, call: &Call) -> bool {
        let ended = !self.is_stopped() && self.finish(call.number, call.peer.id, Err(Error::Cancelled));
        if ended {
            self.tell(&call.peer, Control::Cancel(call.number), Urgency::Now);
        }
        ended
    }

    /// A caller that will block gives `attend`, which is called if all that is left is a write to the link.
    fn send_request<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        invocation: Invocation<'a>,
        attend: Option<&mut dyn FnMut()>,
    ) -> Result<Sent<'a>, Error> {
        let Invocation { op, function, message, timeout, .. } = invocation;
        let blocking = attend.is_some();
        let call = Arc::new(Call {
            number: self.calls.numbers.fetch_add(1, SeqCst),
            peer: peer.clone(),
            function: function.clone(),
            began: Instant::now(),
            timeout,
            creates: op.creates(),
            done: AtomicBool::new(false),
            notify: Notify::default(),
            state: Mutex::default(),
        });
        if op.is_user() && !message.admitted {
            self.await_room(peer, call.deadline(), || call.timed_out())?;
        }
        message.context.iter().for_each(|(context, _)| context.note_callee(peer.id));
        let mut packed = self.pack(peer, Direction::Request, message)?;
        let created = op.creates().then(|| self.new_ref(peer.id));
        created.iter().for_each(|reference| packed.refs.insert(0, reference.clone()));

        self.trace(Step::Call(&function), peer, call.number);
        self.register(&call, !blocking);
        // Checked after registering, so that either this or the sweep that follows a loss ends the call.
        if let Err(error) = self.check_running().and_then(|()| peer.check_live()) {
            self.finish(call.number, peer.id, Err(error));
            return Ok((call, None, created));
        }
        let paced = !blocking && op.is_user() && peer.costly_writes.load(Relaxed);
        let since_began = |time: Instant| (time - self.began).as_nanos() as u64;
        let in_burst =
            paced && since_began(call.began).saturating_sub(peer.last_request.load(Relaxed)) < BURST.as_nanos() as u64;
        let lane = if op.is_user() || op == Op::Fetch { own_lane() } else { 0 };
        let envelope = |contents| Envelope::Request { call: call.number, lane, op, function, contents };
        attend.filter(|_| packed.trailing.is_empty() && peer.id != self.id()).into_iter().for_each(|attend| attend());
        let ticket = self.transmit(peer, packed, lane, if in_burst { Urgency::Soon } else { Urgency::Now }, envelope);
        if paced {
            peer.last_request.store(since_began(Instant::now()), Relaxed);
        }
        let ticket = ticket.inspect_err(|error| _ = self.finish(call.number, peer.id, Err(error.clone())))?;
        Ok((call, ticket, created))
    }

    fn register(&self, call: &Arc<Call>, timed_here: bool) {
        self.calls.unfinished.fetch_add(1, SeqCst);
        let mut table = self.calls.table.lock();
        table.pending.insert(call.number, call.clone());
        if let Some(deadline) = call.deadline().filter(|_| timed_here) {
            table.deadlines.insert((deadline, call.number));
            if table.alarm.is_none_or(|alarm| deadline < alarm) {
                table.alarm = Some(deadline);
                self.housekeeper.wake();
            }
        }
    }

    /// Ends a call to `callee`. Returns false if it had ended already.
    pub(super) fn finish(&self, number: u64, callee: WorkerId, outcome: Result<Reply, Error>) -> bool {
        let mut table = self.calls.table.lock();
        let call = match table.pending.entry(number) {
            std::collections::hash_map::Entry::Occupied(entry) if entry.get().peer.id == callee => entry.remove(),
            _ => return false,
        };
        if let Some(deadline) = call.deadline() {
            table.deadlines.remove(&(deadline, number));
        }
        drop(table);
        let failed = !outcome.as_ref().is_ok_and(|reply| reply.fault.is_none());
        self.trace(Step::End { failed }, &call.peer, number);
        let outcome = outcome.and_then(|reply| match &reply.fault {
            Some(fault @ Fault { kind: FaultKind::Lost(_) | FaultKind::Memory, .. }) => {
                Err(self.error_of(fault.clone()))
            }
            _ => Ok(reply),
        });
        let mut state = call.state.lock();
        match outcome {
            Ok(_) if call.creates => {}
            Ok(mut reply) => {
                reply.message.expire_at(call.deadline());
                state.reply = Some(Box::new(reply));
            }
            Err(error) => state.error = Some(Box::new(error)),
        }
        call.done.store(true, Release);
        let hook = state.hook.take();
        drop(state);
        hook.into_iter().for_each(|hook| hook());
        self.calls.unfinished.fetch_sub(1, SeqCst);
        call.notify.notify();
        true
    }

    /// Fails the calls to `callee`, or all.
    pub fn fail_calls(&self, callee: Option<WorkerId>, error: &Error) {
        let concerned = |call: &&Arc<Call>| callee.is_none_or(|callee| call.peer.id == callee);
        let mut calls: Vec<_> = self
            .calls
            .table
            .lock()
            .pending
            .values()
            .filter(concerned)
            .map(|call| (call.number, call.peer.id))
            .collect();
        calls.sort_unstable();
        for (number, callee) in calls {
            self.finish(number, callee, Err(error.clone()));
        }
    }

    /// Fails the calls whose time is up. Returns when to look again, which is by `latest`.
    pub(crate) fn expire_calls(&self, latest: Instant) -> Instant {
        loop {
            let mut table = self.calls.table.lock();
            let first = table.deadlines.first().copied();
            let Some((_, number)) = first.filter(|(deadline, _)| *deadline <= Instant::now()) else {
                return *table.alarm.insert(first.map_or(latest, |(deadline, _)| deadline.min(latest)));
            };
            let call = table.pending[&number].clone();
            drop(table);
            self.finish(number, call.peer.id, Err(call.timed_out()));
        }
    }
}
