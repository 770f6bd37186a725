//! How a call in flight ends: by its reply, its deadline, a cancellation or a loss.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use farcall_proto::envelope::{Control, Fault, FaultKind};
use farcall_proto::{Violation, WorkerId};

use super::Caller;
use crate::net::{Peer, Urgency};
use crate::trace::{Step, trace};
use crate::{Call, Departure, Error, Incoming, Reply};

impl Caller {
    /// Ends a call to `callee`. Returns false if it had ended already.
    pub fn finish(&self, number: u64, callee: WorkerId, outcome: Result<Reply, Error>) -> bool {
        self.end(number, Some(callee), outcome)
    }

    /// The same, whoever its callee is if none is given.
    fn end(&self, number: u64, callee: Option<WorkerId>, outcome: Result<Reply, Error>) -> bool {
        let mut table = self.table.lock();
        let call = match table.pending.entry(number) {
            Entry::Occupied(entry) if callee.is_none() || entry.get().callee() == callee => entry.remove(),
            _ => return false,
        };
        if let Some(deadline) = call.deadline() {
            table.deadlines.remove(&(deadline, number));
        }
        drop(table);
        let failed = !outcome.as_ref().is_ok_and(|reply| reply.fault.is_none());
        if let Some(peer) = call.peer() {
            trace(&self.local, Step::End { failed }, peer, number);
        }
        call.end(outcome.and_then(|reply| match &reply.fault {
            Some(fault @ Fault { kind: FaultKind::Lost(_) | FaultKind::Refused(_) | FaultKind::Memory, .. }) => {
                Err(self.network.error_of(fault.clone()))
            }
            _ => Ok(reply),
        }));
        self.unfinished.fetch_sub(usize::from(!call.streams), SeqCst);
        call.notify.notify();
        true
    }

    /// Ends a call with `error`, and gives that back. An actor does not start a call that nobody waits for, nor does a
    /// worker that has chosen so.
    pub(super) fn fail(&self, call: &Call, error: Error) -> Error {
        let was_in_flight = self.end(call.number, None, Err(error.clone()));
        let is_abandoned = was_in_flight && matches!(error, Error::CallTimeout { .. } | Error::Interrupted);
        let drops_it = |peer: &Arc<Peer>| call.is_user && peer.card().is_some_and(|card| card.drops_abandoned_calls);
        if is_abandoned && (call.takes_turn || call.peer().is_some_and(drops_it)) {
            self.take_back(call, Control::Expire(call.number));
        }
        error
    }

    pub fn cancel(&self, call: &Call) -> bool {
        self.cancel_with(call, Error::Cancelled)
    }

    fn cancel_with(&self, call: &Call, error: Error) -> bool {
        let was_in_flight = !self.local.is_stopped() && self.end(call.number, None, Err(error));
        if was_in_flight {
            self.take_back(call, Control::Cancel(call.number));
        }
        was_in_flight
    }

    /// Withdraws a request, or sends `word` after it if it has gone.
    pub(super) fn take_back(&self, call: &Call, word: Control) {
        let Some(peer) = call.peer() else { return };
        let withdrawn = peer.outbox.session().withdraw_request(call.number);
        if !withdrawn {
            self.network.tell(peer, word, Urgency::Now);
        }
    }

    /// Takes an item of a stream and its size, or the shortage that cost it its parts. That ends the stream.
    pub fn take_item(
        &self,
        from: WorkerId,
        number: u64,
        item: Result<(Incoming, u64), Error>,
    ) -> Result<(), Violation> {
        let call = self.table.lock().pending.get(&number).filter(|call| call.callee() == Some(from)).cloned();
        match (call, item) {
            (Some(call), Ok((item, size))) => call.push_item(item, size)?,
            (Some(call), Err(shortage)) => drop(self.cancel_with(&call, shortage)),
            (None, _) => {}
        }
        Ok(())
    }

    /// Fails the calls to `callee`, or all.
    pub fn fail_all(&self, callee: Option<WorkerId>, error: &Error) {
        for call in self.calls_to(callee) {
            self.fail(&call, error.clone());
        }
    }

    /// Fails the calls to a worker that has gone, and says of each whether it is known not to have started.
    pub fn lose(&self, peer: &Peer, departure: &Arc<Departure>) {
        let has_linked = peer.has_linked();
        for call in self.calls_to(Some(peer.id)) {
            let is_unstarted = !has_linked || call.is_deferred() || (departure.has_answered_all && !call.streams);
            self.fail(&call, Error::Lost { departure: departure.clone(), refused: call.is_user && is_unstarted });
        }
    }

    /// In the order in which they were made.
    fn calls_to(&self, callee: Option<WorkerId>) -> Vec<Arc<Call>> {
        let concerned = |call: &&Arc<Call>| callee.is_none_or(|callee| call.callee() == Some(callee));
        let mut calls: Vec<Arc<Call>> = self.table.lock().pending.values().filter(concerned).cloned().collect();
        calls.sort_unstable_by_key(|call| call.number);
        calls
    }

    /// Fails the calls whose time is up. Returns when to look again, which is by `latest`.
    pub fn expire(&self, latest: Instant) -> Instant {
        loop {
            let mut table = self.table.lock();
            let first = table.deadlines.first().copied();
            let Some((_, number)) = first.filter(|(deadline, _)| *deadline <= Instant::now()) else {
                return *table.alarm.insert(first.map_or(latest, |(deadline, _)| deadline.min(latest)));
            };
            let call = table.pending[&number].clone();
            drop(table);
            self.fail(&call, call.timed_out());
        }
    }
}
