use farcall_proto::frame::{Assembler, Message, head, header};
use farcall_proto::{Violation, decode, limits};
use proptest::collection::vec;
use proptest::prelude::*;

/// Feeds `bytes` in reads of the sizes in `reads`, over and over.
fn assemble(
    mut bytes: &[u8],
    reads: &[usize],
    mut take: impl FnMut(usize) -> Option<Vec<u8>>,
) -> Result<Vec<Message<Vec<u8>>>, Violation> {
    let (mut assembler, mut messages, mut reads) = (Assembler::default(), Vec::new(), reads.iter().cycle());
    while !bytes.is_empty() {
        let target = assembler.target();
        assert!(!target.is_empty());
        let count = target.len().min(bytes.len()).min(*reads.next().unwrap());
        target[..count].copy_from_slice(bytes.split_off(..count).unwrap());
        messages.extend(assembler.advance(count, &mut take)?);
    }
    Ok(messages)
}

fn modest(length: usize) -> Option<Vec<u8>> {
    (length <= 1 << 20).then(|| vec![0; length])
}

fn frame(stream: u32, bytes: &[u8]) -> Vec<u8> {
    [&header(bytes.len(), stream), bytes].concat()
}

fn part() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![vec(any::<u8>(), 0..3), vec(any::<u8>(), 0..200)]
}

fn words(low: u64, high: u64) -> [u8; 8] {
    (high << 32 | low).to_le_bytes()
}

/// What was refused, and the buffers that were asked for first.
fn refusal(bytes: &[u8]) -> (&'static str, Vec<usize>) {
    let mut asked = Vec::new();
    let take = |length| {
        asked.push(length);
        modest(length)
    };
    match assemble(bytes, &[usize::MAX], take) {
        Err(Violation::Limit { what, .. } | Violation::Malformed(what)) => (what, asked),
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
        let received = assemble(&wire, &reads, modest)?;
        prop_assert_eq!(received.len(), sent.len());
        for (message, index) in received.iter().zip(order) {
            prop_assert_eq!(&decode::<Vec<u8>>(message.envelope(), "envelope")?, &sent[index].0);
            prop_assert_eq!(message.parts.as_slice(), &sent[index].1);
            prop_assert_eq!(message.size, encoded[index].len() as u64);
        }
    }

    #[test]
    fn garbage_has_the_same_outcome_however_it_is_read(
        frames in vec((0..3u32, vec(prop_oneof![12 => Just(0u8), 2 => 0..9u8, 1 => any::<u8>()], 1..20)), 0..12),
        tail in vec(any::<u8>(), 0..20),
        reads in vec(1..20usize, 1..8),
    ) {
        let wire: Vec<u8> = frames.iter().flat_map(|(stream, bytes)| frame(*stream, bytes)).chain(tail).collect();
        let outcome = |reads| format!("{:?}", assemble(&wire, reads, modest));
        prop_assert_eq!(outcome(&reads), outcome(&[usize::MAX]));
    }

    #[test]
    fn a_length_past_its_limit_is_refused_before_memory_is_taken(excess in prop_oneof![Just(1), 1..1u64 << 31]) {
        prop_assert_eq!(refusal(&words(limits::FRAME as u64 + excess, 0)), ("a frame size", vec![]));
        prop_assert_eq!(refusal(&frame(0, &words(limits::ENVELOPE + excess, 0))), ("an envelope size", vec![]));
        prop_assert_eq!(refusal(&frame(0, &words(0, limits::PARTS + excess))), ("a part count", vec![]));
        for parts in [[limits::MESSAGE - 24, excess], [excess, excess.wrapping_neg()]] {
            prop_assert_eq!(refusal(&frame(0, &head(&(), parts.into_iter()))), ("a message size", vec![16]));
        }
    }
}

#[test]
fn one_open_message_too_many_is_refused() {
    let opened = |count: usize| (0..count as u32).flat_map(|stream| frame(stream, &[0])).collect::<Vec<u8>>();
    assert!(assemble(&opened(limits::OPEN_MESSAGES), &[9], modest).is_ok());
    assert_eq!(refusal(&opened(limits::OPEN_MESSAGES + 1)).0, "a count of open messages");
}

#[test]
fn a_frame_that_is_empty_or_outruns_its_message_is_refused() {
    assert_eq!(refusal(&words(0, 0)).0, "frame: it is empty");
    assert_eq!(refusal(&frame(0, &[0; 9])).0, "frame: it runs past its message");
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    let wire = frame(0, &head(&(), [1 << 30].into_iter()));
    assert_eq!(assemble(&wire, &[9], modest).err(), Some(Violation::Memory(1 << 30)));
}
