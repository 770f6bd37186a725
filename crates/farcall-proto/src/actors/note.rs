//! What workers say about actors.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{WorkerId, limits};

/// Names an actor across the group, and across its restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ActorId {
    /// The worker that asked for it.
    pub creator: WorkerId,
    /// Unique among that worker's actors.
    pub serial: u64,
}

impl ActorId {
    pub(super) fn instances(self) -> RangeInclusive<InstanceId> {
        InstanceId { actor: self, generation: 0 }..=InstanceId { actor: self, generation: u32::MAX }
    }
}

/// One life of an actor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceId {
    /// The actor.
    pub actor: ActorId,
    /// How many restarts came before.
    pub generation: u32,
}

/// What an instance is, apart from its constructor's arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charter {
    /// Which it is.
    pub instance: InstanceId,
    /// The name under which it can be looked up.
    pub name: Option<String>,
    /// Its class, for people.
    pub class: String,
    /// How many of its methods may run at once.
    pub concurrency: u32,
    /// The last generation that there can be.
    pub restarts: u32,
    /// Whether it has a thread to itself.
    pub own_thread: bool,
}

impl Charter {
    /// Says what is wrong with it, if anything is.
    pub fn check(&self) -> Result<(), String> {
        if self.concurrency == 0 {
            return Err("concurrency must be at least 1".into());
        }
        if self.class.len() > limits::ACTOR_NAME {
            return Err(format!("the name of an actor's class can have at most {} bytes", limits::ACTOR_NAME));
        }
        self.name.as_deref().map_or(Ok(()), check_actor_name)
    }
}

/// Says why `name` cannot be an actor's name, if it cannot.
pub fn check_actor_name(name: &str) -> Result<(), String> {
    match name.len() {
        1..=limits::ACTOR_NAME => Ok(()),
        size => Err(format!("an actor's name must have from 1 to {} bytes, not {size}", limits::ACTOR_NAME)),
    }
}

/// An owner's answer to [`Note::Ask`]. It travels with a reference to the instance, and for a lookup with the one by
/// which the creator counts the handles, if it does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    /// The instance.
    pub charter: Charter,
    /// The number of the lookup that asked, if one did.
    pub lookup: Option<u64>,
}

/// What workers tell each other about actors. A verdict is a grant, or the worker that has the name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// From an owner: may this instance have this name?
    Claim(InstanceId, String),
    /// The answer to `Claim`.
    Verdict(InstanceId, Result<(), WorkerId>),
    /// To the creator: the instance is being made, or cannot have its name.
    Placed(InstanceId, Result<(), WorkerId>),
    /// From an owner: I have this instance, with this name.
    Announce(InstanceId, Option<String>),
    /// From an owner: I no longer have it.
    Withdraw(InstanceId),
    /// To an owner: give me a handle, for my lookup with this number or for my follower.
    Ask(InstanceId, Option<u64>),
    /// To the creator: say when no more restarts will come.
    Await(ActorId),
    /// To the creator: stop the actor, and then say that no more restarts will come.
    Dismiss(ActorId),
    /// The answer to `Await` and `Dismiss`.
    Over(ActorId),
    /// To an owner: end the instance.
    Stop(InstanceId),
    /// The answer to `Stop`. The creator gets it too.
    Stopped(InstanceId),
    /// From an owner: I have ended this instance, since there is a later one.
    Superseded(InstanceId),
}
