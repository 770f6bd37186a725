//! What a peer can do to the memory that it shares.

use std::fs::File;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{MemfdFlags, memfd_create};

use super::ring::Memory;
use super::*;

const RING: u64 = Half::CAPACITY as u64;
/// Where the words of the first header lie.
const WRITTEN: u64 = 0;
const READ: u64 = 128;

fn ring() -> (File, Producer<Half>, Consumer<Half>) {
    let memory = Segment::create().unwrap();
    let segment = Segment::open(&memory).unwrap();
    (memory.into(), Producer::new(segment.half(0)), Consumer::new(segment.half(0)))
}

#[test]
fn a_corrupt_write_position_is_an_error() {
    for written in [RING + 11, 9, u64::MAX, 1 << 63] {
        let (memory, producer, consumer) = ring();
        producer.write(&[IoSlice::new(&[1; 10])], || ()).unwrap();
        assert_eq!(consumer.read(&mut [0; 10], || ()).unwrap(), 10);
        memory.write_all_at(&written.to_ne_bytes(), WRITTEN).unwrap();
        assert!(consumer.arm(), "nobody would look at {written}");
        assert_eq!(consumer.read(&mut [0; 10], || ()).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn a_corrupt_read_position_is_an_error() {
    for read in [RING + 1, u64::MAX, 1 << 63] {
        let (memory, producer, _) = ring();
        assert_eq!(producer.write(&[IoSlice::new(&vec![1; RING as usize])], || ()).unwrap() as u64, RING);
        memory.write_all_at(&read.to_ne_bytes(), READ).unwrap();
        assert!(producer.arm(), "nobody would look at {read}");
        assert_eq!(producer.write(&[IoSlice::new(&[1])], || ()).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn memory_that_could_shrink_or_is_short_is_refused() {
    let size = File::from(Segment::create().unwrap()).metadata().unwrap().len();
    for (size, seals) in [(size, rustix::fs::SealFlags::GROW), (size - 4096, rustix::fs::SealFlags::SHRINK)] {
        let memory = File::from(memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap());
        memory.set_len(size).unwrap();
        rustix::fs::fcntl_add_seals(&memory, seals).unwrap();
        assert_eq!(Segment::open(&memory).err().unwrap().kind(), ErrorKind::InvalidData);
    }
}

#[test]
fn dialing_a_listener_whose_queue_is_full_times_out() {
    let listener = Shm.listen().unwrap();
    net::listen(listener.fd(), 0).unwrap();
    for _ in 0..3 {
        let error = Shm.connect(&listener.address(), true, Duration::ZERO).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// `Half` asserts that each copy lies within its ring.
    #[test]
    fn no_header_causes_an_access_outside_the_ring(
        steps in prop::collection::vec((0..4u64, prop_oneof![0..3 * RING, any::<u64>()], 1..2 * RING as usize), 1..12),
    ) {
        let (memory, producer, consumer) = ring();
        let mut bytes = vec![0xff; 2 * RING as usize];
        for (word, value, length) in steps {
            memory.write_all_at(&value.to_ne_bytes(), 128 * word).unwrap();
            let read = consumer.read(&mut bytes[..length], || ());
            bytes.fill(0xff);
            for outcome in [read, producer.write(&[IoSlice::new(&bytes[..length])], || ())] {
                match outcome {
                    Ok(count) => prop_assert!(count <= length),
                    Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidData),
                }
            }
        }
        memory.read_exact_at(&mut bytes[..RING as usize], 4096 + RING).unwrap();
        prop_assert!(bytes[..RING as usize] == vec![0; RING as usize], "the other direction's ring was written");
    }
}
