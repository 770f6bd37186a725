//! Workers that read one snapshot of worker 0's, in virtual time. Each has an uplink, which its links share evenly.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use farcall_proto::refs::{RefId, RefKey};
use farcall_proto::share::{Effect, Failure, Found, Note, Pieces, STALL, Sharing, Supply};
use farcall_proto::{WorkerId, limits};

use crate::host::{Files, Memory, SimulatedHost, tag_of};

/// What a piece takes at 1 Gbit/s.
pub const PIECE_TIME: Duration = Duration::from_micros(2100);
pub const LATENCY: Duration = Duration::from_micros(200);
const TICK: Duration = Duration::from_millis(500);
const OWNER: WorkerId = id(0);
pub const KEY: RefKey = RefKey { owner: OWNER, id: RefId { creator: OWNER, serial: 0 } };

pub const fn id(rank: u32) -> WorkerId {
    WorkerId { rank, incarnation: 1 }
}

pub enum Event {
    /// The owner's offer reaches a reader.
    Read(u32, Pieces),
    /// A worker dies, and every other finds out after so long.
    Die(u32, Duration),
    /// A worker does nothing for so long.
    Stall(u32, Duration),
    /// A worker's host has no more memory.
    Fill(u32),
    Note(u32, u32, Note),
    Piece(u32, u32, u32, u64),
    Lose(u32, u32),
    Reached(u32, u32, bool),
    UplinkFree(u32),
    Tick,
}

struct Worker {
    machine: Sharing<SimulatedHost>,
    is_full: Rc<Cell<bool>>,
    is_dead: bool,
    stalled_until: Duration,
    lost: BTreeSet<u32>,
    /// For each receiver in turn, the pieces that wait for the uplink.
    queues: VecDeque<(u32, VecDeque<(u32, Memory)>)>,
    is_sending: bool,
}

pub struct Read {
    pub reader: u32,
    pub pieces: Pieces,
    /// When it ended, and how.
    pub outcome: Option<(Duration, Result<(), Failure>)>,
    pub mapped: Option<Memory>,
}

#[derive(Default)]
pub struct World {
    pub now: Duration,
    pub reads: Vec<Read>,
    /// The pieces that each worker has been sent, with repeats.
    pub received: BTreeMap<u32, Vec<u32>>,
    pub sent: BTreeMap<u32, u64>,
    /// Each source and receiver of pieces, if the receiver has said nothing to the source since.
    pub unacknowledged: BTreeSet<(u32, u32)>,
    /// Workers that no other keeper can reach.
    pub walled: BTreeSet<u32>,
    /// Workers that can map no other's memory.
    pub sandboxed: BTreeSet<u32>,
    /// Workers that hear nothing from the owner.
    pub cut_off: BTreeSet<u32>,
    /// The most by which a note may be late.
    pub jitter: Duration,
    workers: Vec<Worker>,
    size: u64,
    files: Files,
    events: BTreeMap<(Duration, u64), Event>,
    serial: u64,
    rng: Option<fastrand::Rng>,
    piece: Vec<u8>,
}

impl World {
    pub fn new(hosts: u32, workers_per_host: u32, pieces: u32, seed: u64) -> Self {
        let (size, piece) = (u64::from(pieces) * limits::PIECE, vec![0; limits::PIECE as usize]);
        let mut world = Self { size, piece, rng: Some(fastrand::Rng::with_seed(seed)), ..Self::default() };
        for rank in 0..hosts * workers_per_host {
            let (me, is_full) = (id(rank), Rc::new(Cell::new(false)));
            let host = SimulatedHost { me, workers_per_host, files: world.files.clone(), is_full: is_full.clone() };
            let (is_dead, stalled_until, lost, queues, is_sending) = Default::default();
            let machine = Sharing::new(me, host);
            world.workers.push(Worker { machine, is_full, is_dead, stalled_until, lost, queues, is_sending });
        }
        let memory = world.files.create((0..pieces).map(tag_of).collect());
        world.workers[0].machine.publish(KEY.id, size, memory);
        world.plan(TICK, Event::Tick);
        world
    }

    pub fn all(&self) -> Pieces {
        Pieces::all(self.size)
    }

    pub fn plan(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((self.now + delay, self.serial), event);
    }

    pub fn is_dead(&self, rank: u32) -> bool {
        self.workers[rank as usize].is_dead
    }

    /// The live workers that keep a copy.
    pub fn keepers(&self) -> Vec<u32> {
        let keeps = |worker: &Worker| !worker.is_dead && worker.machine.kept().next().is_some();
        (0..).zip(&self.workers).filter(|(_, worker)| keeps(worker)).map(|(rank, _)| rank).collect()
    }

