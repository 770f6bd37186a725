//! Whole groups, with all their workers in this process.

mod abandoning;
mod asynchronous;
mod calls;
mod errors;
mod groups;
mod leaving;
mod manners;
mod references;
mod sharing;
mod stores;
mod streams;
mod tensors;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use farcall::backend::Native;
use farcall::{Builder, RRef, Worker};
use tempfile::TempDir;

/// Tells a hang from a return.
const DEADLINE: Duration = Duration::from_secs(30);
const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

fn backend(folder: &TempDir) -> Native {
    Native::directory(folder.path()).listen("127.0.0.1").start_timeout(DEADLINE)
}

fn builder(rank: u32) -> Builder {
    Worker::builder(format!("w{rank}"), rank).timeout(DEADLINE)
}

/// Runs `each` for every item at once.
fn together<I: Send, T: Send>(items: impl IntoIterator<Item = I>, each: impl Fn(I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| each(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Forms a group of fixed size.
fn group<const N: usize>(transport: &str, set_up: impl Fn(Builder) -> Builder + Sync) -> [Worker; N] {
    let folder = TempDir::new().unwrap();
    let join = |rank| set_up(builder(rank).world_size(N as u32)).join(backend(&folder).transports([transport]));
    together(0..N as u32, |rank| join(rank).unwrap()).try_into().unwrap()
}

/// Runs `test` on a group of each kind, over each transport. It is left to end the workers.
fn in_both_kinds<const N: usize>(set_up: impl Fn(Builder) -> Builder + Sync, test: impl Fn(&[Worker; N])) {
    for transport in TRANSPORTS {
        let folder = TempDir::new().unwrap();
        let join = |rank| set_up(builder(rank as u32)).join(backend(&folder).transports([transport])).unwrap();
        for workers in [std::array::from_fn(join), group(transport, &set_up)] {
            until(|| workers.iter().all(|worker| worker.members().len() == N));
            test(&workers);
            workers.iter().for_each(Worker::stop);
        }
    }
}

/// Offers `marker`, for [`await_delivery`].
fn with_marker(builder: Builder) -> Builder {
    builder.function("marker", |_, ()| Ok(()))
}

/// A value on `to` that has been made.
fn marker(from: &Worker, to: &str) -> RRef<()> {
    let marker = from.remote(to, "marker", ()).unwrap();
    from.fetch(&marker).unwrap();
    marker
}

/// Waits until the marker's owner has all that `from` has sent it. A fetch needs none of the functions' threads.
fn await_delivery(from: &Worker, marker: &RRef<()>) {
    together([()], |()| from.fetch(marker).unwrap());
}

/// Counts calls, or the drops of its [`Token`]s.
#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

struct Token(Counter);

impl Counter {
    fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    fn take(&self) -> usize {
        self.0.swap(0, SeqCst)
    }

    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    fn token(&self) -> Token {
        Token(self.clone())
    }

    /// Offers `count`, which adds one.
    fn offer(&self, builder: Builder) -> Builder {
        let counter = self.clone();
        builder.function("count", move |_, ()| {
            counter.add();
            Ok(())
        })
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.add();
    }
}

/// Runs `test` on a new group over each transport. The group must then shut down cleanly.
fn in_groups<const N: usize>(set_up: impl Fn(Builder) -> Builder + Sync, test: impl Fn(&[Worker; N])) {
    for transport in TRANSPORTS {
        let workers = group(transport, &set_up);
        test(&workers);
        together(&workers, |worker| worker.shutdown_within(DEADLINE).unwrap());
    }
}

#[track_caller]
fn until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < DEADLINE, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Holds each function that passes through it until the test lets one go.
#[derive(Clone, Default)]
struct Turnstile(Arc<(Mutex<[usize; 2]>, Condvar)>);

impl Turnstile {
    fn pass(&self) {
        let mut counts = self.0.0.lock().unwrap();
        counts[0] += 1;
        let place = counts[0];
        drop(self.0.1.wait_timeout_while(counts, 2 * DEADLINE, |[_, let_go]| *let_go < place));
    }

    /// Waits until a function is held.
    fn await_arrival(&self) {
        until(|| matches!(*self.0.0.lock().unwrap(), [come, let_go] if come > let_go));
    }

    fn let_go(&self) {
        self.0.0.lock().unwrap()[1] += 1;
        self.0.1.notify_all();
    }

    /// Offers `stall`, which passes through this and returns 7.
    fn offer(&self, builder: Builder) -> Builder {
        let turnstile = self.clone();
        builder.function("stall", move |_, ()| {
            turnstile.pass();
            Ok(7)
        })
    }
}

/// Asserts that an outcome is this variant of `Error`, with each phrase in its text.
macro_rules! assert_fails {
    ($outcome:expr, $variant:ident $(, $phrase:expr)*) => {
        match $outcome {
            Err(error @ farcall::Error::$variant { .. }) => {
                let missing = [$($phrase),*].into_iter().find(|phrase: &&str| !error.to_string().contains(phrase));
                assert_eq!(missing, None, "in {error:?}");
            }
            other => panic!("expected {}, but got {other:?}", stringify!($variant)),
        }
    };
}
use assert_fails;
