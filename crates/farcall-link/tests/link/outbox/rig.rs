//! An outbox that feeds an assembler, through a stream that takes only what it is allowed.

use std::cell::UnsafeCell;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use farcall_link::transport::Stream;
use farcall_link::{Buffer, Outbox, Part, Pool, Ticket};
use farcall_proto::credit::{Credit, WindowId};
use farcall_proto::frame::{self, Assembler, Message, Target};
use farcall_proto::layout::Runs;
use farcall_proto::session::{Bookmark, Label, Role, Terms};
use parking_lot::Mutex;

use crate::pattern;

pub struct Wire {
    pub allowance: usize,
    pub holds_back: bool,
    pub broken: bool,
    assembler: Assembler<Pool>,
    pub arrived: Vec<Message<Buffer>>,
}

pub struct Metered(pub Mutex<Wire>);

impl Stream for Metered {
    fn read(&self, _: &mut [u8]) -> io::Result<usize> {
        unreachable!("an outbox only writes")
    }

    fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let wire = &mut *self.0.lock();
        if wire.broken {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let before = wire.allowance;
        for mut bytes in slices.iter().map(|slice| &**slice) {
            while !bytes.is_empty() && wire.allowance > 0 {
                let Target::Fill(target) = wire.assembler.target() else { panic!("the pool gave no memory") };
                let count = io::Read::read(&mut &bytes[..bytes.len().min(wire.allowance)], target)?;
                (bytes, wire.allowance) = (&bytes[count..], wire.allowance - count);
                wire.arrived.extend(wire.assembler.advance(count).unwrap());
            }
        }
        if before == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(before - wire.allowance) }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        unreachable!("an outbox never waits")
    }

    fn close(&self) {
        self.0.lock().broken = true;
    }

    fn flush(&self) -> io::Result<()> {
        if self.0.lock().holds_back { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }
}

/// A sender's memory, and the bytes that its runs held at first.
pub struct Source {
    memory: UnsafeCell<Vec<u8>>,
    runs: Runs,
    pub expected: Vec<u8>,
}

impl Source {
    /// Runs of `length` bytes. Each dimension, fastest first, has a count and a gap after each item.
    pub fn new(length: usize, dimensions: &[(usize, usize)], salt: usize) -> Self {
        let (mut runs, mut span, mut starts) = (Runs::contiguous(length as u64), length, vec![0]);
        for &(count, gap) in dimensions {
            let step = span + gap;
            runs.steps.push((count as u64, step as u64));
            starts = (0..count).flat_map(|index| starts.iter().map(move |start| start + index * step)).collect();
            span = count * step;
        }
        let memory = pattern(span, salt);
        let expected = starts.iter().map(|&start| &memory[start..][..length]).collect::<Vec<_>>().concat();
        Self { memory: memory.into(), runs, expected }
    }

    pub fn part(&self) -> Part<'_> {
        // SAFETY: the runs lie within the memory, which is never resized.
        unsafe { Part::from_raw((*self.memory.get()).as_ptr(), self.runs.clone()) }
    }

    pub fn overwrite(&self) {
        // SAFETY: a source stays on one thread, and no slice of it outlives a call into the outbox.
        unsafe { (*self.memory.get()).fill(0xee) }
    }
}

pub struct Rig {
    pub outbox: Outbox,
    pub stream: Arc<Metered>,
    pub pool: Pool,
}

impl Rig {
    pub fn detached() -> Self {
        let (pool, terms) = (Pool::default(), Terms { patience: Duration::from_secs(30), reply_limit: u64::MAX });
        let assembler = Assembler::new(pool.clone());
        let wire = Wire { allowance: 0, holds_back: false, broken: false, assembler, arrived: Vec::new() };
        Self { outbox: Outbox::new(true, terms), stream: Arc::new(Metered(Mutex::new(wire))), pool }
    }

    pub fn new() -> Self {
        let rig = Self::detached();
        assert!(rig.attach());
        rig
    }

    /// Begins a link that cannot be resumed, so that what is written needs no acknowledgement.
    pub fn attach(&self) -> bool {
        let offer = Bookmark { serial: 1, read: 0, patience: Duration::from_secs(30) };
        let Ok((link, _)) = self.outbox.session().accept(&offer, 0, false).unwrap() else { return false };
        self.outbox.attach(link, self.stream.clone());
        true
    }

    pub fn refund(&self, grant: Credit) {
        self.outbox.session().refund(WindowId::PEER, grant);
    }

    pub fn push<'a>(&'a self, id: u32, parts: Vec<Part<'a>>, lane: u32, cost: Option<Credit>) -> Option<Ticket<'a>> {
        let head = frame::head(&id, parts.iter().map(Part::size));
        let label = Label { window: WindowId::PEER, lane, role: Role::Request { call: id.into(), cost } };
        // SAFETY: no test leaks a ticket.
        unsafe { self.outbox.push(head, parts.into(), label, &self.pool) }.unwrap()
    }

    pub fn push_owned(&self, id: u32, size: usize, lane: u32, cost: Option<Credit>) {
        self.push(id, vec![Part::owned(vec![1; size])], lane, cost);
    }

    /// Lets the stream take up to `allowance` bytes.
    pub fn pump(&self, allowance: usize) {
        self.stream.0.lock().allowance = allowance;
        while self.outbox.pump().unwrap().wrote {}
        assert!(self.stream.0.lock().allowance == 0 || !self.outbox.wants_to_write(), "it stalled with room left");
    }

    /// The messages that have arrived, in order.
    pub fn arrived(&self) -> Vec<u32> {
        self.stream.0.lock().arrived.iter().map(id).collect()
    }

    pub fn drain(&self) -> Vec<u32> {
        self.pump(usize::MAX);
        self.arrived()
    }
}

pub fn id(message: &Message<Buffer>) -> u32 {
    farcall_proto::decode(message.envelope(), "envelope").unwrap()
}
