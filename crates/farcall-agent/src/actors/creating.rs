//! The creator's side: asks for an actor's first instance, and keeps what it takes to ask for the next.

use std::sync::{Arc, Weak};

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Charter, Ending, InstanceId};
use farcall_proto::envelope::Op;

use super::outbound::Traffic;
use super::owning::title;
use super::{Actor, Actors, Stored};
use crate::local::deadline;
use crate::{Error, Invocation, Outgoing, Ref};

/// What a program asks of a new actor.
pub struct Blueprint {
    /// The worker that gets the first instance.
    pub owner: WorkerId,
    /// The names of those that may get a later one, best first.
    pub candidates: Vec<String>,
    /// The name under which it can be looked up.
    pub name: Option<String>,
    /// Its class, for people.
    pub class: String,
    /// How many of its methods may run at once.
    pub concurrency: u32,
    /// Whether it has a thread to itself.
    pub own_thread: bool,
    /// How often it is made again, and the message that does that. `None` for never.
    pub restarts: Option<(u32, Arc<dyn Stored>)>,
}

#[derive(Clone)]
pub(super) struct Recipe {
    charter: Charter,
    message: Arc<dyn Stored>,
    /// Kept for a named actor, which lives without handles.
    anchor: Option<Ref>,
}

/// The value of an actor's anchor. It is dropped when no handle is left.
pub(super) struct Anchor {
    actor: ActorId,
    actors: Weak<Actors>,
}

impl Drop for Anchor {
    fn drop(&mut self) {
        if let Some(actors) = self.actors.upgrade().filter(|actors| !actors.local.is_stopped()) {
            actors.update(|tables| tables.machine.abandon(self.actor));
        }
    }
}

impl Actors {
    /// Asks for an actor that `message` makes. For one with a name, waits until it has that.
    pub fn create(self: &Arc<Self>, blueprint: Blueprint, message: Outgoing<'_>) -> Result<Actor, Error> {
        self.local.check_running()?;
        let Blueprint { owner, candidates, name, class, concurrency, own_thread, restarts } = blueprint;
        let actor = ActorId { creator: self.local.id(), serial: self.fresh_serial() };
        let (instance, most) = (InstanceId { actor, generation: 0 }, restarts.as_ref().map_or(0, |(most, _)| *most));
        let charter = Charter { instance, name, class, concurrency, restarts: most, own_thread };
        charter.check().map_err(Error::Message)?;

        let is_named = charter.name.is_some();
        let make_anchor = || self.references.keep(Arc::new(Anchor { actor, actors: Arc::downgrade(self) }));
        let anchor = (most > 0).then(make_anchor);
        let kept = anchor.clone().filter(|_| is_named);
        let recipe = restarts.map(|(_, message)| Recipe { charter: charter.clone(), message, anchor: kept.clone() });
        self.update(|tables| {
            tables.recipes.extend(recipe.map(|recipe| (actor, recipe)));
            if is_named {
                tables.placements.insert(actor, None);
            }
            tables.machine.create(&charter, owner, candidates);
        });

        let asked = self.ask_for(charter.clone(), owner, message, kept);
        let asked = asked.inspect_err(|_| self.update(|tables| tables.machine.abandon(actor)));
        let placed = asked.and_then(|reference| {
            let handle = self.adopt(charter.clone(), reference, anchor);
            if is_named { self.await_placement(&handle).map(|()| handle) } else { Ok(handle) }
        });
        self.tables.lock().placements.remove(&actor);
        placed
    }

    fn ask_for(
        &self,
        charter: Charter,
        to: WorkerId,
        mut message: Outgoing<'_>,
        anchor: Option<Ref>,
    ) -> Result<Ref, Error> {
        message.refs.extend(anchor);
        let (function, timeout) = (charter.class.as_str().into(), self.local.timeout());
        let invocation = Invocation { to, op: Op::Construct(Box::new(charter)), function, message, timeout };
        self.caller.create(invocation).map(|(_, reference)| reference)
    }

    fn await_placement(&self, handle: &Actor) -> Result<(), Error> {
        let (charter, due) = (handle.charter(), deadline(self.local.timeout()));
        let what = format!("every member to grant the name of {}. Evict one that hangs", title(charter));
        let placed = || self.tables.lock().placements.get(&charter.instance.actor).copied().flatten();
        match self.scheduler.wait(&self.changed, due, &what, placed) {
            Ok(outcome) => outcome.map_err(|ending| self.explain(charter, ending)),
            Err(error) => {
                // Nobody would have a handle with which to stop it.
                let _not_awaited = handle.begin_stop(false);
                Err(error)
            }
        }
    }

    pub(super) fn note_placement(&self, actor: ActorId, outcome: Result<(), Ending>) {
        self.tables.lock().placements.entry(actor).and_modify(|placement| *placement = Some(outcome));
        self.changed.notify();
    }

    pub(super) fn retire(&self, actor: ActorId) {
        let recipe = self.tables.lock().recipes.remove(&actor);
        if let Some(recipe) = recipe {
            self.scheduler.discard(Arc::new(recipe));
        }
    }

    pub(super) fn make_again(self: &Arc<Self>, instance: InstanceId, owner: WorkerId) {
        self.send_later(owner, Traffic::Instances, move |actors| {
            let recipe = actors.tables.lock().recipes.get(&instance.actor).cloned();
            let Some(Recipe { charter, message, anchor }) = recipe else { return };
            let (charter, message) = (Charter { instance, ..charter }, message.message());
            let sender = actors.clone();
            actors.local.runtime.leave(Box::new(move || sender.send_again(charter, owner, message, anchor)));
        });
    }

    fn send_again(
        self: &Arc<Self>,
        charter: Charter,
        owner: WorkerId,
        message: Result<Outgoing<'_>, Error>,
        anchor: Option<Ref>,
    ) {
        let (instance, actor) = (charter.instance, title(&charter));
        let (me, them) = (self.local.name(), self.network.peer(owner).name());
        match message.and_then(|message| self.ask_for(charter, owner, message, anchor)) {
            Ok(reference) => {
                tracing::info!("{me} makes {actor} again on {them}");
                self.update(|tables| tables.machine.made(instance, reference));
            }
            // The machine hears of a loss by itself.
            Err(Error::Lost { .. } | Error::Stopped) => {}
            Err(error) => {
                tracing::warn!("{me} cannot make {actor} again on {them}, and gives it up: {error}");
                self.update(|tables| tables.machine.abandon(instance.actor));
            }
        }
    }
}
