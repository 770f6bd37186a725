//! The contract of a channel for host memory. A new one joins with a line at the end of the file.

use std::io;

use farcall_link::channel::{Arrival, Basic, Block, Channel, Route, Shipment};
use farcall_link::{Buffer, Part, Plugin, Pool};
use farcall_proto::layout::Runs;
use farcall_proto::tensor::Device;

use crate::pattern;

/// Sends a block after its message, in chunks. It is registered under the name that it holds.
pub struct Chunked(pub &'static str);

const CHUNK: usize = 10_000;

impl Plugin for Chunked {
    fn name(&self) -> &str {
        self.0
    }

    fn priority(&self) -> i32 {
        10
    }
}

impl Channel for Chunked {
    fn serves(&self, source: &str, target: &str) -> bool {
        (source, target) == ("cpu", "cpu")
    }

    fn send<'a>(&self, block: Block<'a>, route: &Route, pool: &Pool) -> io::Result<Shipment<'a>> {
        let Block::Host(part) = block else { return Err(io::Error::other("not host memory")) };
        let (size, pool) = (route.size, pool.clone());
        let chunks = (0..size).step_by(CHUNK).map(move |from| {
            let mut chunk = pool.take(CHUNK.min((size - from) as usize)).ok_or(io::ErrorKind::OutOfMemory)?;
            part.read_at(from, &mut chunk);
            Ok(Part::owned(chunk))
        });
        Ok(Shipment { first: Part::default(), rest: Some(Box::new(chunks)) })
    }

    fn receive(
        &self,
        _: Buffer,
        rest: &mut (dyn Iterator<Item = io::Result<Buffer>> + Send),
        route: &Route,
        pool: &Pool,
    ) -> io::Result<Arrival> {
        let mut block = pool.take(route.size as usize).ok_or(io::ErrorKind::OutOfMemory)?;
        for place in block.chunks_mut(CHUNK) {
            let chunk = rest.next().transpose()?.filter(|chunk| chunk.size() == place.len());
            place.copy_from_slice(&chunk.ok_or(io::ErrorKind::InvalidData)?);
        }
        Ok(Arrival::Host(block))
    }
}

fn route(size: u64) -> Route {
    Route { source: Device::CPU, target: Device::CPU, size }
}

/// What crosses the link for `part`: the first piece, then the chunks.
fn ship(channel: &dyn Channel, part: Part<'_>) -> Vec<Buffer> {
    let (route, pool) = (route(part.size()), Pool::default());
    let Shipment { first, rest } = channel.send(Block::Host(part), &route, &pool).unwrap();
    let pieces = [first].into_iter().chain(rest.into_iter().flatten().map(Result::unwrap));
    let pieces: Vec<Buffer> = pieces.map(|piece| piece.to_buffer(&pool).unwrap()).collect();
    assert!(pieces[1..].iter().map(|chunk| chunk.size() as u64).sum::<u64>() <= route.size + (64 << 10));
    pieces
}

fn land(
    channel: &dyn Channel,
    pieces: impl IntoIterator<Item = io::Result<Buffer>>,
    size: usize,
) -> io::Result<Buffer> {
    let (mut pieces, pool) = (Vec::from_iter(pieces).into_iter(), Pool::default());
    let arrival = channel.receive(pieces.next().unwrap()?, &mut pieces, &route(size as u64), &pool)?;
    pool.close();
    let Arrival::Host(block) = arrival else { panic!("host memory arrived as foreign") };
    Ok(block)
}

mod contract {
    use super::*;

    pub fn it_serves_the_cpu_and_no_unknown_device(channel: &dyn Channel) {
        assert!(channel.serves("cpu", "cpu") && !channel.serves("cpu", "abacus") && !channel.serves("abacus", "cpu"));
    }

    pub fn blocks_arrive_whole_and_aligned_and_outlive_their_source(channel: &dyn Channel) {
        for size in [0, 1, 513, CHUNK, CHUNK + 1, 3 << 20] {
            let pieces = ship(channel, pattern(size, 1).as_slice().into());
            let block = land(channel, pieces.into_iter().map(Ok), size).unwrap();
            assert!(*block == pattern(size, 1) && (block.as_raw() as usize).is_multiple_of(16), "{size}");
        }
    }

    pub fn a_strided_block_arrives_packed(channel: &dyn Channel) {
        let memory = pattern(100 * 1000, 2);
        let runs = Runs { length: 12, steps: [(30, 32), (100, 1000)].into() };
        let rows = memory.chunks(1000).flat_map(|row| row.chunks(32).take(30));
        let packed: Vec<u8> = rows.flat_map(|run| &run[..12]).copied().collect();
        // SAFETY: the runs lie within `memory`, which outlives the shipment.
        let pieces = ship(channel, unsafe { Part::from_raw(memory.as_ptr(), runs) });
        assert!(*land(channel, pieces.into_iter().map(Ok), packed.len()).unwrap() == packed);
    }

    pub fn blocks_may_be_collected_in_any_order_or_never(channel: &dyn Channel) {
        let shipments = [0, 1, 2].map(|salt| (salt, ship(channel, Part::owned(pattern(25_000, salt)))));
        for (salt, pieces) in shipments.into_iter().skip(1).rev() {
            assert!(*land(channel, pieces.into_iter().map(Ok), 25_000).unwrap() == pattern(25_000, salt));
        }
    }

    pub fn memory_that_it_does_not_understand_is_an_error(channel: &dyn Channel) {
        assert!(channel.send(Block::Foreign(Box::new(())), &route(8), &Pool::default()).is_err());
    }

    /// The agent refuses a block of the wrong size.
    pub fn a_damaged_shipment_never_passes_for_the_block(channel: &dyn Channel) {
        let pool = Pool::default();
        for last in [pool.take(3).ok_or(io::ErrorKind::OutOfMemory.into()), Err(io::ErrorKind::TimedOut.into())] {
            let mut pieces = ship(channel, Part::owned(pattern(25_000, 3)));
            pieces.pop();
            let landed = land(channel, pieces.into_iter().map(Ok).chain([last]), 25_000);
            assert!(!landed.is_ok_and(|block| block.size() == 25_000));
        }
    }
}

macro_rules! suite {
    ($name:ident, $channel:expr) => {
        suite!($name, $channel,
            it_serves_the_cpu_and_no_unknown_device
            blocks_arrive_whole_and_aligned_and_outlive_their_source
            a_strided_block_arrives_packed
            blocks_may_be_collected_in_any_order_or_never
            memory_that_it_does_not_understand_is_an_error
            a_damaged_shipment_never_passes_for_the_block
        );
    };
    ($name:ident, $channel:expr, $($test:ident)*) => {
        mod $name {
            use super::*;
            $(#[test] fn $test() { contract::$test(&$channel) })*
        }
    };
}

suite!(basic, Basic);
suite!(chunked, Chunked("chunked"));
