//! Workers, what travels between them, and what has truly become of each actor.
//!
//! 1. Pending events happen in any order.
//! 2. A newcomer knows the members at once. Each of them learns of it later, but before its first message.
//! 3. A loss is final and becomes mutual. Nothing is delivered from a lost worker.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};

use farcall_proto::WorkerId;
use farcall_proto::actors::{ActorId, Actors, Charter, Ending, InstanceId, Note};

#[derive(Clone, Debug)]
pub struct Reference {
    pub instance: InstanceId,
    pub owner: WorkerId,
    /// `None` if it has come without its count.
    pub count: Option<Rc<()>>,
}

#[derive(Clone, Debug)]
pub enum Message {
    Note(Note),
    Request(Reference),
    Handover(Reference, Option<u64>),
    Handle(Reference),
}

#[derive(Debug)]
pub enum Event {
    Deliver { from: WorkerId, to: WorkerId, message: Message },
    Learn { worker: WorkerId, newcomer: WorkerId },
    Notice { worker: WorkerId, lost: WorkerId },
    Remake { instance: InstanceId, owner: WorkerId },
}

pub struct Worker {
    pub machine: Actors<Reference>,
    /// Those that it has learnt of and not lost.
    pub peers: BTreeSet<WorkerId>,
    pub lost: BTreeSet<WorkerId>,
    /// The reference that each handle began with.
    pub handles: BTreeMap<ActorId, Reference>,
    /// The generation that each handle has reached.
    pub reached: BTreeMap<ActorId, u32>,
    /// The actors for which a call waits until it hears that they have moved.
    pub waiting: BTreeSet<ActorId>,
    pub lookups: BTreeMap<u64, &'static str>,
    pub stops: BTreeMap<u64, Stop>,
}

pub struct Stop {
    pub actor: ActorId,
    /// Whether the handle led to a running instance, after which no other could come.
    pub knows_last_instance: bool,
    /// False if the creator is a client that has no link to the stopper yet.
    pub knows_creator: bool,
}

pub struct Actor {
    pub charter: Charter,
    /// Ranks, best first.
    pub candidates: Vec<u32>,
    pub generation: u32,
    pub placement: Option<Result<(), Ending>>,
    pub is_retired: bool,
    /// The actors for which a member kept its name when it was created.
    pub keepers: Vec<ActorId>,
    pub is_asked_to_stop: bool,
    /// Whether a stop has finished that nothing could hinder.
    pub is_stopped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Requested,
    Claiming,
    Running,
    Ended(Ending),
    Died,
}

pub struct Instance {
    pub owner: WorkerId,
    pub state: State,
    pub count: Weak<()>,
}

pub struct World {
    pub rng: fastrand::Rng,
    /// The live ones.
    pub workers: BTreeMap<WorkerId, Worker>,
    pub actors: BTreeMap<ActorId, Actor>,
    pub instances: BTreeMap<InstanceId, Instance>,
    pub pending: Vec<Event>,
    /// The counts by which named instances live without handles.
    pub kept: Vec<Rc<()>>,
    pub has_partitions: bool,
    dead: BTreeSet<WorkerId>,
    serials: u64,
    log: Vec<String>,
}

pub fn name_of(rank: u32) -> String {
    format!("w{rank}")
}

impl World {
    /// Members that all know each other. Each is `crate::worker` of its rank.
    pub fn new(seed: u64, members: u32) -> Self {
        let (workers, actors, instances, pending, kept, dead, log) = Default::default();
        let rng = fastrand::Rng::with_seed(seed);
        let mut world =
            Self { rng, workers, actors, instances, pending, kept, has_partitions: false, dead, serials: 1, log };
        for rank in 0..members {
            world.admit(crate::worker(rank));
        }
        world.settle();
        world.log.clear();
        world
    }

    pub fn fresh_serial(&mut self) -> u64 {
        self.serials += 1;
        self.serials
    }

    pub fn record(&mut self, step: std::fmt::Arguments) {
        self.log.push(step.to_string());
    }

    /// The steps so far, with each worker as its rank and incarnation.
    pub fn steps(&self) -> Vec<String> {
        let shorten = |step: &String| {
            let step = step.replace("WorkerId { rank: ", "{w").replace(", incarnation: ", ".");
            step.replace(&format!("w{}", WorkerId::CLIENT_RANK), "client")
        };
        self.log.iter().map(shorten).collect()
    }