    pub fn withdraw(&mut self) {
        self.act(0, |machine| machine.withdraw(KEY.id));
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            self.now = next.key().0;
            let event = next.remove();
            self.happen(event);
        }
        self.now = end;
    }

    fn happen(&mut self, event: Event) {
        use Event::*;
        if let Read(to, _) | Note(_, to, _) | Piece(_, to, ..) | Lose(to, _) | Reached(to, ..) | UplinkFree(to) = event
        {
            let worker = &self.workers[to as usize];
            if worker.is_dead || matches!(event, Note(from, ..) | Piece(from, ..) if worker.lost.contains(&from)) {
                return;
            }
            if matches!(event, Note(0, ..) | Piece(0, ..)) && self.cut_off.contains(&to) {
                return;
            }
            if worker.stalled_until > self.now {
                return self.plan(worker.stalled_until - self.now, event);
            }
        }
        match event {
            Read(reader, pieces) => self.begin_read(reader, pieces),
            Die(rank, delay) => {
                self.workers[rank as usize].is_dead = true;
                (0..self.workers.len() as u32).for_each(|other| self.plan(delay, Lose(other, rank)));
            }
            Stall(rank, time) => self.workers[rank as usize].stalled_until = self.now + time,
            Fill(rank) => self.workers[rank as usize].is_full.set(true),
            Note(from, to, note) => self.act(to, |machine| machine.receive(id(from), note).unwrap()),
            Piece(from, to, piece, tag) => {
                self.received.entry(to).or_default().push(piece);
                self.unacknowledged.insert((from, to));
                let mut bytes = std::mem::take(&mut self.piece);
                bytes[..8].copy_from_slice(&tag.to_le_bytes());
                self.act(to, |machine| machine.take_piece(id(from), KEY, piece, Ok(&bytes)).unwrap());
                self.piece = bytes;
            }
            Lose(rank, dead) => {
                self.workers[rank as usize].lost.insert(dead);
                self.workers[rank as usize].queues.retain(|(to, _)| *to != dead);
                self.act(rank, |machine| machine.lose(id(dead)));
            }
            Reached(rank, source, is_linked) => self.act(rank, |machine| machine.reached(id(source), is_linked)),
            UplinkFree(rank) => self.send_next(rank),
            Tick => {
                for rank in 0..self.workers.len() as u32 {
                    if self.is_running(rank) {
                        self.act(rank, |machine| machine.tick(TICK));
                    }
                }
                self.plan(TICK, Tick);
            }
        }
    }

    fn is_running(&self, rank: u32) -> bool {
        !self.is_dead(rank) && self.workers[rank as usize].stalled_until <= self.now
    }

    fn begin_read(&mut self, reader: u32, pieces: Pieces) {
        let number = self.reads.len() as u64;
        self.reads.push(Read { reader, pieces, outcome: None, mapped: None });
        match self.workers[0].machine.supply(KEY.id, id(reader)) {
            Supply::Mapped(location) => self.end_read(number, Ok(Found::There(OWNER, location))),
            Supply::Kept(keeper) => self.read_from(number, keeper),
            Supply::Attached => unreachable!("the machine sees no small snapshot"),
        }
    }

    fn read_from(&mut self, number: u64, keeper: WorkerId) {
        let (read, size) = (&self.reads[number as usize], self.size);
        let pieces = read.pieces.clone();
        self.act(read.reader, |machine| machine.read(number, KEY, size, &pieces, keeper));
    }

    fn end_read(&mut self, number: u64, outcome: Result<Found<Memory>, Failure>) {
        let reader = self.reads[number as usize].reader;
        let outcome = match outcome {
            Ok(Found::Here(memory)) => Ok(memory),
            Ok(Found::There(_, location)) => match self.files.open(&location) {
                Some(memory) if !self.sandboxed.contains(&reader) => Ok(memory),
                _ => return self.read_from(number, id(reader)),
            },
            Err(failure) => Err(failure),
        };
        let read = &mut self.reads[number as usize];
        if let Ok(memory) = &outcome {
            assert!(read.pieces.iter().all(|piece| memory.tags.borrow()[piece as usize] == tag_of(piece)));
            read.mapped = Some(memory.clone());
        }
        assert!(read.outcome.replace((self.now, outcome.map(drop))).is_none(), "a read ends twice");
    }

    fn act(&mut self, rank: u32, change: impl FnOnce(&mut Sharing<SimulatedHost>)) {
        let machine = &mut self.workers[rank as usize].machine;
        change(machine);
        for effect in machine.effects() {
            match effect {
                Effect::Send(to, note) => {
                    self.unacknowledged.remove(&(to.rank, rank));
                    let late = self.jitter.mul_f64(self.rng.as_mut().unwrap().f64());
                    self.plan(LATENCY + late, Event::Note(rank, to.rank, note));
                }
                Effect::Piece(to, _, piece, memory) => self.queue(rank, to.rank, piece, memory),
                Effect::Acknowledge(source) => drop(self.unacknowledged.remove(&(source.rank, rank))),
                Effect::Reach(source) => {
                    let is_linked = self.is_running(source.rank) && !self.walled.contains(&source.rank);
                    let delay = if self.is_running(source.rank) { 6 * LATENCY } else { STALL };
                    self.plan(delay, Event::Reached(rank, source.rank, is_linked));
                }
                Effect::Read(number, outcome) => self.end_read(number, outcome),
                Effect::Free(_) => {}
            }
        }
    }

    fn queue(&mut self, rank: u32, to: u32, piece: u32, memory: Memory) {
        let worker = &mut self.workers[rank as usize];
        match worker.queues.iter_mut().find(|(receiver, _)| *receiver == to) {
            Some((_, queue)) => queue.push_back((piece, memory)),
            None => worker.queues.push_back((to, [(piece, memory)].into())),
        }
        if !worker.is_sending {
            self.send_next(rank);
        }
    }

    fn send_next(&mut self, rank: u32) {
        let worker = &mut self.workers[rank as usize];
        worker.is_sending = !worker.queues.is_empty();
        let Some((to, mut queue)) = worker.queues.pop_front() else { return };
        let (piece, memory) = queue.pop_front().unwrap();
        if !queue.is_empty() {
            worker.queues.push_back((to, queue));
        }
        *self.sent.entry(rank).or_default() += 1;
        self.plan(PIECE_TIME + LATENCY, Event::Piece(rank, to, piece, memory.tags.borrow()[piece as usize]));
        self.plan(PIECE_TIME, Event::UplinkFree(rank));
    }
}
