//! A worker goes about its business while its peer sends anything at all: frames, acknowledgements, offers to
//! resume, grants, cancellations and notes about gathers. That may end the session, and nothing else.

#![no_main]

mod reading;

use std::ops::ControlFlow;
use std::time::Duration;

use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::frame::{self, Assembler, Header, Kind};
use farcall_proto::gather::{self, Gathers, Progress, Ticket};
use farcall_proto::session::{Bookmark, Bytes, Label, MessageId, Phase, Pushed, Role, Session, Terms};
use farcall_proto::{Violation, WorkerId, limits};
use reading::{Scarce, feed};
use serde::Deserialize;

static MEMORY: [u8; 2 * limits::FRAME] = [7; 2 * limits::FRAME];

struct Part(usize);

impl Bytes for Part {
    fn size(&self) -> u64 {
        self.0 as u64
    }

    fn run_count(&self) -> u64 {
        1
    }

    fn is_borrowed(&self) -> bool {
        true
    }

    fn visit<'s>(&'s self, from: u64, mut each: impl FnMut(&'s [u8]) -> ControlFlow<()>) -> ControlFlow<()> {
        each(&MEMORY[from as usize..self.0])
    }

    fn read_at(&self, from: u64, target: &mut [u8]) -> usize {
        std::io::Read::read(&mut &MEMORY[from as usize..self.0], target).unwrap()
    }
}

#[derive(Deserialize)]
enum Event<'a> {
    // What the worker does.
    Push { size: u32, lane: u8, charge: Option<u32> },
    Write(u32),
    GiveUpMessage(u8),
    CopyTail(u8),
    CancelOwn(u8),
    Answer(u8),
    Tick(u16),
    LoseLink,
    Gather { gives: bool },
    // What the peer sends.
    Bytes(&'a [u8]),
    Acknowledge(u64),
    Offer(Bookmark),
    Welcome(Bookmark),
    Request(u8, Option<u32>),
    Cancel(u8),
    Grant(WindowId, Credit),
    Note(u8, gather::Note),
    Post(u8, Ticket),
    Death(u8),
}

struct Worker {
    session: Session<Part>,
    assembler: Assembler<Scarce>,
    lent: Vec<MessageId>,
    calls: u64,
    gathers: Gathers<()>,
    tickets: Vec<Ticket>,
}

fn member(number: u8) -> WorkerId {
    WorkerId { rank: u32::from(number % 4), incarnation: 0 }
}

impl Worker {
    fn new() -> Self {
        let mut gathers = Gathers::new(member(1));
        for number in [0, 2, 3] {
            gathers.join(member(number), &format!("w{number}"));
        }
        let session = Session::new(true, Terms { patience: Duration::from_secs(30), reply_limit: 1 << 16 });
        Self {
            session,
            assembler: Assembler::new(Scarce::default()),
            lent: Vec::new(),
            calls: 0,
            gathers,
            tickets: Vec::new(),
        }
    }

    fn act(&mut self, event: Event<'_>) -> Result<(), Violation> {
        let (session, read) = (&mut self.session, self.assembler.position());
        let lent = |index: u8| self.lent.get(usize::from(index)).copied();
        match event {
            Event::Push { size, lane, charge } => self.push(size as usize % MEMORY.len(), lane.into(), charge),
            Event::Write(most) => self.write(most as usize),
            Event::GiveUpMessage(index) => _ = lent(index).map(|id| session.withdraw(id)),
            Event::CopyTail(index) => {
                if let Some((id, tail)) = lent(index).and_then(|id| Some((id, session.borrowed_tail(id)?))) {
                    session.replace_tail(id, Part(tail.size() as usize));
                }
            }
            Event::CancelOwn(call) => _ = session.withdraw_request(call.into()),
            Event::Answer(call) => {
                session.may_start(call.into());
                session.release_credit(call.into());
                session.close_call(call.into());
            }
            Event::Tick(milliseconds) => _ = session.tick(Duration::from_millis(milliseconds.into()), true),
            Event::LoseLink => {
                if let Phase::Linked { link, .. } = session.phase() {
                    session.link_ended(link);
                }
            }
            Event::Gather { gives } => self.tickets.push(self.gathers.enter(None, gives)?),
            Event::Bytes(bytes) => self.read(bytes)?,
            Event::Acknowledge(read) => self.read(&Header { kind: Kind::Ack, length: 0, stream: 0, read }.encode())?,
            Event::Offer(offer) => _ = session.accept(&offer, read, true)?,
            Event::Welcome(answer) => {
                if let Some(offer) = session.offer(read) {
                    session.conclude(&offer, &answer, true)?;
                }
            }
            Event::Request(call, size) => {
                session.open_call(call.into(), size.map(|size| (WindowId::PEER, Credit::cost(size.into()))))?;
            }
            Event::Cancel(call) => _ = session.cancel_call(call.into()),
            Event::Grant(window, credit) => session.refund(window, credit),
            Event::Note(from, note) => self.gathers.receive(member(from), note)?,
            Event::Post(from, ticket) => self.gathers.post(member(from), ticket, ())?,
            Event::Death(number) if member(number) != member(1) => self.gathers.lose(member(number)),
            Event::Death(_) => {}
        }
        self.poll_gathers();
        Ok(())
    }

    fn push(&mut self, size: usize, lane: u32, charge: Option<u32>) {
        self.calls += 1;
        let request = |size: u32| Role::Request { call: self.calls, cost: Some(Credit::cost(size.into())) };
        let label = Label { window: WindowId::PEER, lane, role: charge.map_or(Role::Reply, request) };
        let head = frame::head(&self.calls, [size as u64].into_iter());
        if let Pushed::Lent(id) = self.session.push(head, &mut [Part(size)].into_iter().collect(), label) {
            self.lent.push(id);
        }
    }

    fn write(&mut self, most: usize) {
        let (wanted, mut shown) = (self.session.wants_to_write(), 0);
        self.session.to_write(|run| {
            shown += run.len();
            ControlFlow::Continue(())
        });
        assert_eq!(wanted, shown > 0);
        self.session.wrote(shown.min(most));
    }

    fn read(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        if let Phase::Linked { .. } = self.session.phase() {
            feed(&mut self.assembler, bytes, usize::MAX, &mut Vec::new())?;
            self.session.note_progress(self.assembler.progress())?;
        }
        Ok(())
    }

    fn poll_gathers(&mut self) {
        for &ticket in &self.tickets {
            while let Progress::Deposit(_) = self.gathers.poll(ticket) {
                self.gathers.deposited(ticket);
            }
        }
        assert!(self.gathers.take_effects().notes.iter().all(|(to, _)| *to != member(1)));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut worker, mut rest) = (Worker::new(), input);
    while let Ok((event, after)) = postcard::take_from_bytes(rest)
        && worker.act(event).is_ok()
    {
        rest = after;
    }
});
