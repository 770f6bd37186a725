use std::collections::BTreeMap;

use farcall_proto::layout::{Plan, View, plan};
use farcall_proto::tensor::{DataType, Descriptor, span};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::tensor::elements;

const BASE: u64 = 1 << 20;

fn view(offset: u64, item_size: u64, dims: &[(u64, u64)]) -> View {
    let (shape, strides) = dims.iter().copied().unzip();
    View { space: 0, start: BASE + offset, item_size, shape, strides }
}

/// Aligned views that are often empty, expanded, sparse, and overlap themselves or each other.
fn any_view() -> impl Strategy<Value = View> {
    let extent = prop_oneof![1 => Just(0), 20 => 1..7u64];
    let stride = prop_oneof![0..8u64, 0..64u64, (1..4u64).prop_map(|rows| rows * 512)];
    (0..5u32, 0..24u64, vec((extent, stride), 0..4), prop::bool::weighted(0.1))
        .prop_map(|(bit, index, dims, other)| View { space: other.into(), ..view(index << bit, 1 << bit, &dims) })
}

fn any_views() -> impl Strategy<Value = Vec<View>> {
    (vec(any_view(), 1..5), vec(any::<prop::sample::Index>(), 0..8))
        .prop_map(|(views, picks)| picks.iter().map(|pick| pick.get(&views).clone()).collect())
}

fn size(plan: &Plan) -> u64 {
    plan.blocks.iter().map(|block| block.runs.size()).sum()
}

/// Checks that each view is valid on arrival and reads the bytes that it read at home. Returns, for
/// each view, where each of its bytes lands.
fn send(views: &[View]) -> Vec<BTreeMap<u64, (u32, u64)>> {
    let plan = plan(views);
    assert_eq!(plan.placements.len(), views.len());
    let landed = views.iter().zip(&plan.placements).map(|(view, placed)| {
        let (block, size) = (&plan.blocks[placed.block as usize], view.item_size);
        assert_eq!(views[block.view].space, view.space);
        let (shape, strides) = (view.shape.clone(), placed.strides.clone());
        let dtype = DataType { code: 0, bits: 8 * size as u8, lanes: 1 };
        let tensor = Descriptor { dtype, shape, strides, block: 0, offset: placed.offset, requires_grad: false };
        assert_eq!(tensor.validate(block.runs.size()), Ok(()));
        let pairs = elements(&view.shape, &view.strides).into_iter().zip(elements(&view.shape, &placed.strides));
        let bytes =
            pairs.flat_map(|(here, there)| (0..size).map(move |byte| (here * size + byte, there * size + byte)));
        let land = |(here, there): (u64, u64)| {
            let at = placed.offset + there;
            let source = block.start + block.runs.offset(at / block.runs.length) + at % block.runs.length;
            assert_eq!(source, view.start + here);
            (source, (placed.block, at))
        };
        bytes.map(land).collect()
    });
    landed.collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn elements_arrive_and_views_share_what_they_shared(views in any_views()) {
        let mut places = BTreeMap::new();
        for (view, landed) in views.iter().zip(send(&views)) {
            for (address, place) in landed {
                prop_assert_eq!(*places.entry((view.space, address)).or_insert(place), place);
            }
        }
    }

    #[test]
    fn views_that_are_misaligned_with_each_other_arrive_aligned(mut views in any_views(), shifts in vec(0..16u64, 8)) {
        views.iter_mut().zip(shifts).for_each(|(view, shift)| view.start += shift);
        send(&views);
    }

    #[test]
    fn a_view_keeps_its_strides_or_sends_only_its_elements(view in any_view(), copies in 1..200usize) {
        let stored = view.shape.iter().zip(&view.strides).map(|(&n, &stride)| if stride == 0 { n.min(1) } else { n });
        let visible = stored.product::<u64>() * view.item_size;
        let span = span(&view.shape, &view.strides, view.item_size).unwrap();
        let plan = plan(&vec![view.clone(); copies]);
        let strides = &plan.placements[0].strides;
        if 10 * span <= 11 * visible + 10 * 4096 {
            prop_assert_eq!((size(&plan), strides), (span, &view.strides));
        } else {
            prop_assert_eq!(size(&plan), visible);
            for (a, b) in (0..strides.len()).flat_map(|a| (0..strides.len()).map(move |b| (a, b))) {
                prop_assert_eq!(strides[a] == 0, view.strides[a] == 0);
                prop_assert!(view.strides[a] >= view.strides[b] || strides[a] <= strides[b]);
            }
        }
    }

    #[test]
    fn disjoint_columns_do_not_drag_their_table_along(
        rows in 2..100u64,
        width in 8..100u64,
        columns in prop::collection::btree_set(0..8u64, 1..5),
        copies in 1..60usize,
    ) {
        let column = |index: &u64| view(4 * index, 4, &[(rows, width)]);
        let views: Vec<View> = columns.iter().map(column).cycle().take(columns.len() * copies).collect();
        let visible = 4 * rows * columns.len() as u64;
        prop_assert!(size(&plan(&views)) <= visible + visible / 10 + 4096 * columns.len() as u64);
    }
}

#[test]
fn the_rule_turns_at_a_tenth_more_and_4_kib() {
    let sent = |span: u64| size(&plan(&[view(0, 1, &[(2, span - 5000), (5000, 1)])]));
    assert_eq!((sent(15_096), sent(15_097)), (15_096, 10_000));
}

#[test]
fn padding_is_never_read_from_the_page_before_a_buffer() {
    let views = [view(0, 1, &[(64, 1)]), view(1, 8, &[(4, 1)])];
    send(&views);
    assert!(plan(&views).blocks.iter().all(|block| block.start >= BASE));
}

#[test]
fn a_dimension_of_one_may_have_any_stride() {
    send(&[view(0, 8, &[(1, i64::MAX as u64), (4, 4096)])]);
}
