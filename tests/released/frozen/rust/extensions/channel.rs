use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farcall::channel::{Arrival, Block, Buffer, Channel, Part, Plugin, Pool, Route, Shipment};
use farcall::ndarray::Array1;
use farcall::{Builder, Error, Tensor, Worker};
use tempfile::TempDir;

use crate::{DEADLINE, ELEMENTS, both, builder, exercise, native};

const CHUNK: usize = 100_000;
/// A block of this size cannot be sent, and one a byte larger cannot be received.
const CURSED: u64 = 13;

/// Sends a mask, and then the masked block in chunks, so the bytes on the link are not the tensor's.
#[derive(Clone, Default)]
struct Masking {
    priority: i32,
    received: Arc<AtomicUsize>,
}

impl Plugin for Masking {
    fn name(&self) -> &str {
        "masking"
    }

    fn priority(&self) -> i32 {
        self.priority
    }
}

impl Channel for Masking {
    fn serves(&self, source: &str, target: &str) -> bool {
        (source, target) == ("cpu", "cpu")
    }

    fn send<'a>(&self, block: Block<'a>, route: &Route, _: &Pool) -> io::Result<Shipment<'a>> {
        let (Block::Host(block), false) = (block, route.size == CURSED) else {
            return Err(io::Error::other("it will not go"));
        };
        let mask = 0x5a;
        let chunks = (0..route.size).step_by(CHUNK).map(move |from| {
            let mut chunk = vec![0; CHUNK];
            let count = block.read_at(from, &mut chunk);
            Ok(Part::owned(chunk[..count].iter().map(|byte| byte ^ mask).collect::<Vec<u8>>()))
        });
        Ok(Shipment { first: Part::owned([mask]), rest: Some(Box::new(chunks)) })
    }

    fn receive(
        &self,
        first: Buffer,
        rest: &mut (dyn Iterator<Item = io::Result<Buffer>> + Send),
        route: &Route,
        pool: &Pool,
    ) -> io::Result<Arrival> {
        let (&[mask], false) = (&*first, route.size == CURSED + 1) else {
            return Err(io::Error::other("it will not come"));
        };
        let mut bytes = Vec::new();
        for chunk in rest {
            bytes.extend(chunk?.iter().map(|byte| byte ^ mask));
        }
        self.received.fetch_add(bytes.len(), Relaxed);
        Ok(Arrival::Host(pool.copy(&bytes).ok_or(io::ErrorKind::OutOfMemory)?))
    }
}

fn group(transport: &str, set_up: impl Fn(Builder, u32) -> Builder + Sync) -> [Worker; 2] {
    let folder = TempDir::new().unwrap();
    both(|rank| set_up(builder(rank), rank).join(native(&folder).transports([transport])))
}

/// Exercises a group, and gives the bytes that the channel delivered.
fn carried(transport: &str, priority: i32, set_up: fn(Builder, u32, Masking) -> Builder) -> usize {
    let channel = Masking { priority, ..Masking::default() };
    exercise(&group(transport, |builder, rank| set_up(builder, rank, channel.clone())));
    channel.received.load(Relaxed)
}

#[test]
fn another_channel_wins_by_priority_and_carries_the_bytes() {
    for transport in ["shm", "tcp"] {
        assert_eq!(carried(transport, 10, |builder, _, channel| builder.channel(channel)), 4 * 4 * ELEMENTS);
    }
}

#[test]
fn a_channel_of_lower_priority_is_used_only_when_chosen() {
    assert_eq!(carried("shm", -10, |builder, _, channel| builder.channel(channel)), 0);
    let chosen = |builder: Builder, _, channel| builder.channel(channel).channels(["masking", "basic"]);
    assert_eq!(carried("shm", -10, chosen), 4 * 4 * ELEMENTS);
}

#[test]
fn a_channel_that_only_one_side_has_is_passed_over() {
    assert_eq!(
        carried("shm", 10, |builder, rank, channel| if rank == 0 { builder.channel(channel) } else { builder }),
        0
    );
}

#[test]
fn a_channels_error_fails_only_its_call() {
    let workers = group("shm", |builder, _| builder.channel(Masking { priority: 10, ..Masking::default() }));
    let echo = |size| workers[0].call::<Tensor>("w1", "echo", (Tensor::from(Array1::<u8>::ones(size as usize)),));
    assert!(matches!(echo(CURSED), Err(Error::Value(text)) if text.contains("will not go")));
    assert!(matches!(echo(CURSED + 1), Err(Error::Arguments(text)) if text.contains("will not come")));
    assert_eq!(echo(CURSED + 2).unwrap().view::<u8>().unwrap().sum(), 15);
    both(|rank| workers[rank as usize].shutdown_within(DEADLINE));
}
