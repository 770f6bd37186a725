//! Allocations whose size a value or a peer decides. A refusal must fail one call, where Rust would abort.

mod metered;

use std::collections::TryReserveError;
use std::hint::black_box;
use std::io;

use crate::error::chain;
pub(crate) use metered::{Asking, deserialize_metered};

/// Checks that `size` bytes could be had now, ahead of code that cannot take a refusal.
fn check_room(size: usize) -> Result<(), TryReserveError> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(size)?;
    // The compiler may otherwise remove an allocation that nothing uses.
    black_box(&trial);
    Ok(())
}

/// Each tensor and reference of a message has an entry in several tables, here and in the agent.
pub(crate) fn check_room_for_tables(entries: usize) -> Result<(), TryReserveError> {
    const BYTES_PER_ENTRY: usize = 1024;
    const FEW: usize = 256;
    if entries <= FEW { Ok(()) } else { check_room(entries.saturating_mul(BYTES_PER_ENTRY)) }
}

/// Whether an error, or one of its sources, says that an allocation was refused.
pub(crate) fn is_shortage(error: &(dyn std::error::Error + 'static)) -> bool {
    chain(error).any(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        kind == Some(io::ErrorKind::OutOfMemory) || error.is::<TryReserveError>()
    })
}

/// Appends to a vector, and notes a refusal, whose error a value's `Serialize` may turn into text.
pub(crate) struct Appender<'a> {
    bytes: &'a mut Vec<u8>,
    pub refusal: Option<TryReserveError>,
}

impl<'a> Appender<'a> {
    pub fn new(bytes: &'a mut Vec<u8>) -> Self {
        Self { bytes, refusal: None }
    }

    /// Doubles, or where there is no room for that, grows by an eighth.
    #[cold]
    fn grow(&mut self, needed: usize) -> io::Result<()> {
        if self.bytes.try_reserve(needed).is_ok() {
            return Ok(());
        }
        self.bytes.try_reserve_exact(needed.max(self.bytes.len() / 8)).map_err(|refusal| {
            self.refusal = Some(refusal);
            io::ErrorKind::OutOfMemory.into()
        })
    }
}

impl io::Write for Appender<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.bytes.capacity() - self.bytes.len() < bytes.len() {
            self.grow(bytes.len())?;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
