//! What follows the loss of a peer: each part lets go of it, and a client is at last forgotten. A loss can also be
//! decreed, by an eviction.

use std::sync::Arc;
use std::time::Duration;

use farcall_proto::WorkerId;
use farcall_proto::envelope::Op;

use super::Agent;
use crate::net::{Ending, Peer};
use crate::{Call, Departure, Error, Invocation, Outgoing};

/// So many clients are remembered after they have gone. Other members' notes about one may still come, and about a
/// worker that it does not know, a member can answer only after seconds.
const REMEMBERED_CLIENTS: usize = 64;
/// How long an eviction waits for the members to confirm it. Another of them may hang too.
const CONFIRMATION: Duration = Duration::from_secs(2);
/// How long it first waits for the worker itself, whose agent answers unless its whole process is stopped.
const NOTICE: Duration = Duration::from_millis(200);

impl Agent {
    /// `settled` means that the peer left no reference in flight.
    pub(super) fn let_go_of(&self, peer: &Peer, departure: Arc<Departure>, settled: bool) {
        let was_member = !peer.id.is_client() && self.members.remove(peer, &departure);
        if self.local.is_leaving() {
            self.caller.fail_all(Some(peer.id), &Error::Stopped);
        } else {
            let is_expected = departure.orderly || self.members.is_forming() || self.leaving.has_group_finished();
            if was_member && peer.has_linked() && !is_expected {
                tracing::warn!("{} lost {}: {}", self.local.name(), departure.name, departure.cause);
            }
            self.references.lose(peer.id, if settled { Vec::new() } else { self.receivers_of(peer.id) });
            self.contexts.lose(|worker| worker == peer.id);
            self.passes.lose(|worker| worker == peer.id);
            self.messenger.pairs.close(|worker| worker == peer.id);
            self.seek_rank_zero();
            self.caller.lose(peer, &departure);
            self.snapshots.lose(peer.id);
            if self.leaving.has_group_finished() {
                self.actors.stop_restarting();
            }
            self.actors.lose(peer.id);
        }
        self.callee.release_held(peer.id);
        self.callee.writers.lose(peer.id);
        self.messenger.transfers.note_loss();
        if peer.id.is_client() {
            self.remember_client(peer.id);
        }
        self.local.news.notify();
    }

    /// The workers to which `sender` may have forwarded references. Clients have no links to each other.
    fn receivers_of(&self, sender: WorkerId) -> Vec<WorkerId> {
        let mut receivers = Vec::from_iter(self.members.live());
        if !sender.is_client() {
            receivers.extend(self.network.live_clients().iter().map(|client| client.id));
        }
        receivers
    }

    /// Forgets the oldest that have gone in its place, but for those whose references are still being settled.
    fn remember_client(&self, client: WorkerId) {
        let mut departed = self.departed_clients.lock();
        departed.push_back(client);
        let excess = departed.len().saturating_sub(REMEMBERED_CLIENTS);
        let mut oldest: Vec<WorkerId> = departed.drain(..excess).collect();
        drop(departed);
        oldest.retain(|&client| {
            let is_settled = self.references.forget(client);
            if is_settled {
                self.snapshots.forget(client);
                self.network.forget(client);
            }
            !is_settled
        });
        self.departed_clients.lock().extend(oldest);
    }

    /// Has every member take `worker` for lost, and waits a moment for them to confirm that.
    pub fn evict(&self, worker: WorkerId) -> Result<(), Error> {
        self.local.check_running()?;
        if worker == self.id() {
            return Err(Error::Message(format!("{} cannot evict itself. Call shutdown", self.local.name())));
        }
        let notice = self.tell_to_evict(worker, worker, NOTICE)?;
        self.caller.await_call(&notice, None)?;
        let others = self.members.live().into_iter().filter(|member| ![worker, self.id()].contains(member));
        let calls =
            others.map(|member| self.tell_to_evict(member, worker, CONFIRMATION)).collect::<Result<Vec<_>, _>>()?;
        self.take_for_lost(worker, self.local.name());
        calls.iter().try_for_each(|call| self.caller.await_call(call, None))
    }

    fn tell_to_evict(&self, to: WorkerId, worker: WorkerId, limit: Duration) -> Result<Arc<Call>, Error> {
        let (op, message) = (Op::Evict(worker), Outgoing::default());
        self.caller.start(Invocation { to, op, function: "evict".into(), message, timeout: Some(limit) })
    }

    /// Carries out the evictions that others have asked for. The thread that read one could not, since that takes the
    /// lock of a second reader.
    pub(super) fn carry_out_evictions(&self) {
        for (worker, responder) in self.callee.take_evictions() {
            let evictor = self.network.peer(responder.origin().0).name();
            if worker == self.id() {
                self.stand_aside(&evictor)
            } else {
                self.take_for_lost(worker, &evictor)
            }
            responder.reply(Outgoing::default());
        }
    }

    /// It is about to lose every member, and must not take itself for the group's last survivor.
    fn stand_aside(&self, evictor: &str) {
        tracing::warn!("{} has been evicted from its group by {evictor}", self.local.name());
        self.rendezvous.give_up_place();
        self.actors.stop_restarting();
    }

    /// Whether this worker has heard that it has been evicted.
    pub fn is_evicted(&self) -> bool {
        self.rendezvous.has_given_up_place()
    }

    fn take_for_lost(&self, worker: WorkerId, evictor: &str) {
        self.network.lose(&self.network.peer(worker), Ending::failure(format!("it was evicted by {evictor}")));
        for client in self.network.live_clients() {
            let _this_worker_has_stopped = self.tell_to_evict(client.id, worker, CONFIRMATION);
        }
    }
}
