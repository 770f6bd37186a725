//! Whatever a stranger sends or writes to the store: no panic, and nothing passes for proven.

#![no_main]

use std::sync::Arc;

use farcall_proto::card::{Card, check_name};
use farcall_proto::handshake::{
    Challenge, Hello, PREAMBLE, Proof, Purpose, Refusal, Response, Secret, Standing, Transcript, Verdict, foreign_card,
    step, step_length,
};
use farcall_proto::roster::{Listing, Roster};
use farcall_proto::{WorkerId, decode, limits, negotiate};

fn roster(size: Option<u32>) -> Roster {
    let card = Card {
        id: WorkerId { rank: 0, incarnation: 0 },
        name: "w".into(),
        size,
        hostname: String::new(),
        host: String::new(),
        token: [0; 16],
        transports: Vec::new(),
        addresses: Vec::new(),
        channels: Vec::new(),
        devices: Vec::new(),
        device_maps: Default::default(),
        definitions: Default::default(),
        is_python: true,
        drops_abandoned_calls: false,
    };
    Roster::new(Arc::new(card), None)
}

fn check_members(roster: &Roster) {
    for id in roster.live() {
        let card = roster.by_rank(id.rank).expect("a live member holds its rank");
        assert_eq!(card.id, *id);
        assert_eq!(check_name(&card.name), Ok(()));
    }
}

fn meet(card: &Card, standing: Standing) {
    assert_eq!(
        negotiate::common(&card.transports, &card.channels),
        negotiate::common(&card.channels, &card.transports)
    );
    for size in [None, Some(2)] {
        let mut roster = roster(size);
        assert_eq!(roster.admit(card, standing) == Ok(true), roster.live().len() == 2);
        roster.form();
        check_members(&roster);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let secret = Secret::new(b"unknown to the fuzzer".to_vec());
    if let Some(preamble) = bytes.first_chunk::<PREAMBLE>()
        && let Ok(length) = step_length(preamble, limits::HANDSHAKE)
    {
        assert!(length as u64 <= limits::HANDSHAKE);
    }
    for sealed in [bytes, &step(&(Proof::default(), bytes))] {
        if let Ok((card, trusted)) = secret.unseal(sealed) {
            assert!(!trusted);
            assert_eq!(foreign_card(sealed).as_ref(), Some(&card));
            assert_eq!(secret.unseal(&secret.seal(&card)), Ok((card, true)));
        }
    }
    if let Ok((hello, challenge, response)) = decode::<(Hello, Challenge, Response)>(bytes, "steps") {
        assert_eq!(decode(&step(&hello)[PREAMBLE..], "hello").as_ref(), Ok(&hello));
        let transcript = Transcript::new(&secret, &[0; 16], &hello, &challenge.unwrap_or_default());
        assert!(!transcript.is_proven(&response));
        if let Purpose::Link(card, standing) = &hello.purpose {
            meet(card, *standing);
        }
    }
    if let Ok(verdict) = decode::<Verdict>(bytes, "verdict") {
        let target = WorkerId { rank: 0, incarnation: 0 };
        let hello = Hello { target, target_name: "w".into(), purpose: Purpose::Probe, is_long: false, nonce: [0; 16] };
        assert_eq!(Transcript::new(&secret, &[0; 16], &hello, &[0; 16]).judge(verdict), Err(Refusal::Unproven));
    }
    if let Ok(listing) = decode::<Listing>(bytes, "roster") {
        let mut roster = roster(Some(4));
        roster.adopt(listing);
        check_members(&roster);
    }
});
