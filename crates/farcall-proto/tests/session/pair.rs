//! Two ends that a test moves by hand.

use std::time::Duration;

use farcall_proto::frame::{Assembler, Fate};
use farcall_proto::session::{Due, LinkId, MessageId, Phase, Pushed, Session, Terms};

use crate::message::{Heap, Loan, Note, Part, feed, write};

pub const PATIENCE: Duration = Duration::from_secs(32);
pub const TERMS: Terms = Terms { patience: PATIENCE, reply_limit: 1 << 20 };

pub struct Side {
    pub session: Session<Part>,
    pub assembler: Assembler<Heap>,
    /// The number and fate of each message that has come.
    pub arrived: Vec<(u64, Fate)>,
}

impl Side {
    pub fn new(wins_ties: bool, terms: Terms) -> Self {
        let assembler = Assembler::new(Heap::default());
        Self { session: Session::new(wins_ties, terms), assembler, arrived: Vec::new() }
    }

    pub fn push(&mut self, note: Note) -> Pushed {
        note.push(&mut self.session, &Loan::default())
    }

    pub fn lend(&mut self, note: Note) -> (MessageId, Loan) {
        let loan = Loan::default();
        let Pushed::Lent(id) = note.push(&mut self.session, &loan) else { panic!("it is not lent") };
        (id, loan)
    }

    pub fn read(&mut self, bytes: &[u8]) {
        let (count, arrived) = feed(&mut self.assembler, bytes).unwrap();
        assert_eq!(count, bytes.len());
        self.arrived.extend(arrived.into_iter().map(|(note, fate)| (note.number, fate)));
        self.session.note_progress(self.assembler.progress()).unwrap();
    }

    pub fn send_some(&mut self, peer: &mut Side, most: usize) {
        peer.read(&write(&mut self.session, most));
    }

    pub fn send_all(&mut self, peer: &mut Side) {
        self.send_some(peer, usize::MAX);
    }

    pub fn numbers(&self) -> Vec<u64> {
        self.arrived.iter().map(|(number, _)| *number).collect()
    }

    pub fn link(&self) -> LinkId {
        let Phase::Linked { link, .. } = self.session.phase() else { panic!("it has no link") };
        link
    }

    pub fn lose_link(&mut self) -> Due {
        self.session.link_ended(self.link())
    }

    pub fn dial(&mut self, peer: &mut Side, resumable: bool) {
        let offer = self.session.offer(self.assembler.position()).unwrap();
        let (_, answer) = peer.session.accept(&offer, peer.assembler.position(), resumable).unwrap().unwrap();
        self.session.conclude(&offer, &answer, resumable).unwrap().unwrap();
    }

    pub fn redial(&mut self, peer: &mut Side) {
        self.lose_link();
        self.dial(peer, true);
    }
}

/// The first wins ties.
pub fn unlinked() -> (Side, Side) {
    (Side::new(true, TERMS), Side::new(false, TERMS))
}

/// The first has dialed the second.
pub fn linked() -> (Side, Side) {
    let (mut a, mut b) = unlinked();
    a.dial(&mut b, true);
    (a, b)
}
