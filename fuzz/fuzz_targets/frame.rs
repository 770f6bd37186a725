//! Any byte stream gives the same messages and the same error however reads divide it, and any
//! envelope that decodes survives another round trip.

#![no_main]

mod reading;

use farcall_proto::envelope::Envelope;
use farcall_proto::frame::{self, Assembler, Fate, Header, Kind};
use farcall_proto::{Violation, decode, encode, limits};
use reading::{Arrived, Scarce, feed};

fn assemble(bytes: &[u8], chunk: usize) -> (Vec<Arrived>, Result<(), Violation>) {
    let mut messages = Vec::new();
    let outcome = feed(&mut Assembler::new(Scarce::default()), bytes, chunk, &mut messages);
    (messages, outcome)
}

fn check_envelope(bytes: &[u8]) {
    let Ok(envelope) = decode::<Envelope>(bytes, "envelope") else { return };
    assert_eq!(decode(&encode(&envelope), "envelope").as_ref(), Ok(&envelope));
    let head = frame::head(&envelope, [].into_iter());
    if head.len() as u64 <= limits::SMALL {
        let header = Header { kind: Kind::Data, length: head.len(), stream: 0, read: 0 }.encode();
        let expected = Arrived { envelope: encode(&envelope), parts: Vec::new(), fate: Fate::Whole };
        assert_eq!(assemble(&[header.as_slice(), &head].concat(), usize::MAX), (vec![expected], Ok(())));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&chunk, bytes)) = input.split_first() else { return };
    let (messages, outcome) = assemble(bytes, usize::MAX);
    for message in &messages {
        check_envelope(&message.envelope);
    }
    assert_eq!(assemble(bytes, usize::from(chunk) + 1), (messages, outcome));
    check_envelope(bytes);
});
