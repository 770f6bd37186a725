//! Reuse of memory, and its limits.

use farcall_link::Pool;

use crate::pattern;

const MIB: usize = 1 << 20;

#[test]
fn buffers_have_their_length_are_aligned_and_do_not_overlap() {
    let pool = Pool::default();
    let lengths = [0, 1, 512, 513, 4096, 65_535, 65_536, 65_537, 2 * MIB + 1];
    for round in 0..2 {
        let buffers = lengths.map(|length| pool.copy(&pattern(length, length + round)).unwrap());
        for (buffer, length) in buffers.iter().zip(lengths) {
            assert!(buffer.size() == length && **buffer == pattern(length, length + round));
            assert_eq!(buffer.as_raw() as usize % 16, 0);
        }
    }
}

#[test]
fn a_large_buffer_of_any_length_starts_on_a_huge_page() {
    let buffers =
        [2 * MIB, 2 * MIB + 1, 3 * MIB, 7 * MIB - 1].map(|length| Pool::default().copy(&pattern(length, 0)).unwrap());
    assert_eq!(buffers.map(|buffer| buffer.as_raw().addr() % (2 * MIB)), [0; 4]);
}

#[test]
fn memory_is_reused_for_a_similar_length() {
    let pool = Pool::default();
    drop(pool.copy(&pattern(MIB, 1)));
    assert_eq!(pool.cached(), MIB);
    let _larger = pool.take(MIB + 1).unwrap();
    assert_eq!(pool.cached(), MIB);
    let reused = pool.take(MIB - 100).unwrap();
    assert!(pool.cached() == 0 && *reused == pattern(MIB - 100, 1));
}

#[test]
fn rounding_wastes_at_most_a_sixteenth() {
    for length in [513, 1025, 70_000, MIB + 1, 3 * MIB - 1] {
        let pool = Pool::default();
        drop(pool.take(length));
        assert!((length..=length + length / 16).contains(&pool.cached()), "{length}");
    }
}

#[test]
fn no_more_than_the_cap_is_kept() {
    let pool = Pool::default();
    // Untouched pages cost nothing.
    drop([(); 9].map(|()| pool.take(256 * MIB).unwrap()));
    assert_eq!(pool.cached(), 2048 * MIB);
}

#[test]
fn trimming_frees_only_what_went_unused_since_the_last_trim() {
    let pool = Pool::default();
    drop([(); 3].map(|()| pool.take(MIB)));
    pool.trim();
    assert_eq!(pool.cached(), 3 * MIB);
    drop(pool.take(MIB));
    pool.trim();
    assert_eq!(pool.cached(), MIB);
    pool.trim();
    assert_eq!(pool.cached(), 0);
}

#[test]
fn a_closed_pool_keeps_nothing_and_its_buffers_live_on() {
    let pool = Pool::default();
    let (kept, returned) = (pool.copy(&pattern(MIB, 2)).unwrap(), pool.take(MIB));
    drop(pool.take(MIB));
    pool.close();
    drop((returned, pool.take(MIB).unwrap()));
    assert_eq!(pool.cached(), 0);
    drop(pool);
    assert!(*kept == pattern(MIB, 2));
}

#[test]
fn an_impossible_length_gives_nothing() {
    for length in [usize::MAX, usize::MAX / 2, 1 << 60] {
        assert!(Pool::default().take(length).is_none());
    }
}
