use farcall_proto::envelope::Contents;
use farcall_proto::tensor::{DataType, Descriptor};
use farcall_proto::{decode, encode, limits};
use proptest::collection::vec;
use proptest::prelude::*;

fn descriptor(bits: u8, dims: &[(u64, u64)], offset: u64) -> Descriptor {
    let (shape, strides) = dims.iter().copied().unzip();
    Descriptor { dtype: DataType { code: 0, bits, lanes: 1 }, shape, strides, block: 0, offset, requires_grad: false }
}

/// The distance of each element from the first, in elements and in row-major order.
pub fn elements(shape: &[u64], strides: &[u64]) -> Vec<u64> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&extent, stride)| {
        outer.iter().flat_map(|base| (0..extent).map(move |index| base + index * stride)).collect()
    })
}

fn extreme() -> impl Strategy<Value = u64> {
    prop_oneof![0..3u64, (0..64u32).prop_map(|bit| 1 << bit), Just(i64::MAX as u64), Just(u64::MAX)]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_descriptor_is_valid_exactly_when_its_elements_are_aligned_and_inside(
        size in (0..5u32).prop_map(|bit| 1u64 << bit),
        dims in vec((0..4u64, 0..6u64), 0..4),
        offset in 0..40u64,
    ) {
        let tensor = descriptor(8 * size as u8, &dims, offset);
        let end = offset + elements(&tensor.shape, &tensor.strides).iter().map(|at| (at + 1) * size).max().unwrap_or(0);
        for block_size in end.saturating_sub(2)..end + 2 {
            prop_assert_eq!(tensor.validate(block_size).is_ok(), offset % size == 0 && end <= block_size);
        }
    }

    #[test]
    fn no_overflow_makes_a_descriptor_valid(dims in vec((extreme(), extreme()), 0..4), offset in extreme()) {
        if descriptor(16, &dims, offset).validate(u64::MAX).is_ok() {
            let signed = |number: u64| i128::from(i64::try_from(number).unwrap());
            let last: i128 = dims.iter().map(|&(n, stride)| (signed(n) - 1) * signed(stride)).sum();
            let end = signed(offset) + 2 * (last + 1);
            prop_assert!(dims.iter().any(|dim| dim.0 == 0) || i64::try_from(end).is_ok());
        }
    }
}

#[test]
fn odd_element_sizes_and_unequal_ranks_are_refused() {
    assert!(descriptor(0, &[], 0).validate(64).is_err());
    assert!(descriptor(24, &[], 0).validate(64).is_err());
    assert!(Descriptor { strides: Default::default(), ..descriptor(8, &[(2, 1)], 0) }.validate(64).is_err());
}

#[test]
fn dimensions_are_limited_on_the_wire_and_in_validation() {
    for (count, allowed) in [(limits::DIMENSIONS, true), (limits::DIMENSIONS + 1, false)] {
        let tensor = descriptor(8, &vec![(1, 1); count as usize], 0);
        assert_eq!(tensor.validate(1).is_ok(), allowed);
        assert_eq!(decode::<Descriptor>(&encode(&tensor), "tensor").is_ok(), allowed);
    }
}

#[test]
fn too_many_tensors_are_refused_before_memory_is_taken() {
    let tensors = vec![descriptor(8, &[], 0); limits::TENSORS as usize + 1];
    let bytes = encode(&Contents { tensors, ..Contents::default() });
    let taken = allocation_counter::measure(|| assert!(decode::<Contents>(&bytes, "contents").is_err()));
    assert_eq!(taken.bytes_total, 0);
}
