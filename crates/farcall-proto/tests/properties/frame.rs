use std::cell::RefCell;

use farcall_proto::frame::{Assembler, Fate, HEADER, Header, Kind, Memory, Message, Target, head};
use farcall_proto::{Violation, decode, limits};
use proptest::collection::vec;
use proptest::prelude::*;

/// The longest buffer that [`Modest`] gives.
const MOST: usize = 32 << 10;

/// Memory that notes each length that it is asked for.
struct Modest<'a>(&'a RefCell<Vec<usize>>);

impl Memory for Modest<'_> {
    type Buffer = Vec<u8>;

    fn for_head(&mut self, length: usize) -> Option<Vec<u8>> {
        self.0.borrow_mut().push(length);
        (length <= MOST).then(|| vec![0; length])
    }

    fn for_part(&mut self, _: &[u8], _: usize, length: usize) -> Option<Vec<u8>> {
        self.for_head(length)
    }
}

type Outcome = Result<Vec<Message<Vec<u8>>>, Violation>;

/// Feeds `bytes` in reads of the sizes in `reads`, over and over. Also gives the lengths that were asked for.
fn feed(mut bytes: &[u8], reads: &[usize]) -> (Outcome, Vec<usize>) {
    let asked = RefCell::default();
    let (mut assembler, mut messages, mut reads) = (Assembler::new(Modest(&asked)), Vec::new(), reads.iter().cycle());
    while !bytes.is_empty() {
        let most = bytes.len().min(*reads.next().unwrap());
        let count = match assembler.target() {
            Target::Fill(target) => std::io::Read::read(&mut &bytes[..most], target).unwrap(),
            Target::Skip(length) => length.min(most),
            Target::Wait(_) => break,
        };
        assert!(count > 0);
        bytes = &bytes[count..];
        match assembler.advance(count) {
            Ok(message) => messages.extend(message),
            Err(violation) => return (Err(violation), asked.take()),
        }
    }
    (Ok(messages), asked.take())
}

fn assemble(bytes: &[u8], reads: &[usize]) -> Outcome {
    feed(bytes, reads).0
}

fn fates(bytes: &[u8]) -> Vec<(Fate, usize)> {
    assemble(bytes, &[999]).unwrap().iter().map(|message| (message.fate, message.parts.len())).collect()
}

fn frame_of(kind: Kind, stream: u32, bytes: &[u8]) -> Vec<u8> {
    [&Header { kind, length: bytes.len(), stream, read: 0 }.encode(), bytes].concat()
}

fn frame(stream: u32, bytes: &[u8]) -> Vec<u8> {
    frame_of(Kind::Data, stream, bytes)
}

/// A header that [`Header::encode`] may not be able to give.
fn raw_header(length: u64, kind: u8) -> [u8; HEADER] {
    u128::from(length | u64::from(kind) << 24).to_le_bytes()
}

/// A message with parts of these lengths, and no seal.
fn message(lengths: &[usize]) -> Vec<u8> {
    [head(&0u8, lengths.iter().map(|&length| length as u64)), vec![7; lengths.iter().sum()]].concat()
}

fn part() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![vec(any::<u8>(), 0..3), vec(any::<u8>(), 0..200)]
}

fn words(low: u64, high: u64) -> [u8; 8] {
    (high << 32 | low).to_le_bytes()
}

