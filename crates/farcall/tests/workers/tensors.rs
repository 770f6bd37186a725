use std::fmt::Debug;

use farcall::codec::{Codec, MessagePack};
use farcall::half::{bf16, f16};
use farcall::ndarray::{Array, Array1, Array2, ArrayD, IxDyn, arr0, array, s};
use farcall::num_complex::Complex;
use farcall::{Builder, Element, Tensor, Worker};
use serde::{Deserialize, Serialize};

use crate::{Turnstile, assert_fails, in_groups};

fn echoing(builder: Builder) -> Builder {
    builder.function("echo", |_, (tensors,): (Vec<Tensor>,)| Ok(tensors))
}

fn echo<const N: usize>(caller: &Worker, tensors: [&Tensor; N]) -> [Tensor; N] {
    caller.call::<Vec<Tensor>>("w1", "echo", (&tensors[..],)).unwrap().try_into().unwrap()
}

fn numbered(rows: usize, columns: usize) -> Array2<f32> {
    Array::from_shape_fn((rows, columns), |(row, column)| (row * columns + column) as f32)
}

/// Sends an array there and back, checks its elements, and gives the strides that it came back with.
#[track_caller]
fn round_trip<T: Element + PartialEq + Debug>(caller: &Worker, array: ArrayD<T>) -> Vec<usize> {
    let expected = array.view().to_owned();
    let [back] = echo(caller, [&array.into()]);
    assert!(back.dtype() == T::DTYPE && back.view::<T>().unwrap() == expected, "{back:?} differs");
    back.strides().to_vec()
}

#[test]
fn every_dtype_arrives_as_it_was() {
    in_groups(echoing, |[w0, _]| {
        macro_rules! check {
            ($($element:expr),*) => { $(round_trip(w0, array![$element, Default::default()].into_dyn());)* };
        }
        check!(true, u8::MAX, u16::MAX, u32::MAX, u64::MAX, i8::MIN, i16::MIN, i32::MIN, i64::MIN);
        check!(f16::PI, bf16::PI, 0.1f32, 0.1f64, Complex::new(1f32, 2.), Complex::new(1f64, 2.));
    });
}

#[test]
fn scalars_empty_and_large_tensors_arrive() {
    in_groups(echoing, |[w0, _]| {
        round_trip(w0, arr0(3i64).into_dyn());
        round_trip(w0, numbered(0, 3).into_dyn());
        round_trip(w0, numbered(4, 3).slice_move(s![4.., 1..]).into_dyn());
        round_trip(w0, ArrayD::from_elem(IxDyn(&[2; 7]), 1u8));
        round_trip(w0, numbered(1024, 1025).into_dyn());
        let [empty] = echo(w0, [&Tensor::from(numbered(4, 3)).narrow(1, 3..3).unwrap()]);
        assert_eq!(empty.view::<f32>().unwrap().shape(), [4, 0]);
        let too_deep = Tensor::from(ArrayD::from_elem(IxDyn(&[1; 65]), 1u8));
        assert_fails!(w0.call::<()>("w1", "echo", ([too_deep],)), Value, "dimension");
    });
}

#[test]
fn a_dense_view_keeps_its_strides_and_a_sparse_one_is_packed_in_the_same_order() {
    in_groups(echoing, |[w0, _]| {
        assert_eq!(round_trip(w0, numbered(100, 200).reversed_axes().into_dyn()), [1, 200]);
        assert_eq!(round_trip(w0, numbered(100, 200).slice_move(s![1.., 5..]).into_dyn()), [200, 1]);
        assert_eq!(round_trip(w0, numbered(100, 200).slice_move(s![1.., 5..25]).into_dyn()), [20, 1]);
        assert_eq!(round_trip(w0, numbered(100, 200).slice_move(s![.., ..;4]).reversed_axes().into_dyn()), [1, 50]);
        assert_eq!(round_trip(w0, numbered(100, 200).slice_move(s![..;-1, ..]).into_dyn()), [200, 1]);
    });
}

#[test]
fn tensors_that_overlap_share_memory_on_arrival_until_one_is_changed() {
    in_groups(echoing, |[w0, _]| {
        let whole = Tensor::from(numbered(100, 100));
        let [whole, mut rows] = echo(w0, [&whole, &whole.narrow(0, 10..12).unwrap()]);
        assert!(std::ptr::eq(&whole.view::<f32>().unwrap()[[10, 0]], rows.view::<f32>().unwrap().as_ptr()));
        rows.view_mut::<f32>().unwrap().fill(-1.);
        assert_eq!(whole.view::<f32>().unwrap()[[10, 0]], 1000.);
    });
}

#[test]
fn a_tensor_that_is_alone_changes_in_place() {
    in_groups(echoing, |[w0, _]| {
        let made = Tensor::from(numbered(8, 8).slice_move(s![2.., 1..]));
        let [received] = echo(w0, [&made]);
        for mut tensor in [made, received] {
            let address = tensor.view::<f32>().unwrap().as_ptr();
            tensor.view_mut::<f32>().unwrap()[[0, 1]] += 0.5;
            let view = tensor.view::<f32>().unwrap();
            assert_eq!((view.as_ptr(), view[[0, 0]], view[[0, 1]]), (address, 17., 18.5));
            assert_fails!(tensor.view_mut::<f64>(), Value, "float32", "float64");
        }
    });
}

#[test]
fn arguments_are_captured_when_sent() {
    let turnstile = Turnstile::default();
    in_groups(
        |builder| turnstile.offer(echoing(builder.threads(1))),
        |[w0, _]| {
            // These are more than the callee admits while it is stalled, so some wait here.
            let stalled = w0.call_async::<u8>("w1", "stall", ());
            let mut tensor = Tensor::from(Array1::<u8>::zeros(12 << 20));
            let send = |turn: u8| {
                tensor.view_mut::<u8>().unwrap().as_slice_mut().unwrap().fill(turn);
                w0.call_async::<[Tensor; 1]>("w1", "echo", ([&tensor],))
            };
            let calls: Vec<_> = (0..5).map(send).collect();
            turnstile.let_go();
            for (turn, call) in (0..).zip(calls) {
                let [back] = call.wait().unwrap();
                assert!(back.view::<u8>().unwrap().as_slice() == Some(&vec![turn; 12 << 20]));
            }
            stalled.wait().unwrap();
        },
    );
}

#[test]
fn tensors_travel_inside_any_serde_type() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Number(u8),
        Tensor(Tensor),
    }
    let set_up = |builder: Builder| builder.function("echo", |_, (values,): (Vec<Option<Either>>,)| Ok(values));
    in_groups(set_up, |[w0, _]| {
        let back: (u8, (), Tensor) = w0.call("w1", "echo", ((1, (), Tensor::from(array![2u8])),)).unwrap();
        assert_eq!((back.0, back.2.view::<u8>().unwrap()[0]), (1, 2));
    });
}

#[test]
fn misuse_of_a_tensor_is_an_error() {
    let tensor = Tensor::from(array![1u8, 2]);
    assert_fails!(tensor.narrow(0, 1..3), Value, "1..3");
    assert_fails!(tensor.narrow(1, 0..1), Value, "dimension 1");
    assert!(MessagePack::encode(&tensor, &mut Vec::new()).unwrap_err().to_string().contains("only travel in a call"));
    in_groups(echoing, |[w0, _]| {
        assert_fails!(w0.call::<()>("w1", "echo", ([1],)), Arguments, "argument 1 must be", "Tensor");
        assert_fails!(w0.call::<()>("w1", "echo", ([w0.own(1).unwrap()],)), Arguments, "not a tensor");
    });
}
