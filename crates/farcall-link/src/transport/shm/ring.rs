//! A byte ring between one producer and one consumer, in memory that both can write.
//!
//! 1. `written` and `read` only grow. The bytes between them belong to the consumer.
//! 2. Each side keeps its own position privately and checks the other's, so a corrupt header is an
//!    error and never an access out of bounds.
//! 3. A side that wants the doorbell sets its flag, fences, and looks again. The other publishes,
//!    fences, and looks at the flag. So one of them sees the other, and no wake-up is lost.

#[cfg(all(loom, test))]
mod model;

use std::io::{self, IoSlice};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(loom, test)))]
use std::sync::atomic::{AtomicU64, fence};

#[cfg(all(loom, test))]
use loom::sync::atomic::{AtomicU64, fence};

/// On a pair of cache lines of its own, since the prefetcher pulls them in twos.
#[derive(Default)]
#[repr(C, align(128))]
struct Word(AtomicU64);

impl Word {
    fn raise(&self) {
        self.0.store(1, Relaxed);
        fence(SeqCst);
    }

    fn lower(&self) {
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
        }
    }

    /// Publishes a position, and says whether the other side had raised `flag`.
    fn publish(&self, position: u64, flag: &Word) -> bool {
        // Pairs with the acquire load in `Producer::room` or `Consumer::available`.
        self.0.store(position, Release);
        fence(SeqCst);
        flag.0.load(Relaxed) != 0 && flag.0.swap(0, Relaxed) != 0
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Header {
    written: Word,
    read: Word,
    wants_input: Word,
    wants_room: Word,
}

pub trait Memory {
    const CAPACITY: usize;
    /// Positions are published after this many bytes, so that the two copies overlap.
    const STEP: usize = Self::CAPACITY.div_ceil(32);

    fn header(&self) -> &Header;
    fn copy_in(&self, at: usize, bytes: &[u8]);
    fn copy_out(&self, at: usize, target: &mut [u8]);
}

fn distance<M: Memory>(written: u64, read: u64) -> io::Result<usize> {
    match written.wrapping_sub(read) {
        distance if distance <= M::CAPACITY as u64 => Ok(distance as usize),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the shared-memory ring is corrupt")),
    }
}

/// The private positions of both ends are atomic only so that the thread that uses an end may change.
pub struct Producer<M> {
    memory: M,
    written: AtomicU64,
    /// The consumer's position when last looked at.
    read: AtomicU64,
}

impl<M: Memory> Producer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, written: AtomicU64::new(0), read: AtomicU64::new(0) }
    }

    fn room(&self, written: u64) -> io::Result<usize> {
        let read = self.memory.header().read.0.load(Acquire);
        Ok(M::CAPACITY - distance::<M>(written, read)?)
    }

    /// Writes what fits. Calls `ring` if the consumer asked for the doorbell.
    pub fn write(&self, slices: &[IoSlice<'_>], ring: impl Fn()) -> io::Result<usize> {
        let header = self.memory.header();
        let publish = |written| header.written.publish(written, &header.wants_input).then(&ring);
        let start = self.written.load(Relaxed);
        let (mut written, mut published) = (start, start);
        let mut room = M::CAPACITY - distance::<M>(written, self.read.load(Relaxed))?;
        'full: for mut bytes in slices.iter().map(|slice| &**slice) {
            while !bytes.is_empty() {
                if room == 0 {
                    room = self.room(written)?;
                    self.read.store(written + room as u64 - M::CAPACITY as u64, Relaxed);
                    if room == 0 {
                        break 'full;
                    }
                }
                let at = (written % M::CAPACITY as u64) as usize;
                let count = bytes.len().min(room).min(M::CAPACITY - at).min(M::STEP);
                self.memory.copy_in(at, &bytes[..count]);
                (bytes, room, written) = (&bytes[count..], room - count, written + count as u64);
                if written - published >= M::STEP as u64 {
                    publish(written);
                    published = written;
                }
            }
        }
        if written != published {
            publish(written);
        }
        self.written.store(written, Relaxed);
        Ok((written - start) as usize)
    }

    /// Asks for the doorbell when there is room. Returns whether there is already, or an error to find.
    pub fn arm(&self) -> bool {
        self.memory.header().wants_room.raise();
        !matches!(self.room(self.written.load(Relaxed)), Ok(0))
    }

    pub fn disarm(&self) {
        self.memory.header().wants_room.lower();
    }
}

pub struct Consumer<M> {
    memory: M,
    read: AtomicU64,
    /// Lags `read` by less than a step. A producer that this stops has left more than a step to read.
    published: AtomicU64,
}

impl<M: Memory> Consumer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, read: AtomicU64::new(0), published: AtomicU64::new(0) }
    }

    fn available(&self, read: u64) -> io::Result<usize> {
        distance::<M>(self.memory.header().written.0.load(Acquire), read)
    }

    pub fn has_input(&self) -> bool {
        self.memory.header().written.0.load(Relaxed) != self.read.load(Relaxed)
    }

    /// Reads what has come. Calls `ring` if the producer asked for the doorbell.
    pub fn read(&self, target: &mut [u8], ring: impl Fn()) -> io::Result<usize> {
        let (header, mut read) = (self.memory.header(), self.read.load(Relaxed));
        let total = self.available(read)?.min(target.len());
        let mut target = &mut target[..total];
        while !target.is_empty() {
            let at = (read % M::CAPACITY as u64) as usize;
            let piece;
            (piece, target) = target.split_at_mut(target.len().min(M::CAPACITY - at).min(M::STEP));
            self.memory.copy_out(at, piece);
            read += piece.len() as u64;
            if read - self.published.load(Relaxed) >= M::STEP as u64 {
                self.published.store(read, Relaxed);
                header.read.publish(read, &header.wants_room).then(&ring);
            }
        }
        self.read.store(read, Relaxed);
        Ok(total)
    }

    /// Asks for the doorbell when input comes. Returns whether some has already.
    pub fn arm(&self) -> bool {
        self.memory.header().wants_input.raise();
        self.has_input()
    }

    pub fn disarm(&self) {
        self.memory.header().wants_input.lower();
    }
}
