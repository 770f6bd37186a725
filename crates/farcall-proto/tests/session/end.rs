//! A small agent for one end of a session. It calls, answers and cancels at random, and checks what arrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::frame::{Assembler, Fate};
use farcall_proto::limits::{BUDGET, FRAME, SMALL};
use farcall_proto::session::{MessageId, Pushed, Session, Start, Terms};
use fastrand::Rng;

use crate::message::{Heap, LONGEST, Loan, Note, Part, Topic};

/// What the sender knows of a message's fate.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Intent {
    Whole,
    /// It was withdrawn after all of it had been written.
    InDoubt,
    Withdrawn,
}

struct Sent {
    note: Note,
    loan: Loan,
    lent: Option<MessageId>,
    intent: Intent,
    arrived: bool,
}

pub struct End {
    pub session: Session<Part>,
    pub assembler: Assembler<Heap>,
    pub heap: Heap,
    pub terms: Terms,
    rng: Rng,
    /// By number.
    sent: Vec<Sent>,
    /// The messages whose memory has not been taken back.
    on_loan: Vec<usize>,
    /// Tails that have been copied, while the session goes on reading their originals.
    copying: Vec<(usize, Part)>,
    /// The latest of the peer's messages in each lane.
    latest: BTreeMap<(u64, u32), u64>,
    /// The peer's calls that have not started, and which of them it has cancelled.
    waiting: VecDeque<u64>,
    cancelled: BTreeSet<u64>,
    /// Whether the session has said to start calls later.
    held: bool,
}

fn take_any<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    rng.choice(0..items.len()).map(|index| items.swap_remove(index))
}

impl End {
    pub fn new(wins_ties: bool, terms: Terms, rng: Rng) -> Self {
        let heap = Heap::default();
        Self {
            session: Session::new(wins_ties, terms),
            assembler: Assembler::new(heap.clone()),
            heap,
            terms,
            rng,
            sent: Vec::new(),
            on_loan: Vec::new(),
            copying: Vec::new(),
            latest: BTreeMap::new(),
            waiting: VecDeque::new(),
            cancelled: BTreeSet::new(),
            held: false,
        }
    }

    /// Does one thing that an agent might.
    pub fn act(&mut self) {
        match self.rng.u8(..16) {
            0..4 => self.call(),
            4 => self.send_any(Topic::Other),
            5..8 => self.start_call(),
            8..11 => self.begin_copy(),
            11..13 => self.finish_copy(),
            13 => self.withdraw(),
            _ => self.cancel(),
        }
    }

    fn call(&mut self) {
        // A session takes a cost on trust, so small messages can stand for large requests.
        let size = [self.rng.u64(..4096), self.rng.u64(..BUDGET / 2), BUDGET / 2, BUDGET][self.rng.usize(..4)];
        let cost = (self.rng.u8(..5) > 0).then(|| Credit::cost(size));
        self.send_any(Topic::Request(cost));
    }

    fn any_length(&mut self) -> usize {
        match self.rng.u8(..12) {
            0 => 0,
            1..6 => self.rng.usize(..100),
            6..8 => SMALL as usize - self.rng.usize(..40),
            8..10 => self.rng.usize(..4 * SMALL as usize),
            10 => FRAME - self.rng.usize(..40),
            _ => self.rng.usize(..3 * FRAME),
        }
    }

    fn send_any(&mut self, topic: Topic) {
        let lengths: Vec<usize> = (0..self.rng.usize(..4)).map(|_| self.any_length()).collect();
        let refused_part = self.rng.choice(0..lengths.len()).filter(|_| self.rng.u8(..10) == 0);
        let padding = "x".repeat(if self.rng.u8(..20) == 0 { self.any_length() } else { 0 });
        let window = WindowId(self.rng.u64(..5).saturating_sub(2));
        let lane = if topic == Topic::Reply { 0 } else { self.rng.u32(..4) };
        self.send(Note { number: 0, window, lane, topic, lengths, refused_part, padding });
    }

    fn send(&mut self, note: Note) {
        let (note, loan) = (Note { number: self.sent.len() as u64, ..note }, Loan::default());
        let run = [LONGEST, LONGEST, 3000, 100][self.rng.usize(..4)];
        let mut parts = note.parts(&loan, run, || self.rng.u8(..5) > 0);
        let lent = match self.session.push(note.head(), &mut parts, note.label()) {
            Pushed::Lent(id) => Some(id),
            Pushed::Copied => None,
            Pushed::Withdrawn => panic!("there is memory enough"),
        };
        match lent {
            Some(_) => self.on_loan.push(self.sent.len()),
            None => loan.scribble(),
        }
        self.sent.push(Sent { note, loan, lent, intent: Intent::Whole, arrived: false });
        self.session.seek();
    }

    fn begin_copy(&mut self) {
        let Some(number) = take_any(&mut self.rng, &mut self.on_loan) else { return };
        let sent = &self.sent[number];
        match sent.loan.copy_tail(&self.session, sent.lent.unwrap()) {
            Some(copy) => self.copying.push((number, copy)),
            None => sent.loan.scribble(),
        }
    }