    pub fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("it is live")
    }

    pub fn actor(&mut self, id: ActorId) -> &mut Actor {
        self.actors.get_mut(&id).expect("it was created")
    }

    /// Whether both are live, and each can hear the other now or once it has learnt of it.
    pub fn are_linked(&self, a: WorkerId, b: WorkerId) -> bool {
        let hears = |one, other| self.workers.get(&one).is_some_and(|worker| !worker.lost.contains(&other));
        hears(a, b) && hears(b, a) && (a == b || !a.is_client() || !b.is_client())
    }

    /// Starts a client, or a member with a rank that no live one has.
    pub fn join(&mut self, rank: u32) -> WorkerId {
        let id = WorkerId { rank, incarnation: self.fresh_serial() };
        self.admit(id);
        id
    }

    fn admit(&mut self, id: WorkerId) {
        self.record(format_args!("{id:?} joins"));
        let (peers, lost, handles, reached, waiting, lookups, stops) = Default::default();
        let machine = Actors::new(id);
        self.workers.insert(id, Worker { machine, peers, lost, handles, reached, waiting, lookups, stops });
        // It gives up on those that died before its time, since they never introduce themselves.
        self.pending.extend(self.dead.iter().map(|&lost| Event::Notice { worker: id, lost }));
        for other in self.workers.keys().copied().collect::<Vec<_>>() {
            if !id.is_client() || !other.is_client() {
                self.learn(id, other);
                self.pending.push(Event::Learn { worker: other, newcomer: id });
            }
        }
    }

    /// Some of what it has sent still arrives.
    pub fn kill(&mut self, id: WorkerId) {
        self.record(format_args!("{id:?} dies"));
        self.workers.remove(&id);
        self.dead.insert(id);
        self.pending.retain(|event| !matches!(event, Event::Deliver { from, .. } if *from == id) || self.rng.bool());
        self.pending.extend(self.workers.keys().map(|&worker| Event::Notice { worker, lost: id }));
        for instance in self.instances.values_mut().filter(|instance| instance.owner == id) {
            instance.state = State::Died;
        }
    }

    /// `a` loses `b` now, and `b` finds out later.
    pub fn cut(&mut self, a: WorkerId, b: WorkerId) {
        self.record(format_args!("{a:?} loses {b:?}"));
        self.has_partitions = true;
        self.notice(a, b);
        self.pending.push(Event::Notice { worker: b, lost: a });
    }

    pub fn send(&mut self, from: WorkerId, to: WorkerId, message: Message) {
        self.pending.push(Event::Deliver { from, to, message });
    }

    pub fn learn(&mut self, id: WorkerId, newcomer: WorkerId) {
        let Some(worker) = self.workers.get(&id).filter(|worker| !worker.lost.contains(&newcomer)) else { return };
        // A member that comes back proves that its earlier incarnation is gone.
        let namesake = worker.peers.iter().find(|peer| peer.rank == newcomer.rank && **peer != newcomer);
        if let Some(&namesake) = namesake.filter(|_| !newcomer.is_client()) {
            if namesake.incarnation > newcomer.incarnation {
                return self.notice(id, newcomer);
            }
            self.notice(id, namesake);
        }
        if self.worker(id).peers.insert(newcomer) {
            self.drive(id, |machine| machine.join(newcomer, &name_of(newcomer.rank)));
        }
    }

    fn notice(&mut self, id: WorkerId, lost: WorkerId) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.peers.remove(&lost);
        worker.lost.insert(lost);
        self.drive(id, |machine| machine.lose(lost));
    }

    /// Lets any one pending event happen.
    pub fn step(&mut self) {
        let Some(index) = self.rng.choice(0..self.pending.len()) else { return };
        let event = self.pending.swap_remove(index);
        self.record(format_args!("{event:?}"));
        match event {
            Event::Deliver { from, to, message } => {
                self.learn(to, from);
                if self.workers.get(&to).is_some_and(|worker| from == to || worker.peers.contains(&from)) {
                    self.receive(from, to, message);
                }
            }
            Event::Learn { worker, newcomer } => self.learn(worker, newcomer),
            Event::Notice { worker, lost } => self.notice(worker, lost),
            Event::Remake { instance, owner } => self.remake(instance, owner),
        }
        self.release_unused();
    }

    /// Lets up to `most` events happen.
    pub fn step_some(&mut self, most: u32) {
        for _ in 0..self.rng.u32(..=most) {
            self.step();
        }
    }

    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..100_000 {
            if is_done(self) {
                return;
            }
            assert!(!self.pending.is_empty(), "all is quiet, and it has not happened");
            self.step();
        }
        panic!("the workers never fall quiet");
    }

    /// Runs until all is quiet, and checks what must hold then.
    pub fn settle(&mut self) {
        self.release_unused();
        self.run_until(|world| world.pending.is_empty());
        self.check_at_rest();
    }

    /// The generation and the owner of each of an actor's running instances.
    pub fn running(&self, actor: ActorId) -> Vec<(u32, WorkerId)> {
        let running = self.instances.iter().filter(|(id, it)| id.actor == actor && it.state == State::Running);
        running.map(|(id, instance)| (id.generation, instance.owner)).collect()
    }
}
