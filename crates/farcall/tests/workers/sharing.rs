//! Shared values.

use std::collections::BTreeMap;

use farcall::ndarray::Array1;
use farcall::{Builder, RRef, Tensor};

use crate::{assert_fails, in_groups};

type Weights = (BTreeMap<String, Tensor>, RRef<u32>);

fn offer(builder: Builder) -> Builder {
    builder.function("publish", |context, (size,): (usize,)| {
        let tensors = BTreeMap::from([("w".to_owned(), Tensor::from(Array1::from_iter(0..size as i32)))]);
        Ok(context.worker().share(&(tensors, context.worker().own(7_u32)?))?)
    })
}

#[test]
fn each_reader_gets_the_snapshot_and_may_change_its_own() {
    in_groups(offer, |[owner, reader]| {
        for size in [8, 1 << 20] {
            let version: RRef<Weights> = reader.call("w0", "publish", (size,)).unwrap();
            let own: RRef<Weights> = owner.call("w0", "publish", (size,)).unwrap();
            let awaited = pollster::block_on(reader.fetch_async(&version));
            for read in [awaited, reader.fetch(&version), owner.fetch(&own), owner.fetch(&own)] {
                let (mut tensors, _) = read.unwrap();
                let mut elements = tensors.get_mut("w").unwrap().view_mut::<i32>().unwrap();
                assert!(elements.iter().copied().eq(0..size));
                elements.fill(-1);
            }
            assert_eq!(reader.fetch(&reader.fetch(&version).unwrap().1).unwrap(), 7);
            assert_fails!(own.local(), Value, "Use fetch");
        }
    });
}
