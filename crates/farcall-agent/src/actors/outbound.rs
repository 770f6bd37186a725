//! Sends what a restart has made due. Sending may wait, and a death can make it due for thousands of actors at once.
//! So each owner has at most one task for each kind of traffic. A queue has about one entry for each actor.

use std::collections::VecDeque;
use std::sync::Arc;

use farcall_proto::WorkerId;

use super::Actors;

/// The kinds go apart, since requests for instances may wait for the owner's window while its actors could serve.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Traffic {
    Instances,
    Calls,
}

type Sending = Box<dyn FnOnce(&Arc<Actors>) + Send>;

/// It exists for as long as its task does.
pub(super) type Queue = VecDeque<Sending>;

impl Actors {
    /// Runs `send` within the runtime, after what is queued for `owner` of this kind.
    pub(super) fn send_later(
        self: &Arc<Self>,
        owner: WorkerId,
        traffic: Traffic,
        send: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) {
        let key = (owner, traffic);
        let mut tables = self.tables.lock();
        let has_task = tables.outbound.contains_key(&key);
        tables.outbound.entry(key).or_default().push_back(Box::new(send));
        drop(tables);
        if !has_task {
            let actors = self.clone();
            self.scheduler.spawn_waiting(move || {
                while let Some(send) = actors.next_to_send(key) {
                    send(&actors);
                }
            });
        }
    }

    fn next_to_send(&self, key: (WorkerId, Traffic)) -> Option<Sending> {
        let mut tables = self.tables.lock();
        let next = tables.outbound.get_mut(&key)?.pop_front();
        if next.is_none() {
            tables.outbound.remove(&key);
        }
        next
    }
}
