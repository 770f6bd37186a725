//! A descriptor that passes validation is safe to make a tensor of, by arithmetic that cannot overflow.

#![no_main]

use farcall_proto::tensor::Descriptor;
use farcall_proto::{decode, encode, limits};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok((block_size, tensor)) = decode::<(u64, Descriptor)>(bytes, "descriptor") else { return };
    assert_eq!(decode(&encode(&tensor), "descriptor").as_ref(), Ok(&tensor));
    if tensor.validate(block_size).is_err() {
        return;
    }
    let Descriptor { dtype, shape, strides, offset, .. } = tensor;
    assert!(shape.len() == strides.len() && shape.len() as u64 <= limits::DIMENSIONS);
    assert!(shape.iter().chain(&strides).chain([&offset]).all(|&number| i64::try_from(number).is_ok()));
    assert!(offset <= block_size && offset % dtype.size() == 0);
    if !shape.contains(&0) {
        let last: u128 = shape.iter().zip(&strides).map(|(&n, &stride)| u128::from(n - 1) * u128::from(stride)).sum();
        assert!(u128::from(offset) + (last + 1) * u128::from(dtype.size()) <= block_size.into());
        assert!(shape.iter().try_fold(1i64, |count, &extent| count.checked_mul(extent as i64)).is_some());
    }
});
