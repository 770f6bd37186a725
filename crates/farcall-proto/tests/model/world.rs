//! One reference, owned by worker 0, in a group whose every step is a choice of the checker.

use std::sync::Arc;

use farcall_proto::WorkerId;
use farcall_proto::refs::{Effect, Note, RefId, RefKey, Refs, Status};
use stateright::{Model, Property};

const OWNER: usize = 0;
const MOST_WORKERS: usize = 4;

pub const NO_EARLY_FREE: &str = "no early free";
pub const NO_LEAK: &str = "no leak";
pub const NO_HANG: &str = "no hang";

fn id(worker: usize) -> WorkerId {
    WorkerId { rank: worker as u32, incarnation: 1 }
}

/// A mistake in the agent or on the wire, which the check must find.
#[derive(Clone, Copy, PartialEq)]
pub enum Bug {
    /// An owner writes a lost holder off without asking the members to sweep.
    NoSweep,
    /// A receiver unpins its forwarder before the owner has counted it.
    EarlyLanded,
    /// A release leaves out the references that were sent home.
    NoHoming,
    /// A forwarder that loses the receiver is cleared without a sweep.
    NoDoubt,
    /// `Effect::Watch` is ignored.
    NoWatch,
}

/// The limits of one search.
#[derive(Clone, Copy)]
pub struct Bound {
    pub workers: usize,
    /// Messages that carry the reference, besides the request that creates it.
    pub sends: u8,
    /// Crashes, and losses of a peer that is alive, together.
    pub faults: u8,
    pub bug: Option<Bug>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Payload {
    Create,
    /// `owed` unless the owner had lost the sender when it was sent.
    Reference {
        owed: bool,
    },
    Note(Note),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Packet {
    from: usize,
    to: usize,
    payload: Payload,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Create {
        by: usize,
    },
    Send {
        from: usize,
        to: usize,
    },
    Drop(usize),
    Deliver(Packet),
    Crash(usize),
    /// A worker gives up on a peer that is alive and still trusts it.
    Cut {
        by: usize,
        peer: usize,
    },
    /// A worker learns that a peer has crashed or has given up on it.
    Notice {
        by: usize,
        peer: usize,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
struct Worker {
    /// `None` after a crash.
    refs: Option<Arc<Refs<()>>>,
    handles: u8,
    /// Whether the value must be kept for the handles.
    owed: bool,
    lost: [bool; MOST_WORKERS],
    watches: [bool; MOST_WORKERS],
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct World {
    workers: [Worker; MOST_WORKERS],
    /// Sorted, so that the order of sending makes no new state.
    network: Vec<Packet>,
    key: Option<RefKey>,
    sends: u8,
    faults: u8,
    made: bool,
    orphaned: bool,
    freed: bool,
}

impl World {
    fn alive(&self) -> impl Iterator<Item = usize> {
        (0..MOST_WORKERS).filter(|&worker| self.workers[worker].refs.is_some())
    }

    fn refs(&mut self, worker: usize) -> &mut Refs<()> {
        Arc::make_mut(self.workers[worker].refs.as_mut().expect("only a live worker acts"))
    }

    fn status(&self, worker: usize) -> Option<Status> {
        let Worker { refs, handles, .. } = &self.workers[worker];
        Some(refs.as_ref().filter(|_| *handles > 0)?.status(self.key?))
    }

    /// Whether `worker` is alive and has not lost `peer`.
    fn hears(&self, worker: usize, peer: usize) -> bool {
        self.workers[worker].refs.is_some() && !self.workers[worker].lost[peer]
    }

    fn is_trusted(&self, worker: usize) -> bool {
        self.workers[worker].refs.is_some() && self.hears(OWNER, worker)
    }

    /// Whether nothing more has to happen. A packet on a broken link may never arrive, and a worker
    /// may never notice the loss of a peer that it does not watch.
    fn is_at_rest(&self) -> bool {
        let must_notice = |by: usize, peer| self.workers[by].watches[peer] && !self.hears(peer, by);
        !self.network.iter().any(|packet| self.hears(packet.from, packet.to))
            && !self.alive().any(|by| (0..MOST_WORKERS).any(|peer| must_notice(by, peer)))
    }

    /// A holder that has lost the owner has given the value up, even if the owner does not know yet.
    fn is_needed(&self) -> bool {
        let counts = |worker: usize| self.is_trusted(worker) && self.hears(worker, OWNER);
        let holds = |worker: usize| self.workers[worker].owed || self.status(worker) == Some(Status::Live);
        let brings = |packet: &Packet| matches!(packet.payload, Payload::Create | Payload::Reference { owed: true });
        self.alive().any(|worker| counts(worker) && holds(worker))
            || self.network.iter().any(|packet| counts(packet.to) && brings(packet))
    }

    fn owns(&self) -> bool {
        self.workers[OWNER].refs.as_ref().is_some_and(|refs| refs.counts().owned > 0)
    }

    /// Whether a worker's tables are those of one that has lost the same peers and done nothing else.
    fn is_empty(&self, worker: usize) -> bool {
        let Worker { refs, lost, .. } = &self.workers[worker];
        let mut empty = Refs::new(id(worker));
        (0..MOST_WORKERS).filter(|&peer| lost[peer]).for_each(|peer| empty.lose(id(peer), []));
        refs.as_deref() == Some(&empty)
    }

    fn leaks(&self) -> bool {
        let unused = |worker: usize| matches!(self.status(worker), None | Some(Status::Gone));
        let must_be_empty = |worker: usize| match worker {
            OWNER => self.alive().all(unused),
            _ => self.workers[worker].handles == 0,
        };
        self.is_at_rest() && self.alive().any(|worker| must_be_empty(worker) && !self.is_empty(worker))
    }

    fn hangs(&self) -> bool {
        let unconfirmed = self.alive().any(|worker| self.status(worker) == Some(Status::Unconfirmed));
        self.is_at_rest() && (unconfirmed || self.owns() && !self.made && !self.orphaned)
    }

    fn watch(&mut self, by: usize, peer: usize) {
        self.workers[by].watches[peer] = by != peer && self.hears(by, peer);
    }

    fn post(&mut self, from: usize, to: usize, payload: Payload) {
        self.watch(from, to);
        if self.hears(from, to) && self.hears(to, from) {
            let packet = Packet { from, to, payload };
            self.network.insert(self.network.partition_point(|other| *other < packet), packet);
        }
    }

    fn gain_handle(&mut self, worker: usize, owed: bool) {
        self.workers[worker].handles += 1;
        self.workers[worker].owed |= owed;
    }

    fn deliver(&mut self, packet @ Packet { from, to, payload }: Packet) -> Option<()> {
        self.network.remove(self.network.binary_search(&packet).ok()?);
        self.watch(to, from);
        let key = self.key?;
        match payload {
            Payload::Note(note) => self.refs(to).receive(id(from), note),
            Payload::Reference { owed } => {
                self.refs(to).import(key, id(from));
                self.gain_handle(to, owed);
            }
            Payload::Create => {
                self.refs(to).import(key, id(from));
                self.refs(to).created(key.id);
                self.gain_handle(to, true);
                self.made = true;
            }
        }
        Some(())
    }
}

impl Bound {
    fn lose(&self, world: &mut World, by: usize, peer: usize) {
        (world.workers[by].lost[peer], world.workers[by].watches[peer]) = (true, false);
        world.network.retain(|packet| (packet.from, packet.to) != (peer, by));
        let lost = world.workers[by].lost;
        let members = (0..self.workers).filter(|&member| !lost[member] && self.bug != Some(Bug::NoSweep));
        world.refs(by).lose(id(peer), members.map(id));
    }

    fn send_note(&self, world: &mut World, from: usize, to: usize, note: Note) {
        match (self.bug, note, world.key) {
            (Some(Bug::EarlyLanded), Note::Add(_, forwarder), Some(key)) => {
                world.post(from, forwarder.rank as usize, Payload::Note(Note::Landed(key)));
                world.post(from, to, Payload::Note(note));
            }
            (Some(Bug::NoHoming), Note::Release { id, weight, .. }, _) => {
                world.post(from, to, Payload::Note(Note::Release { id, weight, homing: 0 }));
            }
            (Some(Bug::NoDoubt), Note::Doubt(receiver), _) => {
                world.post(to, from, Payload::Note(Note::Cleared(receiver)));
            }
            _ => world.post(from, to, Payload::Note(note)),
        }
    }

    fn carry_out_effects(&self, world: &mut World, worker: usize) {
        for effect in world.refs(worker).effects() {
            match effect {
                Effect::Send(to, note) => self.send_note(world, worker, to.rank as usize, note),
                Effect::Watch(_) if self.bug == Some(Bug::NoWatch) => {}
                Effect::Watch(peer) => world.watch(worker, peer.rank as usize),
                Effect::Free(..) => world.freed = true,
                Effect::Orphan(..) => world.orphaned = true,
            }
        }
    }
}

impl Model for Bound {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let mut world = World::default();
        (0..self.workers).for_each(|worker| world.workers[worker].refs = Some(Arc::new(Refs::new(id(worker)))));
        vec![world]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Action>) {
        actions.extend(world.network.chunk_by(PartialEq::eq).map(|same| Action::Deliver(same[0])));
        let may_fail = world.faults < self.faults;
        for by in world.alive() {
            // Workers other than the owner are alike, so one of them stands for all as the creator.
            if world.key.is_none() && by <= 1 {
                actions.push(Action::Create { by });
            }
            if world.status(by).is_some_and(|status| status != Status::Unconfirmed) && world.sends < self.sends {
                actions.extend((0..self.workers).map(|to| Action::Send { from: by, to }));
            }
            actions.extend((world.workers[by].handles > 0).then_some(Action::Drop(by)));
            actions.extend(may_fail.then_some(Action::Crash(by)));
            for peer in (0..self.workers).filter(|&peer| peer != by && world.hears(by, peer)) {
                match world.hears(peer, by) {
                    true => actions.extend(may_fail.then_some(Action::Cut { by, peer })),
                    false => actions.push(Action::Notice { by, peer }),
                }
            }
        }
    }

    fn next_state(&self, last: &World, action: Action) -> Option<World> {
        let mut world = last.clone();
        let actor = match action {
            Action::Create { by } => {
                let key = *world.key.insert(RefKey { owner: id(OWNER), id: RefId { creator: id(by), serial: 0 } });
                world.refs(by).create(key);
                world.gain_handle(by, true);
                if world.refs(by).export(key, id(OWNER)) {
                    world.post(by, OWNER, Payload::Create);
                }
                by
            }
            Action::Send { from, to } => {
                // A reference that travels as a dead one changes nothing at either end.
                world.refs(from).export(last.key?, id(to)).then_some(())?;
                world.sends += 1;
                world.post(from, to, Payload::Reference { owed: last.is_trusted(from) });
                from
            }
            Action::Drop(by) => {
                world.refs(by).drop_handle(last.key?);
                world.workers[by].handles -= 1;
                world.workers[by].owed &= world.workers[by].handles > 0;
                by
            }
            Action::Deliver(packet) => world.deliver(packet).map(|()| packet.to)?,
            Action::Crash(worker) => {
                world.faults += 1;
                world.workers[worker] = Worker::default();
                world.network.retain(|packet| packet.to != worker);
                return Some(world);
            }
            Action::Cut { by, peer } | Action::Notice { by, peer } => {
                world.faults += u8::from(matches!(action, Action::Cut { .. }));
                self.lose(&mut world, by, peer);
                by
            }
        };
        self.carry_out_effects(&mut world, actor);
        Some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(NO_EARLY_FREE, |_, world: &World| !(world.freed && (world.is_needed() || world.owns()))),
            Property::always(NO_LEAK, |_, world: &World| !world.leaks()),
            Property::always(NO_HANG, |_, world: &World| !world.hangs()),
            // These show that the search reaches the cases that matter.
            Property::sometimes("a value is orphaned", |_, world: &World| world.orphaned),
            Property::sometimes("a value outlives its creator", |_, world: &World| {
                world.made && !world.hears(OWNER, 1) && world.is_at_rest() && world.is_needed() && world.owns()
            }),
            Property::sometimes("a holder is told that there is no value", |_, world: &World| {
                world.hears(2, OWNER) && world.status(2) == Some(Status::Gone)
            }),
        ]
    }
}
