use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::time::Duration;

use farcall::channel::{
    Arrival, Block, Outcome, Pair, Parcel, PeerChannel, Plugin, Pool, Receiver, Sender, wait_until,
};
use farcall::ndarray::Array1;
use farcall::{Builder, Error, Tensor, Worker};
use tempfile::TempDir;

use crate::{DEADLINE, both, builder, exercise, native};

/// A block of this size is left to the next channel, and one a byte larger waits for a device that never answers.
const DECLINED: usize = 13;

/// Stands for memory that both workers can reach: a block lies here until it is settled.
#[derive(Default)]
struct Shelf {
    blocks: Mutex<BTreeMap<u64, Vec<u8>>>,
    numbers: AtomicU64,
    events: Mutex<Vec<String>>,
    changed: Condvar,
}

impl Shelf {
    fn note(&self, event: String) {
        self.events.lock().unwrap().push(event);
        self.changed.notify_all();
    }

    fn count(&self, event: &str) -> usize {
        self.events.lock().unwrap().iter().filter(|other| *other == event).count()
    }

    fn wait_for(&self, event: &str) {
        let is_missing = |events: &mut Vec<String>| !events.iter().any(|other| other == event);
        let (events, waited) =
            self.changed.wait_timeout_while(self.events.lock().unwrap(), DEADLINE, is_missing).unwrap();
        assert!(!waited.timed_out(), "{event:?} is not among {events:?}");
    }
}

struct Shelving {
    shelf: Arc<Shelf>,
    refuses: bool,
}

impl Plugin for Shelving {
    fn name(&self) -> &str {
        "shelving"
    }

    fn priority(&self) -> i32 {
        1
    }
}

impl PeerChannel for Shelving {
    fn serves(&self, source: &str, target: &str) -> bool {
        (source, target) == ("cpu", "cpu")
    }

    fn open_sender(&self, pair: Pair) -> io::Result<(Box<dyn Sender>, Parcel)> {
        let greeting = Parcel::new(pair.peer.clone().into_bytes());
        Ok((Box::new(End { shelf: self.shelf.clone(), role: "sender to", pair }), greeting))
    }

    fn open_receiver(&self, pair: Pair, greeting: &[u8]) -> io::Result<Box<dyn Receiver>> {
        if self.refuses {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.shelf.note(format!("{} greets {}", pair.peer, String::from_utf8_lossy(greeting)));
        Ok(Box::new(End { shelf: self.shelf.clone(), role: "receiver from", pair }))
    }
}

struct End {
    shelf: Arc<Shelf>,
    role: &'static str,
    pair: Pair,
}

impl Sender for End {
    fn send(&self, block: &Block<'_>, size: u64, _: &Pool) -> io::Result<Option<Parcel>> {
        let Block::Host(block) = block else { return Err(io::Error::other("not host memory")) };
        let mut bytes = vec![0; size as usize];
        if bytes.len() == DECLINED {
            self.pair.tell(Parcel::new(b"one goes another way".into()));
            return Ok(None);
        }
        wait_until(|| Ok(bytes.len() != DECLINED + 1))?;
        block.read_at(0, &mut bytes);
        let (shelf, number) = (self.shelf.clone(), self.shelf.numbers.fetch_add(1, Relaxed));
        shelf.blocks.lock().unwrap().insert(number, bytes);
        Ok(Some(Parcel::with_settlement(number.to_le_bytes().into(), move |outcome: Outcome| {
            shelf.blocks.lock().unwrap().remove(&number).unwrap();
            shelf.note(format!("{outcome:?}"));
        })))
    }
}

impl Receiver for End {
    fn receive(&self, parcel: &[u8], _: u64, pool: &Pool) -> io::Result<Arrival> {
        let number = u64::from_le_bytes(parcel.try_into().map_err(io::Error::other)?);
        let blocks = self.shelf.blocks.lock().unwrap();
        let block = blocks.get(&number).ok_or(io::ErrorKind::NotFound)?;
        Ok(Arrival::Host(pool.copy(block).ok_or(io::ErrorKind::OutOfMemory)?))
    }

