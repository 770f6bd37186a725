//! Two ends, the connections between them, and a virtual clock.

use std::time::Duration;

use farcall_proto::frame::HEADER;
use farcall_proto::session::{Bookmark, Due, Phase, Reach, Terms};
use fastrand::Rng;

use crate::end::End;
use crate::message::{feed, write};
use crate::weather::{Access, Connection, Death, Step, any_amount};

const MOMENT: Duration = Duration::from_millis(20);
/// The most that a pipe holds.
const CAPACITY: usize = 1 << 20;
/// How long a refusal at an untried address may be doubted.
const DOUBT: Duration = Duration::from_millis(1400);

pub struct World {
    rng: Rng,
    now: Duration,
    ends: [End; 2],
    connections: Vec<Connection>,
    access: Access,
    /// Whether the ends are on different hosts. If not, nothing is ever silent.
    afar: bool,
    /// Whether the ends learn, beside their first link, what dialing each other would give.
    probes: bool,
    /// The lesser of the two.
    patience: Duration,
    /// For each end: when it last ticked, and when it last read a byte.
    ticked: [Duration; 2],
    heard: [Duration; 2],
    /// Faults happen only while there are some left. Word from both ends renews them.
    faults_left: u32,
    dead: Option<(usize, Death)>,
    gave_up: bool,
}

impl World {
    pub fn new(seed: u64, access: Access) -> Self {
        let mut rng = Rng::with_seed(seed);
        let winner = rng.usize(..2);
        let ends = [0, 1].map(|end| {
            let patience = Duration::from_secs([4, 4, 8, 30][rng.usize(..4)]);
            let reply_limit = [0, 100_000, 1 << 20][rng.usize(..3)];
            End::new(end == winner, Terms { patience, reply_limit }, rng.fork())
        });
        let mut world = Self {
            now: Duration::ZERO,
            connections: Vec::new(),
            access,
            afar: rng.u8(..5) > 0,
            probes: rng.bool(),
            patience: ends[0].terms.patience.min(ends[1].terms.patience),
            ticked: [Duration::ZERO; 2],
            heard: [Duration::ZERO; 2],
            faults_left: 3,
            dead: None,
            gave_up: false,
            ends,
            rng,
        };
        world.ends[0].session.seek();
        // An end that is refused before it has ever had a link takes its peer for dead.
        while access != Access::Open && !world.ends[1].session.has_linked() {
            world.pass_moment();
        }
        world
    }

    /// Both ends work, while the network does its worst.
    pub fn work(&mut self) {
        let mut acts = self.rng.u32(20..200);
        while acts > 0 || self.ends.iter().any(|end| !end.session.has_linked()) {
            // Work is slow while the link is silent, so that some is left for the next.
            let count = if self.unheard_for() < 10 * MOMENT { self.rng.u32(..3) } else { self.rng.u32(..20) / 19 };
            for _ in 0..count.min(acts) {
                self.ends[self.rng.usize(..2)].act();
                acts -= 1;
            }
            self.break_something();
            self.pass_moment();
            assert!(self.now < Duration::from_secs(3600), "no link was made");
        }
    }

    /// The faults stop. Every queue must then drain, and the ends stay linked.
    pub fn settle(&mut self) {
        let deadline = self.now + 3 * self.patience + Duration::from_secs(60);
        while !self.ends.iter().all(End::is_drained) {
            assert!(self.now < deadline, "the queues did not drain");
            self.ends.iter_mut().for_each(End::wind_down);
            self.pass_moment();
        }
        for pipe in self.connections.iter_mut().flat_map(|connection| &mut connection.pipes) {
            pipe.fuse = None;
        }
        self.pass(self.patience);
        let phases = self.ends.each_ref().map(|end| end.session.phase());
        assert!(phases.iter().all(|phase| matches!(phase, Phase::Linked { .. })), "{phases:?}");
        self.pass(self.patience);
        for (end, phase) in self.ends.iter().zip(phases) {
            assert_eq!(end.session.phase(), phase, "a sound link was given up");
            assert!(end.session.retained() <= 4 * HEADER as u64, "more than the last heartbeats is kept");
        }
    }

    /// One end dies. The other must give up: at once if it can know, and otherwise when its patience ends.
    pub fn bury(&mut self, death: Death) {
        // On one host there is no firewall, and no host to lose.
        let death = if self.afar { death } else { Death::Killed };
        let survivor = self.rng.usize(..2);
        let died = self.now;
        self.dead = Some((1 - survivor, death));
        for connection in &mut self.connections {
            if death == Death::Killed {
                connection.reset(&mut self.rng);
            } else {
                connection.silence();
            }
        }
        let end = &self.ends[survivor];
        let (patience, tick, reach) = (end.terms.patience, end.session.heartbeat_interval(), end.session.reach());
        let is_refused = death != Death::SwitchedOff && self.access_of(survivor) != Access::Dropped;
        let was_silent = self.connections.iter().any(|connection| connection.pipes[survivor].silent);
        let to_notice = if was_silent { self.patience / 4 + 2 * tick } else { Duration::ZERO };
        let limit = match reach {
            Reach::Reached if is_refused => to_notice + self.dial_timeout(),
            Reach::Untried if is_refused && !self.afar => DOUBT + 2 * tick + self.dial_timeout(),
            _ => patience + 2 * tick,
        };
        while !self.gave_up {
            // The last second is for what was in flight.
            assert!(self.now < died + limit + Duration::from_secs(1), "{death:?} did not show, with {reach:?}");
            self.pass_moment();
        }
        if !is_refused || reach == Reach::Barred {
            assert!(self.now + tick >= self.heard[survivor] + patience, "it gave up early");
        }
    }

