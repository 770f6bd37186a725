//! An outbox that feeds an assembler, through a stream that takes only what it is allowed.

use std::cell::UnsafeCell;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farcall_link::transport::Stream;
use farcall_link::{Outbox, Part, Pool, Ticket};
use farcall_proto::credit::Credit;
use farcall_proto::frame::{self, Assembler, Message};
use farcall_proto::layout::Runs;
use parking_lot::Mutex;

use crate::pattern;

#[derive(Default)]
pub struct Wire {
    pub allowance: usize,
    pub holds_back: bool,
    pub broken: bool,
    assembler: Assembler<Vec<u8>>,
    pub arrived: Vec<Message<Vec<u8>>>,
}

#[derive(Default)]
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
                let count = io::Read::read(&mut &bytes[..bytes.len().min(wire.allowance)], wire.assembler.target())?;
                (bytes, wire.allowance) = (&bytes[count..], wire.allowance - count);
                wire.arrived.extend(wire.assembler.advance(count, &mut |length| Some(vec![0; length])).unwrap());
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
        Self { outbox: Outbox::default(), stream: Arc::default(), pool: Pool::default() }
    }

    pub fn new() -> Self {
        let rig = Self::detached();
        assert!(rig.attach());
        rig
    }

    pub fn attach(&self) -> bool {
        self.outbox.attach(&(self.stream.clone() as Arc<dyn Stream>))
    }

    pub fn push<'a>(&'a self, id: u32, parts: Vec<Part<'a>>, lane: u32, cost: Option<Credit>) -> Option<Ticket<'a>> {
        let head = frame::head(&id, parts.iter().map(Part::size));
        // SAFETY: no test leaks a ticket.
        unsafe { self.outbox.push(head, parts, lane, cost, &self.pool) }
    }

    pub fn push_owned(&self, id: u32, size: usize, lane: u32, cost: Option<Credit>) {
        self.push(id, vec![Part::owned(vec![1; size])], lane, cost);
    }

    /// Lets the stream take up to `allowance` bytes.
    pub fn pump(&self, allowance: usize) {
        self.stream.0.lock().allowance = allowance;
        while self.outbox.pump().unwrap().0 {}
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

pub fn id(message: &Message<Vec<u8>>) -> u32 {
    farcall_proto::decode(message.envelope(), "envelope").unwrap()
}
