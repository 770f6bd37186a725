//! A worker: the real state machines, joined as an agent joins them, under a random program.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use farcall_proto::card::Card;
use farcall_proto::handshake::{Refusal, Standing};
use farcall_proto::refs::{Effect, RefId, RefKey, Refs, Status};
use farcall_proto::roster::{Listing, Roster};
use farcall_proto::shutdown::Shutdown;
use farcall_proto::{WorkerId, encode};

use crate::network::{Event, Handle, LATENCY, Network, Packet, Request};

/// What is true of the group's values, whatever each worker believes.
#[derive(Default)]
pub struct Truth {
    pub made: BTreeSet<RefId>,
    pub freed: BTreeSet<RefId>,
    /// A worker for each handle whose value must be kept.
    holders: BTreeMap<RefId, Vec<WorkerId>>,
    /// (Owner, restarted worker), once the one has admitted the other.
    met: BTreeSet<(WorkerId, WorkerId)>,
    pub restarted: BTreeSet<WorkerId>,
}

pub struct Worker {
    pub card: Arc<Card>,
    pub roster: Roster,
    pub refs: Refs<()>,
    pub shutdown: Shutdown,
    /// Whether the program shuts down after its last call.
    pub ends: bool,
    pub entered: bool,
    leads: bool,
    lost: BTreeSet<WorkerId>,
    /// The members that have not answered this worker's hello.
    unanswered: BTreeSet<WorkerId>,
    handles: Vec<Handle>,
    begun: u64,
    /// Whether each running call is a stray.
    running: BTreeMap<u64, bool>,
    /// The callee of each unanswered call, and whether it is a stray.
    waiting: BTreeMap<u64, (WorkerId, bool)>,
}

impl Worker {
    pub fn new(card: Card) -> Self {
        let (refs, card) = (Refs::new(card.id), Arc::new(card));
        let roster = Roster::new(card.clone(), None);
        let (shutdown, ends, entered, leads, lost, unanswered, handles, begun, running, waiting) = Default::default();
        Self { card, roster, refs, shutdown, ends, entered, leads, lost, unanswered, handles, begun, running, waiting }
    }

    /// Whether every member knows this worker, so that it may call and serve.
    pub fn is_ready(&self) -> bool {
        !self.roster.is_forming() && self.unanswered.is_empty()
    }

    /// Whether every member that this worker asked for a roster died before it sent one.
    pub fn is_stranded(&self) -> bool {
        self.roster.is_forming() && self.unanswered.is_empty()
    }

    /// Whether it has work that a shutdown must wait for.
    pub fn is_busy(&self) -> bool {
        self.running.values().chain(self.waiting.values().map(|(_, stray)| stray)).any(|stray| !stray)
    }

    pub fn dial(&mut self, net: &mut Network, to: WorkerId) {
        if !self.lost.contains(&to) {
            self.unanswered.insert(to);
            net.send(self.card.id, to, Packet::Hello(Box::new(Card::clone(&self.card)), self.roster.standing()));
        }
    }

    pub fn handle(&mut self, net: &mut Network, truth: &mut Truth, event: Event) {
        let me = self.card.id;
        match event {
            Event::Arrive(from, _) if self.lost.contains(&from) => {}
            Event::Act(_) | Event::Arrive(_, Packet::Request(_) | Packet::Refs(_)) if !self.is_ready() => {
                net.within(LATENCY, me, event);
            }
            Event::Arrive(from, packet) => self.receive(net, truth, from, packet),
            Event::Notice(peer) => self.lose(peer),
            Event::Act(0) => self.entered = self.ends,
            Event::Act(left) => {
                self.call(net, truth, 2, false);
                net.within(2 * LATENCY, me, Event::Act(left - 1));
            }
            Event::Run(caller, Request { call, depth, stray, .. }) => {
                // Nobody waits for the nested call, so only the shutdown protocol can find it.
                if depth > 0 && net.rng.bool() {
                    self.call(net, truth, depth - 1, stray);
                }
                self.running.remove(&call);
                net.send(me, caller, Packet::Reply(call));
            }
            Event::Drop(Handle { key, owed }) => {
                remove_one(&mut self.handles, |handle| handle.key == key);
                if owed {
                    remove_one(truth.holders.entry(key.id).or_default(), |&holder| holder == me);
                }
                self.refs.drop_handle(key);
            }
            Event::Crash => return net.stop(me),
        }
        self.carry_out_effects(net, truth);
        self.advance_shutdown(net);
    }

    fn receive(&mut self, net: &mut Network, truth: &mut Truth, from: WorkerId, packet: Packet) {
        net.watch(self.card.id, from);
        match packet {
            Packet::Hello(card, standing) => self.admit(net, truth, &card, standing),
            Packet::Welcome => drop(self.unanswered.remove(&from)),
            Packet::Taken => self.dial(net, from),
            Packet::Roster(listing) => {
                self.unanswered.remove(&from);
                for (card, live) in self.roster.adopt(Listing::clone(&listing)) {
                    if live && listing.late {
                        self.dial(net, card.id);
                    }
                }
            }
            Packet::Request(mut request) => {
                if let Some(handle) = request.handle {
                    self.refs.import(handle.key, from);
                    self.keep(net, truth, handle);
                    if request.creates {
                        self.refs.created(handle.key.id);
                        truth.made.insert(handle.key.id);
                    }
                }
                request.stray |= !net.is_up(from);
                self.begun += 1;
                self.running.insert(request.call, request.stray);
                net.within(5 * LATENCY, self.card.id, Event::Run(from, request));
            }
            Packet::Reply(call) => drop(self.waiting.remove(&call)),
            Packet::Refs(note) => self.refs.receive(from, note),
            Packet::Shutdown(note) => self.shutdown.receive(from, note),
            Packet::Goodbye => self.shutdown.finish(),
        }
    }

