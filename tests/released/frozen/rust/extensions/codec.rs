use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farcall::codec::{Codec, MessagePack};
use farcall::{BoxError, Error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::{both, builder, exercise, native};

struct Json;

static LONGEST: AtomicUsize = AtomicUsize::new(0);

impl Codec for Json {
    fn encode<T: Serialize + ?Sized>(value: &T, bytes: &mut Vec<u8>) -> Result<(), BoxError> {
        Ok(serde_json::to_writer(bytes, value)?)
    }

    fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, BoxError> {
        LONGEST.fetch_max(bytes.len(), Relaxed);
        Ok(serde_json::from_slice(bytes)?)
    }
}

#[test]
fn another_codec_carries_values_while_tensors_go_around_it() {
    let folder = TempDir::new().unwrap();
    exercise(&both(|rank| builder::<Json>(rank).join(native(&folder))));
    assert!((1..100).contains(&LONGEST.load(Relaxed)));
}

#[test]
fn workers_with_different_codecs_get_errors() {
    let folder = TempDir::new().unwrap();
    let outcomes = both(|rank| {
        if rank == 0 {
            let worker = builder::<Json>(rank).join(native(&folder))?;
            let outcome = worker.call::<i64>(1, "add", (1, 2));
            worker.shutdown().map(|()| outcome)
        } else {
            let worker = builder::<MessagePack>(rank).join(native(&folder))?;
            let outcome = worker.call::<i64>(0, "add", (1, 2));
            worker.shutdown().map(|()| outcome)
        }
    });
    assert!(matches!(outcomes, [Err(Error::Arguments(_)), Err(Error::Arguments(_))]), "{outcomes:?}");
}
