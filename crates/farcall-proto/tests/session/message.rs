//! Messages that say what they should hold, the memory that they are sent from, and the memory that they land in.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::LazyLock;

use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::frame::{self, Assembler, Fate, Memory, Message, Target};
use farcall_proto::limits::FRAME;
use farcall_proto::session::{Bytes, Label, MessageId, Pushed, Role, Session};
use farcall_proto::{Violation, decode};
use serde::{Deserialize, Serialize};

/// The longest part that a test may send.
pub const LONGEST: usize = 16 * FRAME;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LONGEST + (1 << 16)];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// What a message is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Topic {
    /// Its call has the message's number.
    Request(Option<Credit>),
    Reply,
    Expendable,
    Grant(WindowId, Credit),
    Cancel(u64),
    #[default]
    Other,
}

/// A test's envelope.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub number: u64,
    pub window: WindowId,
    pub lane: u32,
    pub topic: Topic,
    pub lengths: Vec<usize>,
    /// The part for which the receiver has no memory.
    pub refused_part: Option<usize>,
    /// Makes the head longer.
    pub padding: String,
}

impl Note {
    /// A message with one part.
    pub fn new(number: u64, length: usize, lane: u32) -> Self {
        Self { number, lane, lengths: vec![length], ..Self::default() }
    }

    pub fn about(self, topic: Topic) -> Self {
        Self { topic, ..self }
    }

    fn content(&self, index: usize) -> &'static [u8] {
        let start = (self.number as usize * 101 + index * 7) % (1 << 16);
        &NOISE[start..][..self.lengths[index]]
    }

    pub fn head(&self) -> Vec<u8> {
        frame::head(self, self.lengths.iter().map(|&length| length as u64))
    }

    pub fn label(&self) -> Label {
        let role = match self.topic {
            Topic::Request(cost) => Role::Request { call: self.number, cost },
            Topic::Reply => Role::Reply,
            Topic::Expendable => Role::Expendable,
            _ => Role::Other,
        };
        Label { window: self.window, lane: self.lane, role }
    }

    /// Its parts, in runs of `run` bytes. Those for which `borrowed` is true lie in the loan.
    pub fn parts(&self, loan: &Loan, run: usize, mut borrowed: impl FnMut() -> bool) -> smallvec::SmallVec<[Part; 2]> {
        let part = |index| Part { bytes: self.content(index).into(), run, borrowed: borrowed(), loan: loan.clone() };
        (0..self.lengths.len()).map(part).collect()
    }

    /// Pushes it with borrowed parts in one run each.
    pub fn push(&self, session: &mut Session<Part>, loan: &Loan) -> Pushed {
        session.push(self.head(), &mut self.parts(loan, LONGEST, || true), self.label())
    }
}

/// Stands for a sender's memory, and counts the parts that are alive.
#[derive(Clone, Default)]
pub struct Loan(Rc<Cell<bool>>);

impl Loan {
    /// Writes over the memory. Whoever reads it from now on fails the test.
    pub fn scribble(&self) {
        self.0.set(true);
    }

    pub fn live_parts(&self) -> usize {
        Rc::strong_count(&self.0) - 1
    }

    /// Takes the memory back from a session, as a sender that moves on does. Gives the bytes copied.
    pub fn recall(&self, session: &mut Session<Part>, id: MessageId) -> usize {
        let copy = self.copy_tail(session, id);
        let size = copy.as_ref().map_or(0, |copy| copy.bytes.len());
        if let Some(copy) = copy {
            session.replace_tail(id, copy);
        }
        self.scribble();
        size
    }

    pub fn copy_tail(&self, session: &Session<Part>, id: MessageId) -> Option<Part> {
        let tail = session.borrowed_tail(id)?;
        let mut bytes = vec![0xee; tail.size() as usize];
        tail.copy_to(&mut bytes);
        Some(Part { bytes: bytes.into(), run: LONGEST, borrowed: false, loan: self.clone() })
    }
}

pub struct Part {
    bytes: Cow<'static, [u8]>,
    run: usize,
    borrowed: bool,
    loan: Loan,
}

impl Part {
    fn bytes_from(&self, from: u64) -> &[u8] {
        let bytes = &self.bytes[from as usize..];
        assert!(bytes.is_empty() || !(self.borrowed && self.loan.0.get()), "memory was read after its return");
        bytes
    }
}

impl Bytes for Part {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn run_count(&self) -> u64 {
        self.bytes.len().div_ceil(self.run) as u64
    }

    fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    fn visit<'s>(&'s self, from: u64, each: impl FnMut(&'s [u8]) -> ControlFlow<()>) -> ControlFlow<()> {
        self.bytes_from(from).chunks(self.run).try_for_each(each)
    }

    fn read_at(&self, from: u64, target: &mut [u8]) -> usize {
        std::io::Read::read(&mut self.bytes_from(from), target).unwrap()
    }
}

/// Refuses the parts that a note names, and every head while `short` is set.
#[derive(Clone, Default)]
pub struct Heap {
    pub short: Rc<Cell<bool>>,
}

impl Memory for Heap {
    type Buffer = Vec<u8>;

    fn for_head(&mut self, length: usize) -> Option<Vec<u8>> {
        (!self.short.get()).then(|| vec![0xdd; length])
    }

    fn for_part(&mut self, envelope: &[u8], index: usize, length: usize) -> Option<Vec<u8>> {
        let note: Note = decode(envelope, "note").unwrap();
        (note.refused_part != Some(index)).then(|| vec![0xdd; length])
    }
}

/// Checks a message against its own note.
fn open(message: Message<Vec<u8>>) -> (Note, Fate) {
    let note: Note = decode(message.envelope(), "note").unwrap();
    let count = if message.fate == Fate::Whole { note.lengths.len() } else { 0 };
    let intact = message.parts.iter().eq((0..count).map(|index| note.content(index)));
    assert!(intact, "message {} is corrupt", note.number);
    assert_eq!(message.size as usize, note.head().len() + note.lengths.iter().sum::<usize>());
    (note, message.fate)
}

/// Feeds `bytes` to an assembler until it must wait. Gives how many it took, and the messages that they ended.
pub fn feed(assembler: &mut Assembler<Heap>, bytes: &[u8]) -> Result<(usize, Vec<(Note, Fate)>), Violation> {
    let (mut taken, mut arrived) = (0, Vec::new());
    while taken < bytes.len() {
        let count = match assembler.target() {
            Target::Fill(target) => std::io::Read::read(&mut &bytes[taken..], target).unwrap(),
            Target::Skip(most) => most.min(bytes.len() - taken),
            Target::Wait(_) => break,
        };
        taken += count;
        arrived.extend(assembler.advance(count)?.map(open));
    }
    Ok((taken, arrived))
}

/// Takes at most `most` bytes of what a session has to write, in as many writes as that needs.
pub fn write(session: &mut Session<Part>, most: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < most && session.wants_to_write() {
        let before = bytes.len();
        session.to_write(|run| {
            bytes.extend_from_slice(&run[..run.len().min(most - bytes.len())]);
            if bytes.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        assert!(bytes.len() > before, "it wants to write, and has nothing");
        session.wrote(bytes.len() - before);
    }
    bytes
}
