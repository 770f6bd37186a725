//! Each of farcall's extension traits, implemented from outside and carrying real calls.

mod backend;
mod channel;
mod codec;
mod peer_channel;
mod store;
mod transport;

use std::thread;
use std::time::Duration;

use farcall::backend::Native;
use farcall::codec::Codec;
use farcall::ndarray::Array1;
use farcall::{Builder, Error, RRef, Tensor, Worker};
use tempfile::TempDir;

/// Tells a hang from a return.
const DEADLINE: Duration = Duration::from_secs(30);
/// The elements in the tensor that `exercise` sends, which is larger than any frame or socket buffer.
const ELEMENTS: usize = 300_000;

fn native(folder: &TempDir) -> Native {
    Native::directory(folder.path()).listen("127.0.0.1").start_timeout(DEADLINE)
}

fn builder<C: Codec>(rank: u32) -> Builder<C> {
    Builder::new(format!("w{rank}"), rank)
        .world_size(2)
        .timeout(DEADLINE)
        .function("add", |_, (a, b): (i64, i64)| Ok(a + b))
        .function("echo", |_, (tensor,): (Tensor,)| Ok(tensor))
        .function("fetch", |context, (reference,): (RRef<i64>,)| Ok(context.worker().fetch(&reference)?))
}

/// Runs `each` for ranks 0 and 1 at once.
fn both<T: Send>(each: impl Fn(u32) -> Result<T, Error> + Sync) -> [T; 2] {
    thread::scope(|scope| {
        let other = scope.spawn(|| each(1));
        [each(0).unwrap(), other.join().unwrap().unwrap()]
    })
}

/// Makes calls, sends a tensor there and back twice, passes references, and shuts down.
fn exercise<C: Codec>(workers: &[Worker<C>; 2]) {
    let [w0, w1] = workers;
    assert_eq!(w0.call("w1", "add", (1, 2)), Ok(3));
    assert_eq!(w1.call("w0", "add", (3, 4)), Ok(7));
    assert!(matches!(w0.call::<i64>("w1", "add", ("one", 2)), Err(Error::Arguments(_))));

    let array = Array1::from_iter(0..ELEMENTS as i32).into_dyn();
    let tensor: Tensor = w0.call("w1", "echo", (Tensor::from(array.clone()),)).unwrap();
    let tensor: Tensor = pollster::block_on(w0.call_async("w1", "echo", (tensor,))).unwrap();
    assert!(tensor.view::<i32>().unwrap() == array);

    assert_eq!(w0.fetch(&w0.remote("w1", "add", (5, 6)).unwrap()), Ok(11));
    assert_eq!(w0.call("w1", "fetch", (w0.own(12i64).unwrap(),)), Ok(12));
    both(|rank| workers[rank as usize].barrier().and_then(|()| workers[rank as usize].shutdown_within(DEADLINE)));
}
