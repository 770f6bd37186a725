//! Feeds an assembler, for the targets that read frames.

use farcall_proto::frame::{self, Assembler, Fate, Memory, Target};
use farcall_proto::{Violation, limits};

/// Bytes that one run may take, so that a length within the limits does not slow the search.
const MEMORY: usize = 1 << 16;

#[derive(Default)]
pub struct Scarce {
    taken: usize,
}

impl Memory for Scarce {
    type Buffer = Vec<u8>;

    fn for_head(&mut self, length: usize) -> Option<Vec<u8>> {
        assert!(length as u64 <= limits::MESSAGE);
        self.taken = Some(self.taken + length).filter(|taken| *taken <= MEMORY)?;
        Some(vec![0; length])
    }

    fn for_part(&mut self, _: &[u8], _: usize, length: usize) -> Option<Vec<u8>> {
        self.for_head(length)
    }
}

#[derive(Debug, PartialEq)]
pub struct Arrived {
    pub envelope: Vec<u8>,
    pub parts: Vec<Vec<u8>>,
    pub fate: Fate,
}

/// Reads `bytes`, at most `chunk` at a time, until they end or the assembler must wait for memory.
pub fn feed(
    assembler: &mut Assembler<Scarce>,
    mut bytes: &[u8],
    chunk: usize,
    arrived: &mut Vec<Arrived>,
) -> Result<(), Violation> {
    while !bytes.is_empty() {
        let most = chunk.min(bytes.len());
        let count = match assembler.target() {
            Target::Fill(target) => std::io::Read::read(&mut &bytes[..most], target).unwrap(),
            Target::Skip(length) => length.min(most),
            Target::Wait(_) => break,
        };
        assert!(count > 0);
        bytes = &bytes[count..];
        let Some(message) = assembler.advance(count)? else { continue };
        let parts: usize = message.parts.iter().map(|part| 8 + part.len()).sum();
        match message.fate {
            Fate::Whole => assert_eq!(message.size as usize, frame::PREFIX + message.envelope().len() + parts),
            _ => assert!(message.parts.is_empty()),
        }
        arrived.push(Arrived {
            envelope: message.envelope().to_vec(),
            fate: message.fate,
            parts: message.parts.into_vec(),
        });
    }
    Ok(())
}
