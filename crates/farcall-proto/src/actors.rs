//! Actors: where each lives, what it is called, and when it is made again.
//!
//! An actor has one *instance* for each *generation*. Its *creator* asks an *owner* to make one, and makes the next
//! when it loses that owner. A worker that has handles to an actor which may restart is its *follower*. Notes may
//! arrive in any order.
//!
//! ```text
//! creator          owner          every member        a follower, or a lookup
//!   |-- request -->|                   |                   |
//!   |              |------ Claim ----->|                   |     only with a name
//!   |              |<---- Verdict -----|                   |
//!   |<-- Placed ---|---- Announce ---->|------------------>|     only with a name, or after a restart
//!   |              |<---------------- Ask -----------------|
//!   |              |-------------- a handover ------------>|
//! ```
//!
//! 1. An owner has a name once every member that it has not lost has granted it. Of two claims that meet, one gives way.
//!    So two owners that have not lost each other never have one name.
//! 2. A creator that may restart a named actor keeps the name from others meanwhile.
//! 3. An owner ends its instance when it hears of a later generation, and a follower only moves to later ones.
//! 4. Announcements are only hints. A handle comes from the owner, which gives none once the instance has ended.
//! 5. Whoever is sent an announcement is sent one withdrawal, so the two cancel in either order.

mod creator;
mod directory;
mod note;
mod owner;
mod turns;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::WorkerId;
pub use directory::Course;
pub use note::{ActorId, Charter, Handover, InstanceId, Note, check_actor_name};
pub use turns::Turns;

/// Why an instance has ended, or an actor never had one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was told to stop.
    Stopped,
    /// There is a later generation.
    Superseded,
    /// This worker has the name for another actor.
    NameTaken(WorkerId),
    /// This owner is lost, and no restart is left.
    Lost(WorkerId),
}

/// What the agent must do. `R` is a counted reference to an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect<R> {
    /// Send a note.
    Send(WorkerId, Note),
    /// As its owner, run the instance's constructor.
    Begin(InstanceId),
    /// As its owner, fail the instance's calls from now on.
    End(InstanceId, Ending),
    /// As its owner, send a [`Handover`] for this worker's lookup with this number, or for its follower.
    Give(WorkerId, InstanceId, Option<u64>),
    /// As its creator, ask this worker to make the instance, and then call [`Actors::made`].
    Make(InstanceId, WorkerId),
    /// As its creator, learn that the actor has its first instance, or never will.
    Placed(ActorId, Result<(), Ending>),
    /// As its creator, forget how to make the actor.
    Retire(ActorId),
    /// As its follower, look at the actor's [course](Actors::course) again.
    Moved(ActorId),
    /// The stop with this number is done.
    Stopped(u64),
    /// Drop a reference.
    Release(R),
}

/// One worker's part in every actor.
pub struct Actors<R> {
    me: WorkerId,
    effects: Vec<Effect<R>>,
    /// Notes to this worker itself.
    own_notes: VecDeque<Note>,
    /// The live members and their names.
    members: BTreeMap<WorkerId, String>,
    clients: BTreeSet<WorkerId>,
    /// The members that are gone. A handle can name one that has yet to join, and that is not among these.
    lost: BTreeSet<WorkerId>,

    owned: BTreeMap<InstanceId, owner::Owned>,
    /// The names that those have, or claim.
    names: BTreeMap<String, InstanceId>,

    created: BTreeMap<ActorId, creator::Created<R>>,
    /// The names that are kept for those.
    reserved: BTreeMap<String, ActorId>,

    announced: BTreeMap<InstanceId, directory::Announced>,
    announced_names: BTreeMap<String, BTreeSet<InstanceId>>,
    /// The withdrawals that have overtaken their announcements, with their senders.
    early_withdrawals: BTreeSet<(WorkerId, InstanceId)>,
    followed: BTreeMap<ActorId, directory::Followed<R>>,
    lookups: BTreeMap<u64, String>,
    stops: BTreeMap<u64, directory::Stop>,
}

