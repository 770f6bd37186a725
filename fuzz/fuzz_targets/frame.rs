//! Any byte stream gives the same messages and the same error however reads divide it, and any
//! envelope that decodes survives another round trip.

#![no_main]

use farcall_proto::envelope::Envelope;
use farcall_proto::frame::{self, Assembler};
use farcall_proto::{Violation, decode, encode, limits};

/// Bytes that one run may take, so that a length within the limits does not slow the search.
const MEMORY: usize = 1 << 16;

/// Each message as its envelope and then its parts.
fn assemble(mut bytes: &[u8], chunk: usize) -> (Vec<Vec<Vec<u8>>>, Option<Violation>) {
    let (mut assembler, mut messages, mut left) = (Assembler::default(), Vec::new(), MEMORY);
    let mut take = |length: usize| {
        assert!(length as u64 <= limits::MESSAGE);
        left = left.checked_sub(length)?;
        Some(vec![0; length])
    };
    while !bytes.is_empty() {
        let target = assembler.target();
        assert!(!target.is_empty());
        let count = target.len().min(chunk).min(bytes.len());
        target[..count].copy_from_slice(&bytes[..count]);
        bytes = &bytes[count..];
        match assembler.advance(count, &mut take) {
            Ok(None) => {}
            Ok(Some(message)) => {
                let parts: usize = message.parts.iter().map(|part| 8 + part.len()).sum();
                assert_eq!(message.size as usize, frame::HEADER + message.envelope().len() + parts);
                messages.push([message.envelope().to_vec()].into_iter().chain(message.parts).collect());
            }
            Err(violation) => return (messages, Some(violation)),
        }
    }
    (messages, None)
}

fn check_envelope(bytes: &[u8]) {
    let Ok(envelope) = decode::<Envelope>(bytes, "envelope") else { return };
    let head = frame::head(&envelope, [].into_iter());
    let wire = [frame::header(head.len(), 0).as_slice(), &head].concat();
    assert_eq!(assemble(&wire, usize::MAX), (vec![vec![encode(&envelope)]], None));
    assert_eq!(decode(&encode(&envelope), "envelope"), Ok(envelope));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&chunk, bytes)) = input.split_first() else { return };
    let whole = assemble(bytes, usize::MAX);
    assert_eq!(assemble(bytes, usize::from(chunk) + 1), whole);
    whole.0.iter().for_each(|message| check_envelope(&message[0]));
    check_envelope(bytes);
});
