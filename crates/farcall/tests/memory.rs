//! Calls whose values do not fit in memory. The allocator is the whole process's, so there is one test.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use farcall::backend::Native;
use farcall::{Error, Worker};
use serde::{Serialize, Serializer};
use tempfile::TempDir;

const ROOM: usize = 8 << 20;
const TOO_LARGE: usize = 2 * ROOM;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Refuses what would take the heap past `LIMIT`. The agent maps its large buffers, so they do not count.
struct Limited;

// SAFETY: all memory comes from the system's allocator, and goes back to it.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IN_USE.load(Relaxed) + layout.size() > LIMIT.load(Relaxed) {
            return std::ptr::null_mut();
        }
        IN_USE.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Limited = Limited;

/// A list of this many strings, which takes no memory until it is decoded.
struct Strings(usize, &'static str);

impl Serialize for Strings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(std::iter::repeat_n(self.1, self.0))
    }
}

/// The numbers below this one, each mapped to itself.
struct Pairs(u32);

impl Serialize for Pairs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map((0..self.0).map(|number| (number, number)))
    }
}

#[track_caller]
fn assert_no_memory<T>(outcome: Result<T, Error>, phrase: &str) {
    let error = outcome.err();
    assert!(matches!(&error, Some(Error::Memory(text)) if text.contains(phrase)), "{error:?}");
}

#[test]
fn a_value_that_does_not_fit_fails_only_its_own_call() {
    let text: &'static str = "x".repeat(TOO_LARGE).leak();
    let folder = TempDir::new().unwrap();
    let join = |rank: u32| {
        Worker::builder(format!("w{rank}"), rank)
            .world_size(2)
            .function("count", |_, (strings,): (Vec<String>,)| Ok(strings.len()))
            .function("count_pairs", |_, (pairs,): (HashMap<u64, u128>,)| Ok(pairs.len()))
            .function("strings", move |_, (count, size): (usize, usize)| Ok(Strings(count, &text[..size])))
            .function("complain", move |_, ()| -> Result<(), _> { Err(Box::new(Complaint(text))) })
            .join(Native::directory(folder.path()).listen("127.0.0.1"))
            .unwrap()
    };
    let (w0, w1) = thread::scope(|scope| {
        let second = scope.spawn(|| join(1));
        (join(0), second.join().unwrap())
    });
    // An empty string is one byte of a message, and 24 in a vector.
    let too_many = TOO_LARGE / size_of::<String>();
    LIMIT.store(IN_USE.load(Relaxed) + ROOM, Relaxed);

    assert_no_memory(w0.call::<usize>("w1", "count", (Strings(1, text),)), "cannot send the arguments");
    assert_no_memory(w0.call::<usize>("w1", "count", (Strings(too_many, ""),)), "w1 cannot take its arguments");
    assert_no_memory(w0.call::<usize>("w1", "count_pairs", (Pairs(200_000),)), "w1 cannot take its arguments");
    assert_no_memory(w0.call::<Vec<String>>("w1", "strings", (1, TOO_LARGE)), "w1 cannot send its result");
    assert_no_memory(w0.call::<Vec<String>>("w1", "strings", (too_many, 0)), "cannot decode the result");
    assert!(matches!(w0.call::<()>("w1", "complain", ()), Err(Error::Function(text)) if text.ends_with("x...")));
    assert_eq!(w0.call("w1", "count", (Strings(10_000, "fits"),)), Ok(10_000));

    LIMIT.store(usize::MAX, Relaxed);
    assert_eq!(w0.call("w1", "count", (Strings(too_many, ""),)), Ok(too_many));
    w0.stop();
    w1.stop();
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Complaint(&'static str);
