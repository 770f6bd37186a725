//! The calls that wait on their caller while an actor is made again.
//!
//! 1. While an actor has a backlog, every new call to it joins that, so none overtakes another.
//! 2. A backlog takes no more calls while it holds the queue limit.

use std::collections::VecDeque;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use compact_str::CompactString;
use farcall_proto::actors::ActorId;
use farcall_proto::credit::WindowId;
use farcall_proto::envelope::Op;

use super::outbound::Traffic;
use super::owning::title;
use super::{Actor, Actors, Stored, Tables};
use crate::local::deadline;
use crate::message::own_lane;
use crate::{Call, Error, Ref};

/// What a call costs beyond its bytes.
const OVERHEAD: u64 = 1024;

/// The calls to one actor, oldest first.
pub(super) struct Backlog {
    /// Keeps the actor followed.
    actor: Actor,
    calls: VecDeque<Deferred>,
    size: u64,
    /// Whether a task sends them, or is about to.
    is_moving: bool,
}

struct Deferred {
    call: Arc<Call>,
    op: Op,
    lane: u32,
    message: Arc<dyn Stored>,
}

impl Deferred {
    fn cost(&self) -> u64 {
        self.message.size() + OVERHEAD
    }
}

impl Actor {
    /// Starts a call that has no route. It is sent, in order, once there is one. The first reference of `message` is
    /// replaced by the instance's. Waits only while such calls exceed the queue limit.
    pub fn defer(
        &self,
        op: Op,
        function: CompactString,
        timeout: Option<Duration>,
        message: Arc<dyn Stored>,
    ) -> Result<Arc<Call>, Error> {
        let actors = self.actors();
        // Begun first, so that the wait for room counts against its timeout.
        let call = actors.caller.defer(None, &op, function, timeout)?;
        if let Err(error) = self.await_room(deadline(timeout)) {
            actors.caller.cancel(&call);
            return Err(error);
        }

        let deferred = Deferred { call: call.clone(), op, lane: own_lane(), message };
        let new = || Backlog { actor: self.clone(), calls: VecDeque::new(), size: 0, is_moving: false };
        let mut tables = actors.tables.lock();
        let backlog = tables.backlogs.entry(self.id()).or_insert_with(new);
        backlog.size += deferred.cost();
        backlog.calls.push_back(deferred);
        drop(tables);
        actors.resume_backlog(self.id());
        Ok(call)
    }

    fn await_room(&self, due: Option<Instant>) -> Result<(), Error> {
        let (actors, id) = (self.actors(), self.id());
        let limit = actors.local.config.settings.queue_limit;
        let has_room = || actors.tables.lock().backlogs.get(&id).is_none_or(|backlog| backlog.size < limit);
        let what = format!("{} to be made again", title(self.charter()));
        actors.scheduler.wait(&actors.changed, due, &what, || has_room().then_some(()))?;

        // A backlog is sent without regard to the window, so one that is kept filled would get past that.
        let Some(instance) = actors.update(|tables| actors.course(tables, id)) else { return Ok(()) };
        let (peer, window) = (actors.network.peer(instance.key().owner), WindowId::of_actor(instance.key().id));
        let timed_out = || Error::Timeout(format!("room in the queue of {}", title(self.charter())));
        actors.messenger.await_room(&peer, window, due, timed_out)
    }
}

impl Actors {
    /// Has the calls that wait for an actor sent, if they can be.
    pub(super) fn resume_backlog(self: &Arc<Self>, actor: ActorId) {
        self.changed.notify();
        let instance = self.update(|tables| {
            if tables.backlogs.get(&actor)?.is_moving {
                return None;
            }
            let instance = self.course(tables, actor)?;
            tables.backlogs.get_mut(&actor)?.is_moving = true;
            Some(instance)
        });
        if let Some(instance) = instance {
            self.send_later(instance.key().owner, Traffic::Calls, move |actors| actors.send_backlog(actor));
        }
    }

    fn send_backlog(self: &Arc<Self>, actor: ActorId) {
        while let Some((instance, deferred)) = self.update(|tables| self.take_next(tables, actor)) {
            let Deferred { call, op, lane, message } = deferred;
            let (caller, owner, mut message) = (self.caller.clone(), instance.key().owner, message.message());
            if let Ok(message) = &mut message {
                message.refs[0] = instance;
            }
            self.local.runtime.leave(Box::new(move || caller.send_deferred(&call, owner, op, lane, message)));
            self.changed.notify();
        }

        let mut tables = self.tables.lock();
        let _emptied = match tables.backlogs.entry(actor) {
            Entry::Occupied(entry) if entry.get().is_spent() => Some(entry.remove()),
            _ => None,
        };
        drop(tables);
        self.changed.notify();
    }

    /// The oldest call and the instance to send it to. Without either, the backlog comes to rest.
    fn take_next(&self, tables: &mut Tables, actor: ActorId) -> Option<(Ref, Deferred)> {
        let instance = self.course(tables, actor);
        let backlog = tables.backlogs.get_mut(&actor)?;
        backlog.is_moving = instance.is_some() && !backlog.calls.is_empty();
        let (instance, deferred) = (instance?, backlog.calls.pop_front()?);
        backlog.size -= deferred.cost();
        Some((instance, deferred))
    }

    /// Frees the calls that have ended while they waited, and the backlogs that are empty.
    pub fn drop_ended_calls(&self) {
        let (mut ended, mut emptied) = (Vec::new(), Vec::new());
        self.tables.lock().backlogs.retain(|_, backlog| {
            ended.extend(backlog.take_ended());
            if backlog.is_spent() {
                emptied.push(backlog.actor.clone());
            }
            !backlog.is_spent()
        });
        if !ended.is_empty() || !emptied.is_empty() {
            self.scheduler.discard(Arc::new((ended, emptied)));
            self.changed.notify();
        }
    }
}

impl Backlog {
    fn is_spent(&self) -> bool {
        self.calls.is_empty() && !self.is_moving
    }

    fn take_ended(&mut self) -> VecDeque<Deferred> {
        let ended: VecDeque<Deferred>;
        (ended, self.calls) = self.calls.drain(..).partition(|deferred| deferred.call.is_done());
        self.size -= ended.iter().map(Deferred::cost).sum::<u64>();
        ended
    }
}