    fn access_of(&self, end: usize) -> Access {
        if end == 1 && self.afar { self.access } else { Access::Open }
    }

    /// Whether end 1 takes refusals for a death unless it is soon dialed.
    fn is_wary(&self) -> bool {
        self.access_of(1) == Access::Refused && self.ends[1].session.reach() == Reach::Untried
    }

    fn dial_timeout(&self) -> Duration {
        (self.patience / 16).min(DOUBT / 4)
    }

    fn unheard_for(&self) -> Duration {
        self.now - self.heard[0].min(self.heard[1])
    }

    /// Harms a connection, at any step of its handshake or at any byte, but leaves time to mend the session.
    fn break_something(&mut self) {
        let Some(index) = self.rng.choice(0..self.connections.len()) else { return };
        let odds = if self.connections[index].step == Step::Over { 12 } else { 5 };
        if self.faults_left == 0 || self.rng.u8(..odds) > 0 {
            return;
        }
        self.faults_left -= 1;
        let may_hush = self.afar && self.unheard_for() < self.patience / 16;
        let (is_wary, dial_timeout) = (self.is_wary(), self.dial_timeout());
        let (connection, end) = (&mut self.connections[index], self.rng.usize(..2));
        // A reset that only a wary end hears of would outlast its doubt.
        let is_sound = connection.step == Step::Over && connection.pipes.iter().all(|pipe| !pipe.closed);
        match self.rng.u8(..12) {
            0 if may_hush && (!is_wary || is_sound) => connection.silence(),
            1 if may_hush && !is_wary => connection.pipes[end].silent = true,
            2 if may_hush && !is_wary => {
                connection.reset(&mut self.rng);
                connection.pipes[end].silent = true;
            }
            // A step that is held up may arrive after its dialer has tried again.
            3..6 if connection.step != Step::Over => connection.due += dial_timeout * self.rng.u32(1..4) / 2,
            3..9 => connection.pipes[end].fuse = Some(any_amount(&mut self.rng)),
            _ => connection.reset(&mut self.rng),
        }
    }

    fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.pass_moment();
        }
    }

    fn is_alive(&self, end: usize) -> bool {
        self.dead.is_none_or(|(dead, _)| dead != end) && !self.gave_up
    }

    fn pass_moment(&mut self) {
        self.now += MOMENT;
        self.rng.shuffle(&mut self.connections);
        for index in 0..self.connections.len() {
            self.shake_hands(index);
            let first = self.rng.usize(..2);
            for end in [first, 1 - first] {
                self.write(index, end);
                self.read(index, end);
            }
        }
        self.connections.retain(|connection| !connection.is_spent());
        for end in 0..2 {
            if self.is_alive(end) {
                self.tick(end);
                self.dial(end);
            }
        }
        if self.unheard_for() < 2 * MOMENT {
            self.faults_left = 3;
        }
    }

    fn tick(&mut self, end: usize) {
        let (session, step) = (&mut self.ends[end].session, self.now - self.ticked[end]);
        if step + MOMENT > session.heartbeat_interval() {
            self.ticked[end] = self.now;
            let due = session.tick(step, self.afar);
            self.obey(end, due);
        }
    }

    fn obey(&mut self, end: usize, due: Due) {
        if due == Due::GiveUp {
            assert!(self.dead.is_some(), "end {end} gave up on a live peer at {:?}", self.now);
            self.ends[end].give_up();
            self.gave_up = true;
        }
        if due != Due::Nothing {
            self.close_links(end);
        }
    }

    fn close_links(&mut self, end: usize) {
        for connection in self.connections.iter_mut().filter(|connection| connection.links[end].is_some()) {
            connection.close(end);
        }
    }

    fn latency(&mut self) -> Duration {
        MOMENT * self.rng.u32(1..3)
    }

    fn dial(&mut self, end: usize) {
        let is_dialing = |connection: &Connection| connection.dialer == end && connection.deadline.is_some();
        if self.ends[end].session.phase() == Phase::Seeking && !self.connections.iter().any(is_dialing) {
            let due = self.now + self.latency();
            let mut connection = Connection::new(end, due, self.now + self.dial_timeout());
            if self.access_of(end) == Access::Dropped || matches!(self.dead, Some((_, Death::SwitchedOff))) {
                connection.silence();
            }
            self.connections.push(connection);
        }
    }

    fn end_dial(&mut self, index: usize) {
        let connection = &mut self.connections[index];
        connection.deadline = None;
        connection.close(connection.dialer);
        if let Some(offer) = &connection.offer {
            self.ends[connection.dialer].session.retract(offer);
        }
    }

    fn fail_dial(&mut self, index: usize, refused: bool) {
        self.end_dial(index);
        let dialer = self.connections[index].dialer;
        let due = self.ends[dialer].session.dial_failed(refused);
        self.obey(dialer, due);
    }

    fn shake_hands(&mut self, index: usize) {
        let Connection { dialer, step, due, deadline, ref pipes, .. } = self.connections[index];
        let is_waiting = deadline.is_some() && self.is_alive(dialer);
        let reader = if matches!(step, Step::Offer(_)) { 1 - dialer } else { dialer };
        let (is_lost, is_reset) = (pipes[reader].silent, pipes[dialer].closed && !pipes[dialer].silent);
        if is_waiting && deadline <= Some(self.now) {
            return self.fail_dial(index, false);
        }
        // A verdict may outrun the news that its connection has closed.
        if is_waiting && is_reset && self.rng.bool() {
            return self.fail_dial(index, false);
        }
        if self.now < due || step == Step::Over {
            return;
        }
        self.connections[index].due = self.now + self.latency();
        self.connections[index].step = Step::Over;
        match step {
            _ if is_lost || !self.is_alive(reader) => {}
            Step::Greeting if is_waiting => self.offer(index),
            Step::Offer(offer) => self.accept(index, &offer),
            Step::Verdict(Ok(answer)) if is_waiting => self.conclude(index, &answer),
            Step::Verdict(Err(_)) if is_waiting => self.end_dial(index),
            _ => {}
        }
    }

    fn offer(&mut self, index: usize) {
        let dialer = self.connections[index].dialer;
        if self.dead.is_some() || self.access_of(dialer) == Access::Refused {
            return self.fail_dial(index, true);
        }
        let end = &mut self.ends[dialer];
        let Some(offer) = end.session.offer(end.assembler.position()) else { return self.end_dial(index) };
        (self.connections[index].offer, self.connections[index].step) = (Some(offer), Step::Offer(offer));
    }

    fn accept(&mut self, index: usize, offer: &Bookmark) {
        let acceptor = 1 - self.connections[index].dialer;
        let end = &mut self.ends[acceptor];
        let outcome = end.session.accept(offer, end.assembler.position(), true).unwrap();
        self.connections[index].step = Step::Verdict(outcome.map(|(_, answer)| answer));
        let Ok((link, _)) = outcome else { return };
        self.close_links(acceptor);
        self.connections[index].links[acceptor] = Some(link);
        if self.probes {
            let reach = if self.access_of(acceptor) == Access::Open { Reach::Reached } else { Reach::Barred };
            self.ends[acceptor].session.learn_reach(reach);
        }
    }

    fn conclude(&mut self, index: usize, answer: &Bookmark) {
        let connection = &mut self.connections[index];
        let dialer = connection.dialer;
        match self.ends[dialer].session.conclude(&connection.offer.unwrap(), answer, true).unwrap() {
            Some(link) => (connection.links[dialer], connection.deadline) = (Some(link), None),
            None => self.end_dial(index),
        }
        assert!(self.connections.iter().filter(|connection| connection.links[dialer].is_some()).count() <= 1);
    }

    fn write(&mut self, index: usize, end: usize) {
        if self.is_alive(end) && self.connections[index].links[end].is_some() {
            let pipe = &mut self.connections[index].pipes[1 - end];
            let room = (CAPACITY - pipe.bytes.len()).min(any_amount(&mut self.rng));
            let bytes = write(&mut self.ends[end].session, room);
            if !pipe.closed {
                pipe.bytes.extend(&bytes);
            }
        }
    }

    fn read(&mut self, index: usize, end: usize) {
        let Some(link) = self.connections[index].links[end].filter(|_| self.is_alive(end)) else { return };
        let pipe = &mut self.connections[index].pipes[end];
        if pipe.silent {
            return;
        }
        if pipe.closed && pipe.bytes.is_empty() {
            let due = self.ends[end].session.link_ended(link);
            assert_eq!(due, Due::Redial);
            return self.obey(end, due);
        }
        let [first, second] = &mut self.ends;
        let (reader, writer) = if end == 0 { (first, second) } else { (second, first) };
        let bytes = pipe.bytes.as_slices().0;
        let amount = if pipe.closed { CAPACITY } else { any_amount(&mut self.rng) };
        let most = bytes.len().min(amount).min(pipe.fuse.unwrap_or(usize::MAX));
        reader.heap.short.set(self.rng.u8(..20) == 0);
        let (count, arrived) = feed(&mut reader.assembler, &bytes[..most]).unwrap();
        if count == 0 {
            return;
        }
        pipe.bytes.drain(..count);
        self.heard[end] = self.now;
        reader.session.note_progress(reader.assembler.progress()).unwrap();
        for (note, fate) in arrived {
            reader.receive(writer, note, fate);
        }
        pipe.fuse = pipe.fuse.map(|left| left - count);
        if pipe.fuse == Some(0) {
            pipe.bytes.clear();
            self.connections[index].reset(&mut self.rng);
        }
    }
}