    fn finish_copy(&mut self) {
        let Some((number, copy)) = take_any(&mut self.rng, &mut self.copying) else { return };
        let sent = &self.sent[number];
        self.session.replace_tail(sent.lent.unwrap(), copy);
        assert!(self.session.borrowed_tail(sent.lent.unwrap()).is_none());
        sent.loan.scribble();
    }

    fn withdraw(&mut self) {
        let Some(number) = take_any(&mut self.rng, &mut self.on_loan) else { return };
        let sent = &mut self.sent[number];
        if self.session.withdraw(sent.lent.unwrap()) {
            assert!(!sent.arrived || sent.intent == Intent::Withdrawn);
            sent.intent = Intent::Withdrawn;
        } else if sent.intent == Intent::Whole {
            sent.intent = Intent::InDoubt;
        }
        sent.loan.scribble();
    }

    fn cancel(&mut self) {
        let Some(number) = self.rng.choice(self.sent.len().saturating_sub(6)..self.sent.len()) else { return };
        let sent = &mut self.sent[number];
        if !matches!(sent.note.topic, Topic::Request(_)) {
            return;
        }
        if self.session.withdraw_request(number as u64) {
            assert!(!sent.arrived);
            sent.intent = Intent::Withdrawn;
            sent.loan.scribble();
        } else {
            self.send(Note::default().about(Topic::Cancel(number as u64)));
        }
    }

    fn start_call(&mut self) {
        self.held &= !self.session.take_room();
        let Some(&call) = self.waiting.front().filter(|_| !self.held) else { return };
        let start = self.session.may_start(call);
        assert_eq!(start == Start::Never, self.cancelled.remove(&call));
        if start == Start::Later {
            self.held = true;
            return;
        }
        self.waiting.pop_front();
        self.close_call(call);
        if start == Start::Now {
            // The rest is what may be on its way into the link.
            assert!(self.unwritten_replies() <= self.terms.reply_limit + 2 * FRAME as u64);
            self.send_any(Topic::Reply);
        }
    }

    fn unwritten_replies(&self) -> u64 {
        let replies = self.sent.iter().filter(|sent| sent.note.topic == Topic::Reply);
        replies.filter_map(|sent| sent.lent).map(|id| self.session.unwritten_of(id)).sum()
    }

    fn close_call(&mut self, call: u64) {
        if let Some((window, grant)) = self.session.release_credit(call) {
            self.send(Note::default().about(Topic::Grant(window, grant)));
        }
        self.session.close_call(call);
    }

    /// Checks a message against what its sender knows, and acts on it.
    pub fn receive(&mut self, sender: &mut End, note: Note, fate: Fate) {
        let sent = &mut sender.sent[note.number as usize];
        assert!(sent.note == note, "the head of message {} is corrupt", note.number);
        assert!(!std::mem::replace(&mut sent.arrived, true), "message {} came twice", note.number);
        let unless_withdrawn = if note.refused_part.is_some() { Fate::Refused } else { Fate::Whole };
        match sent.intent {
            Intent::Whole => assert_eq!(fate, unless_withdrawn),
            Intent::InDoubt => assert!(fate == unless_withdrawn || fate == Fate::Withdrawn),
            Intent::Withdrawn => assert_eq!(fate, Fate::Withdrawn),
        }
        if note.lane != 0 {
            let previous = self.latest.insert((note.window.0, note.lane), note.number);
            assert!(previous < Some(note.number), "message {} came after {previous:?}", note.number);
        }
        match note.topic {
            Topic::Request(cost) => {
                self.session.open_call(note.number, cost.map(|cost| (note.window, cost))).unwrap();
                match fate {
                    Fate::Whole => self.waiting.push_back(note.number),
                    _ => self.close_call(note.number),
                }
            }
            Topic::Cancel(call) => {
                assert!(sender.sent[call as usize].arrived, "a cancellation overtook its request");
                let is_news = self.waiting.contains(&call) && self.cancelled.insert(call);
                assert_eq!(self.session.cancel_call(call), is_news);
            }
            Topic::Grant(window, grant) => self.session.refund(window, grant),
            Topic::Reply | Topic::Expendable | Topic::Other => {}
        }
    }

    /// Goes on with what it has begun, and begins nothing.
    pub fn wind_down(&mut self) {
        self.finish_copy();
        self.start_call();
    }

    /// Whether all that it sent has arrived and been let go of, and all the peer's calls have been answered.
    pub fn is_drained(&self) -> bool {
        let is_done = |sent: &Sent| sent.arrived && sent.loan.live_parts() == 0;
        self.waiting.is_empty() && self.session.backlog() == 0 && self.sent.iter().all(is_done)
    }

    /// Ends the session, which must let go of everything.
    pub fn give_up(&mut self) {
        drop(self.session.end());
        self.copying.clear();
        assert!(self.sent.iter().all(|sent| sent.loan.live_parts() == 0));
        assert_eq!((self.session.backlog(), self.session.retained()), (0, 0));
    }
}