    fn hear(&self, parcel: &[u8]) -> io::Result<()> {
        self.shelf.note(format!("{} says {}", self.pair.peer, String::from_utf8_lossy(parcel)));
        Ok(())
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.shelf.note(format!("closed the {} {}", self.role, self.pair.peer));
    }
}

fn group(transport: &str, w1_refuses: bool, set_up: impl Fn(Builder) -> Builder + Sync) -> ([Worker; 2], Arc<Shelf>) {
    let (folder, shelf) = (TempDir::new().unwrap(), Arc::new(Shelf::default()));
    let workers = both(|rank| {
        let channel = Shelving { shelf: shelf.clone(), refuses: w1_refuses && rank == 1 };
        set_up(builder(rank)).peer_channel(channel).join(native(&folder).transports([transport]))
    });
    (workers, shelf)
}

fn ones(size: usize) -> (Tensor,) {
    (Tensor::from(Array1::<u8>::ones(size)),)
}

#[test]
fn each_end_opens_and_closes_once_and_each_block_is_consumed() {
    for transport in ["shm", "tcp"] {
        let (workers, shelf) = group(transport, false, |builder| builder);
        exercise(&workers);
        for (me, peer) in [("w0", "w1"), ("w1", "w0")] {
            assert_eq!(shelf.count(&format!("{peer} greets {me}")), 1);
            assert_eq!(shelf.count(&format!("closed the sender to {peer}")), 1);
            assert_eq!(shelf.count(&format!("closed the receiver from {peer}")), 1);
        }
        assert_eq!(shelf.count("Consumed"), 4);
    }
}

#[test]
fn a_pair_that_is_declined_goes_by_the_next_channel() {
    let (workers, shelf) = group("shm", true, |builder| builder);
    exercise(&workers);
    assert_eq!(*shelf.events.lock().unwrap(), ["closed the sender to w1"]);
}

#[test]
fn with_no_next_channel_the_error_names_the_one_that_declined() {
    let (workers, _) = group("shm", true, |builder| builder.channels(["shelving"]));
    let error = workers[0].call::<Tensor>("w1", "echo", ones(1)).unwrap_err().to_string();
    assert!(error.contains("no channel in common from cpu to cpu but shelving, which declined"), "{error}");
    both(|rank| workers[rank as usize].shutdown_within(DEADLINE));
}

#[test]
fn a_sender_can_pass_one_block_on_and_tell_its_receiver() {
    let (workers, shelf) = group("shm", false, |builder| builder);
    let back: Tensor = workers[0].call("w1", "echo", ones(DECLINED)).unwrap();
    assert_eq!(usize::from(back.view::<u8>().unwrap().sum()), DECLINED);
    shelf.wait_for("w0 says one goes another way");
    both(|rank| workers[rank as usize].shutdown_within(DEADLINE));
    assert_eq!(shelf.count("Consumed"), 0);
}

#[test]
fn a_wait_in_a_channel_ends_with_its_call() {
    let (workers, _) = group("shm", false, |builder| builder);
    workers[0].call::<Tensor>("w1", "echo", ones(1)).unwrap();
    let hasty = workers[0].with_timeout(Duration::from_millis(50));
    assert!(matches!(hasty.call::<Tensor>("w1", "echo", ones(DECLINED + 1)), Err(Error::Timeout(_))));
    exercise(&workers);
}

#[test]
fn the_block_of_a_queued_call_is_discarded_with_it_or_given_up_when_the_workers_part() {
    let (resume, resumed) = mpsc::channel::<()>();
    let resumed = Arc::new(Mutex::new(resumed));
    let (workers, shelf) = group("shm", false, |builder| {
        let resumed = resumed.clone();
        builder.threads(1).function("stall", move |_, (): ()| Ok(resumed.lock().unwrap().recv_timeout(DEADLINE)?))
    });
    let [w0, w1] = &workers;
    // A barrier takes no thread of w1's, and ends only once w1 has read all that was sent before it.
    let let_w1_read = || both(|rank| workers[rank as usize].barrier());
    let _stalled = w0.call_async::<()>("w1", "stall", ());
    assert!(w0.call_async::<Tensor>("w1", "echo", ones(1)).cancel());
    let_w1_read();
    resume.send(()).unwrap();
    shelf.wait_for("Discarded");

    let _stalled = w0.call_async::<()>("w1", "stall", ());
    let _queued = w0.call_async::<Tensor>("w1", "echo", ones(1));
    let_w1_read();
    // Were w1 the one to stop, it would refuse the call, and the block might be discarded in time.
    w0.stop();
    shelf.wait_for("closed the sender to w1");
    assert_eq!(shelf.count("PeerGone"), 1, "{:?}", shelf.events);
    w1.stop();
}