impl<R: Clone> Actors<R> {
    /// Empty tables for the worker `me`. If that is a member, it must be told that it has [joined](Self::join).
    pub fn new(me: WorkerId) -> Self {
        let (effects, own_notes, members, clients, lost, owned, names, created, reserved) = Default::default();
        let (announced, announced_names, early_withdrawals, followed, lookups, stops) = Default::default();
        Self {
            me,
            effects,
            own_notes,
            members,
            clients,
            lost,
            owned,
            names,
            created,
            reserved,
            announced,
            announced_names,
            early_withdrawals,
            followed,
            lookups,
            stops,
        }
    }

    /// Takes what the agent must do.
    pub fn effects(&mut self) -> Vec<Effect<R>> {
        while let Some(note) = self.own_notes.pop_front() {
            self.receive(self.me, note);
        }
        std::mem::take(&mut self.effects)
    }

    /// Acts on a note from a worker that is not lost.
    pub fn receive(&mut self, from: WorkerId, note: Note) {
        match note {
            Note::Claim(instance, name) => {
                let verdict = self.contest(from, instance, &name);
                self.send(from, Note::Verdict(instance, verdict));
            }
            Note::Verdict(instance, verdict) => self.take_verdict(from, instance, verdict),
            Note::Placed(instance, verdict) => self.take_placement(from, instance, verdict),
            Note::Announce(instance, name) => {
                self.supersede(instance);
                self.take_announcement(from, instance, name);
            }
            Note::Withdraw(instance) => self.take_withdrawal(from, instance),
            Note::Superseded(instance) => self.take_supersession(from, instance),
            Note::Ask(instance, lookup) => self.hand_over(from, instance, lookup),
            Note::Await(actor) => self.add_awaiter(from, actor),
            Note::Dismiss(actor) => {
                self.add_awaiter(from, actor);
                self.dismiss(actor);
            }
            Note::Over(actor) if from == actor.creator => self.take_end_of_restarts(actor),
            Note::Over(_) => {}
            Note::Stop(instance) => self.stop_instance(from, instance),
            Note::Stopped(instance) => {
                self.take_stopped_as_creator(from, instance);
                self.finish_stops(|of, owner| of == instance && owner == from);
            }
        }
    }

    /// Notes a new member, or a new client of this worker's.
    pub fn join(&mut self, worker: WorkerId, name: &str) {
        let is_new = if worker.is_client() {
            self.clients.insert(worker)
        } else {
            self.members.insert(worker, name.to_owned()).is_none()
        };
        if is_new {
            self.announce_all_to(worker);
            self.restart_the_homeless();
        }
    }

    /// Notes that `worker` is gone for good. It need not have joined.
    pub fn lose(&mut self, worker: WorkerId) {
        if worker == self.me || !self.is_live(worker) {
            return;
        }
        if worker.is_client() {
            self.clients.remove(&worker);
        } else {
            self.members.remove(&worker);
            self.lost.insert(worker);
        }
        self.lose_as_owner(worker);
        self.lose_as_creator(worker);
        self.lose_in_directory(worker);
    }

    /// Whether nothing is kept about any actor.
    pub fn is_empty(&self) -> bool {
        let as_owner = self.owned.is_empty() && self.names.is_empty();
        let as_creator = self.created.is_empty() && self.reserved.is_empty();
        let as_user = self.followed.is_empty() && self.lookups.is_empty() && self.stops.is_empty();
        let as_listener =
            self.announced.is_empty() && self.announced_names.is_empty() && self.early_withdrawals.is_empty();
        as_owner && as_creator && as_user && as_listener
    }

    /// A client that has not joined cannot be reached, and a member can.
    fn is_live(&self, worker: WorkerId) -> bool {
        if worker.is_client() {
            worker == self.me || self.clients.contains(&worker)
        } else {
            !self.lost.contains(&worker)
        }
    }

    fn send(&mut self, to: WorkerId, note: Note) {
        if to == self.me {
            self.own_notes.push_back(note);
        } else if self.is_live(to) {
            self.effects.push(Effect::Send(to, note));
        }
    }

    /// Sends to every member and client.
    fn broadcast(&mut self, note: &Note) {
        for worker in self.members.keys().chain(&self.clients).copied().collect::<Vec<_>>() {
            self.send(worker, note.clone());
        }
    }
}