/// What breach was found, and the buffers that were asked for first.
fn refusal(bytes: &[u8]) -> (&'static str, Vec<usize>) {
    match feed(bytes, &[usize::MAX]) {
        (Err(Violation::Limit { what, .. } | Violation::Malformed(what)), asked) => (what, asked),
        other => panic!("not refused: {other:?}"),
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn messages_survive_any_interleaving_and_chunking(
        sent in vec((vec(any::<u8>(), 0..20), vec(part(), 0..5)), 1..12),
        reads in vec(1..100usize, 1..8),
        seed: u64,
    ) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let encoded: Vec<Vec<u8>> = sent
            .iter()
            .map(|(envelope, parts)| {
                [head(envelope, parts.iter().map(|part| part.len() as u64)), parts.concat()].concat()
            })
            .collect();
        // Three streams carry the messages, so each number is used again.
        let mut streams = vec![Vec::new(); 3];
        encoded.iter().enumerate().for_each(|(index, bytes)| streams[rng.usize(..3)].push((index, bytes.as_slice())));
        let (mut wire, mut order) = (Vec::new(), Vec::new());
        while order.len() < sent.len() {
            let stream = rng.usize(..3);
            let Some((index, rest)) = streams[stream].last_mut() else { continue };
            let length = rng.usize(1..=2 * rest.len()).min(rest.len());
            wire.extend(frame(stream as u32, rest.split_off(..length).unwrap()));
            if rest.is_empty() {
                order.push(*index);
                streams[stream].pop();
            }
        }
        let received = assemble(&wire, &reads)?;
        prop_assert_eq!(received.len(), sent.len());
        for (message, index) in received.iter().zip(order) {
            prop_assert_eq!(&decode::<Vec<u8>>(message.envelope(), "envelope")?, &sent[index].0);
            prop_assert_eq!(message.parts.as_slice(), &sent[index].1);
            prop_assert_eq!(message.size, encoded[index].len() as u64);
        }
    }

    #[test]
    fn garbage_has_the_same_outcome_however_it_is_read(
        frames in vec(
            (
                prop_oneof![8 => Just(Kind::Data), 1 => Just(Kind::Withdraw)],
                0..3u32,
                vec(prop_oneof![8 => Just(0u8), 2 => 0..9u8, 1 => any::<u8>()], 1..20),
            ),
            0..12,
        ),
        tail in vec(any::<u8>(), 0..20),
        reads in vec(1..20usize, 1..8),
    ) {
        let frames = frames.iter().flat_map(|(kind, stream, bytes)| frame_of(*kind, *stream, bytes));
        let wire: Vec<u8> = frames.chain(tail).collect();
        let outcome = |reads| format!("{:?}", assemble(&wire, reads));
        prop_assert_eq!(outcome(&reads), outcome(&[usize::MAX]));
    }

    #[test]
    fn a_length_past_its_limit_is_refused_before_memory_is_taken(excess in prop_oneof![Just(1), 1..1u64 << 23]) {
        prop_assert_eq!(refusal(&raw_header(limits::FRAME as u64 + excess, 0)), ("a frame size", vec![]));
        prop_assert_eq!(refusal(&frame(0, &words(limits::ENVELOPE + excess, 0))), ("an envelope size", vec![]));
        prop_assert_eq!(refusal(&frame(0, &words(1, limits::PARTS + excess))), ("a part count", vec![]));
        for parts in [[limits::MESSAGE - 25, excess], [excess, excess.wrapping_neg()]] {
            prop_assert_eq!(refusal(&frame(0, &head(&0u8, parts.into_iter()))), ("a message size", vec![17]));
        }
    }
}

#[test]
fn one_open_message_too_many_is_refused() {
    let opened = |count: usize| (0..count as u32).flat_map(|stream| frame(stream, &[0])).collect::<Vec<u8>>();
    assert!(assemble(&opened(limits::OPEN_MESSAGES), &[9]).is_ok());
    assert_eq!(refusal(&opened(limits::OPEN_MESSAGES + 1)).0, "a count of open messages");
}

#[test]
fn each_breach_of_the_format_is_named() {
    let bad_seal = [message(&[limits::SMALL as usize]), vec![2]].concat();
    let breaches = [
        (raw_header(0, 0).to_vec(), "frame: it is empty"),
        (raw_header(1, 1).to_vec(), "frame: an acknowledgement has bytes"),
        (raw_header(1, 3).to_vec(), "frame: its kind is unknown"),
        (frame(0, &words(0, 0)), "envelope: it is empty"),
        (frame(0, &[message(&[]), vec![0]].concat()), "frame: it runs past its message"),
        (frame(0, &bad_seal), "message: its seal is unknown"),
        (frame_of(Kind::Withdraw, 0, &[]), "frame: it withdraws a message before its head"),
        (frame_of(Kind::Withdraw, 0, &message(&[1])[..16]), "frame: it withdraws a message before its head"),
    ];
    for (wire, breach) in breaches {
        assert_eq!(refusal(&wire).0, breach);
    }
}

#[test]
fn a_message_with_no_memory_for_a_part_is_skipped_and_the_next_arrives() {
    let refused = [message(&[5, MOST + 1, 5]), vec![1]].concat();
    let wire =
        [frame(0, &refused[..100]), frame(1, &message(&[3])), frame(0, &refused[100..]), frame(0, &message(&[]))];
    assert_eq!(fates(&wire.concat()), [(Fate::Whole, 1), (Fate::Refused, 0), (Fate::Whole, 0)]);
}

#[test]
fn a_message_is_withdrawn_by_a_frame_or_by_its_seal() {
    let large = message(&[limits::SMALL as usize]);
    let sealed = |seal| frame(0, &[large.as_slice(), &[seal]].concat());
    let wire = [frame(0, &large[..100]), frame_of(Kind::Withdraw, 0, &[]), sealed(0), sealed(1)];
    assert_eq!(fates(&wire.concat()), [(Fate::Withdrawn, 0), (Fate::Withdrawn, 0), (Fate::Whole, 1)]);
}
