//! Copies that are larger than the processor's caches.
//!
//! On an AMD EPYC, 256 MiB in pieces of 4 MiB take `memcpy` 26 ms, stores that bypass the cache 17, and two threads
//! of those 10.

use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, thread};

/// A thread copies so many bytes at a time. Up to this much, the calling thread copies all, through the cache.
pub(crate) const SLICE: usize = 8 << 20;
/// A few threads use up the bandwidth of memory.
const MOST_THREADS: usize = 8;

/// One stretch of bytes to copy.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// The address to copy to.
    pub target: usize,
    /// The address to copy from.
    pub source: usize,
    /// How many bytes.
    pub length: usize,
}

/// Copies each stretch, in any order.
///
/// # Safety
///
/// Each target must be writable, and each source readable and apart from every target.
pub unsafe fn copy_all(stretches: &[Stretch]) {
    let total: usize = stretches.iter().map(|stretch| stretch.length).sum();
    let cut = |&Stretch { target, source, length }| {
        let part = move |at| Stretch { target: target + at, source: source + at, length: SLICE.min(length - at) };
        (0..length).step_by(SLICE).map(part)
    };
    let parts: Vec<Stretch> = stretches.iter().flat_map(cut).collect();
    let copy = |index: usize| {
        let Stretch { target, source, length } = parts[index];
        let (target, source) = (ptr::with_exposed_provenance_mut(target), ptr::with_exposed_provenance(source));
        // SAFETY: the caller vouches for both.
        unsafe { if total > SLICE { stream(target, source, length) } else { target.copy_from(source, length) } };
        Ok(())
    };
    let Ok::<(), std::convert::Infallible>(()) = spread(parts.len(), total, copy);
}

/// Does `work` for each index below `count`, on as many threads as suit `bytes` of copying and can be had.
pub(crate) fn spread<E: Send>(
    count: usize,
    bytes: usize,
    work: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if bytes <= SLICE {
        return (0..count).try_for_each(work);
    }
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let (threads, next) = (cores.min(MOST_THREADS).min(bytes.div_ceil(SLICE)), AtomicUsize::new(0));
    let indices = || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|index| *index < count);
    let run = || indices().try_for_each(&work);
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().name("farcall-copy".into()).spawn_scoped(scope, run).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        let own = run();
        helpers.into_iter().map(|helper| helper.join().expect("copying does not panic")).fold(own, Result::and)
    })
}

/// Copies without reading the target into the cache first.
///
/// # Safety
///
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn stream(target: *mut u8, source: *const u8, length: usize) {
    #[cfg(target_arch = "x86_64")]
    if length >= 4096 && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the caller vouches for the rest.
        return unsafe { stream_by_avx(target, source, length) };
    }
    // SAFETY: as the caller's.
    unsafe { ptr::copy_nonoverlapping(source, target, length) }
}

/// `length` must be at least a cache line.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_by_avx(target: *mut u8, source: *const u8, length: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;
    let start = target.align_offset(LINE);
    let end = length - (length - start) % LINE;
    // SAFETY: each access lies within `length`, each streaming store is aligned, and the fence orders those stores
    // before whatever this thread does next.
    unsafe {
        ptr::copy_nonoverlapping(source, target, start);
        for line in (start..end).step_by(LINE) {
            for at in [line, line + LINE / 2] {
                _mm256_stream_si256(target.add(at).cast(), _mm256_loadu_si256(source.add(at).cast()));
            }
        }
        _mm_sfence();
        ptr::copy_nonoverlapping(source.add(end), target.add(end), length - end);
    }
}