    fn admit(&mut self, net: &mut Network, truth: &mut Truth, card: &Card, standing: Standing) {
        let (me, forming) = (self.card.id, self.roster.is_forming());
        match self.roster.admit(card, standing) {
            Ok(_) => drop(truth.met.insert((me, card.id))),
            Err(Refusal::Taken(holder)) => {
                net.watch(me, holder.id);
                return net.send(me, card.id, Packet::Taken);
            }
            Err(refusal) => panic!("{me:?} refused {:?}: {refusal:?}", card.id),
        }
        let (listing, receivers) = match standing {
            Standing::Member(_) => return net.send(me, card.id, Packet::Welcome),
            Standing::Joining(_) if forming => (self.roster.form().map(Result::unwrap), net.links(me)),
            Standing::Joining(_) => (self.roster.listing(true), vec![card.id]),
        };
        if let Some(listing) = listing.map(Rc::new) {
            net.traffic.roster_bytes += (encode(&*listing).len() * receivers.len()) as u64;
            receivers.into_iter().for_each(|to| net.send(me, to, Packet::Roster(listing.clone())));
        }
    }

    fn lose(&mut self, peer: WorkerId) {
        self.lost.insert(peer);
        self.roster.remove(peer);
        self.unanswered.remove(&peer);
        self.waiting.retain(|_, (callee, _)| *callee != peer);
        self.refs.lose(peer, self.roster.live().iter().copied());
    }

    fn keep(&mut self, net: &mut Network, truth: &mut Truth, handle: Handle) {
        let id = handle.key.id;
        if handle.owed {
            assert!(!truth.freed.contains(&id), "{id:?} was freed on its way to {:?}", self.card.id);
            truth.holders.entry(id).or_default().push(self.card.id);
        }
        self.handles.push(handle);
        net.within(10 * LATENCY, self.card.id, Event::Drop(handle));
    }

    /// Calls a random member, to create a value or to pass a reference on.
    fn call(&mut self, net: &mut Network, truth: &mut Truth, depth: u8, stray: bool) {
        let (me, call) = (self.card.id, net.serial());
        let lowest = WorkerId { rank: net.rng.u32(..self.card.size.unwrap()), incarnation: 0 };
        let to = self.roster.live().range(lowest..).next().copied().unwrap_or(me);
        let held = net.rng.choice(&self.handles).map(|handle| handle.key);
        let held = held.filter(|&key| self.refs.status(key) != Status::Unconfirmed && net.rng.u8(..4) > 0);
        let key = held.unwrap_or(RefKey { owner: to, id: RefId { creator: me, serial: call } });
        if held.is_none() {
            self.refs.create(key);
            self.keep(net, truth, Handle { key, owed: true });
        }
        let owed = !truth.restarted.contains(&to) || truth.met.contains(&(key.owner, to)) || to == key.owner;
        let handle = self.refs.export(key, to).then_some(Handle { key, owed });
        self.begun += 1;
        self.waiting.insert(call, (to, stray));
        net.send(me, to, Packet::Request(Request { call, handle, creates: held.is_none(), depth, stray }));
    }

    fn carry_out_effects(&mut self, net: &mut Network, truth: &mut Truth) {
        for effect in self.refs.effects() {
            match effect {
                Effect::Send(to, note) => net.send(self.card.id, to, Packet::Refs(note)),
                Effect::Watch(peer) => net.watch(self.card.id, peer),
                Effect::Orphan(id, ()) => assert!(!truth.made.contains(&id), "{id:?} was made, yet orphaned"),
                Effect::Free(id, ()) if truth.made.contains(&id) => {
                    let holders = truth.holders.remove(&id).unwrap_or_default();
                    assert!(holders.iter().all(|&holder| !net.is_up(holder)), "{id:?} was freed under {holders:?}");
                    assert!(truth.freed.insert(id), "{id:?} was freed twice");
                }
                Effect::Free(..) => {}
            }
        }
    }

    fn advance_shutdown(&mut self, net: &mut Network) {
        if !self.entered || self.shutdown.is_finished() {
            return;
        }
        let (me, live) = (self.card.id, self.roster.live());
        if live.first() == Some(&me) && !std::mem::replace(&mut self.leads, true) {
            live.iter().for_each(|&member| net.watch(me, member));
        }
        let work = (self.running.is_empty() && self.waiting.is_empty()).then_some(self.begun);
        for (to, note) in self.shutdown.step(me, live, work) {
            net.send(me, to, Packet::Shutdown(note));
        }
    }
}

fn remove_one<T>(items: &mut Vec<T>, matches: impl Fn(&T) -> bool) {
    items.swap_remove(items.iter().position(matches).expect("a handle is dropped once"));
}
