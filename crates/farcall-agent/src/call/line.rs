//! Calls that wait for room in the queue to their callee, while the threads that made them go on.
//!
//! Each callee has a line, which a thread of the pool sends in order. A call's maker cancels it when it stops waiting,
//! so a line holds no more than the runtime's tasks do.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use farcall_proto::WorkerId;
use farcall_proto::credit::WindowId;
use farcall_proto::envelope::Op;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Call, Caller, Invocation};
use crate::message::{ROOM_POLL, own_lane};
use crate::net::Peer;
use crate::{Error, Outgoing};

struct Unsent {
    call: Arc<Call>,
    op: Op,
    lane: u32,
    message: Outgoing<'static>,
}

pub(crate) struct Lines {
    caller: Arc<Caller>,
    /// A callee has an entry for as long as a thread attends to its line.
    lines: Mutex<FxHashMap<WorkerId, VecDeque<Unsent>>>,
}

impl Lines {
    pub fn new(caller: &Arc<Caller>) -> Arc<Self> {
        Arc::new(Self { caller: caller.clone(), lines: Mutex::default() })
    }

    pub fn start(self: &Arc<Self>, mut invocation: Invocation<'static>) -> Result<Arc<Call>, Error> {
        let peer = self.caller.network.peer(invocation.to);
        let has_line = self.lines.lock().contains_key(&peer.id);
        if !has_line && self.has_room(&peer) {
            invocation.message.admitted = true;
            return self.caller.start(invocation);
        }
        let Invocation { op, function, message, timeout, .. } = invocation;
        let call = self.caller.defer(Some(&peer), &op, function, timeout)?;
        let mut lines = self.lines.lock();
        let is_first = !lines.contains_key(&peer.id);
        lines.entry(peer.id).or_default().push_back(Unsent { call: call.clone(), op, lane: own_lane(), message });
        drop(lines);
        if is_first {
            let this = self.clone();
            self.caller.scheduler.spawn_waiting(move || this.attend(&peer));
        }
        Ok(call)
    }

    fn has_room(&self, peer: &Peer) -> bool {
        peer.is_gone() || self.caller.messenger.has_room(peer, WindowId::PEER)
    }

    fn attend(&self, peer: &Peer) {
        let step = || {
            while self.has_room(peer) {
                let Some(Unsent { call, op, lane, message }) = self.take_first(peer.id) else { return Break(()) };
                self.caller.send_deferred(&call, peer.id, op, lane, Ok(message));
            }
            if self.drop_ended_calls(peer.id) { Continue(ROOM_POLL) } else { Break(()) }
        };
        if self.caller.scheduler.repeat(None, step).is_err() {
            let _failed_as_the_worker_stopped = self.lines.lock().remove(&peer.id);
        }
    }

    /// Ends the line if it is empty.
    fn take_first(&self, callee: WorkerId) -> Option<Unsent> {
        let mut lines = self.lines.lock();
        let first = lines.get_mut(&callee)?.pop_front();
        if first.is_none() {
            lines.remove(&callee);
        }
        first
    }

    /// Returns whether any are left, and otherwise ends the line.
    fn drop_ended_calls(&self, callee: WorkerId) -> bool {
        let mut lines = self.lines.lock();
        let Entry::Occupied(mut line) = lines.entry(callee) else { return false };
        let mut ended = VecDeque::new();
        if line.get().iter().any(|unsent| unsent.call.is_done()) {
            (ended, *line.get_mut()) = line.get_mut().drain(..).partition(|unsent| unsent.call.is_done());
        }
        let has_calls = !line.get().is_empty();
        if !has_calls {
            line.remove();
        }
        // Their references are dropped without the lock.
        drop((lines, ended));
        has_calls
    }
}
