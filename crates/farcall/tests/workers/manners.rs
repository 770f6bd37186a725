//! What a Rust programmer expects of the crate's types.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::mpsc;

use farcall::backend::Native;
use farcall::ndarray::{Array, array};
use farcall::{DType, RRef, Tensor, Worker, channel};

use crate::{assert_fails, in_groups};

#[test]
fn a_vector_becomes_a_tensor_and_an_array_without_a_copy() {
    let elements = vec![1f32, 2., 3.];
    let address = elements.as_ptr();
    let array = Tensor::from(elements).into_array::<f32>().unwrap();
    assert_eq!((array.as_ptr(), array), (address, array![1., 2., 3.].into_dyn()));
}

#[test]
fn any_view_becomes_an_array_and_bytes_in_row_major_order() {
    let matrix = array![[1u16, 2, 3], [4, 5, 6]];
    let shared = Tensor::from(matrix.clone());
    let views: [(Tensor, Vec<u16>); 6] = [
        (shared.clone(), vec![1, 2, 3, 4, 5, 6]),
        (matrix.clone().reversed_axes().into(), vec![1, 4, 2, 5, 3, 6]),
        (Tensor::from(matrix.clone()).narrow(1, 1..3).unwrap(), vec![2, 3, 5, 6]),
        (Tensor::from(matrix).narrow(1, 1..1).unwrap(), vec![]),
        (Array::<u16, _>::zeros((0, 3)).into(), vec![]),
        (Array::from_elem((), 7u16).into(), vec![7]),
    ];
    for (tensor, elements) in views {
        let (shape, bytes) = (tensor.shape().to_vec(), tensor.to_bytes().unwrap());
        assert_eq!(bytes, Vec::from_iter(elements.iter().flat_map(|element| element.to_ne_bytes())));
        assert_eq!(Tensor::from_bytes(DType::U16, &shape, &bytes).unwrap(), tensor);
        assert_fails!(tensor.clone().into_array::<i16>(), Value, "holds uint16");
        assert_eq!(tensor.into_array::<u16>().unwrap(), Array::from_shape_vec(shape, elements).unwrap());
    }
    assert_fails!(Tensor::from_bytes(DType::U16, &[2], &[0; 3]), Value, "3 bytes");
    assert_fails!(Tensor::from_bytes(DType::U16, &[usize::MAX, 2], &[]), Value);
    assert_fails!(Tensor::from_bytes(DType::U16, &[0, usize::MAX], &[]), Value);
}

#[test]
fn tensors_are_compared_by_dtype_shape_and_elements() {
    let float8 = |byte| Tensor::from_bytes(DType::F8_E4M3FN, &[1], &[byte]).unwrap();
    assert_eq!(Tensor::from(vec![0f32]), Tensor::from(vec![-0f32]));
    assert_ne!(Tensor::from(vec![f32::NAN]), Tensor::from(vec![f32::NAN]));
    assert_ne!(Tensor::from(vec![1u8]), Tensor::from(vec![2u8]));
    assert_ne!(Tensor::from(vec![1u8]), Tensor::from(array![[1u8]]));
    assert_ne!(Tensor::from(vec![1u8]), float8(1));
    assert_ne!(float8(1), float8(2));
    assert_eq!(float8(1), float8(1));
}

#[test]
fn a_value_that_cannot_travel_can_be_owned() {
    let set_up = |builder: farcall::Builder| {
        builder.function("tell", |_, (sender,): (RRef<mpsc::Sender<u8>>,)| Ok(sender.local()?.send(7)?))
    };
    in_groups(set_up, |[owner, other]| {
        let (sender, receiver) = mpsc::channel::<u8>();
        let reference = owner.own_local(sender).unwrap();
        owner.call::<()>("w0", "tell", (&reference,)).unwrap();
        assert_eq!(receiver.try_recv(), Ok(7));
        assert_fails!(other.call::<()>("w0", "tell", (1,)), Arguments, "expected a reference");
    });
    in_groups(
        |builder| builder.function("open", |context, ()| Ok(context.worker().own_local(mpsc::channel::<u8>().0)?)),
        |[_, other]| {
            let reference: RRef<()> = other.call("w0", "open", ()).unwrap();
            assert_fails!(other.fetch(&reference), Callee, "own_local");
        },
    );
}

#[test]
fn members_can_be_keys() {
    in_groups(
        |builder| builder,
        |[one, other]| assert_eq!(HashSet::<_>::from_iter([one.members(), other.members()].concat()).len(), 2),
    );
}

/// The crate's lint sees to its own types, but not to those that it passes on.
#[test]
fn public_types_are_debug_and_show_no_secret() {
    fn is_debug<T: Debug>() {}
    is_debug::<(channel::Arrival, channel::Block, channel::Buffer, channel::Pair, channel::Parcel, channel::Part)>();
    is_debug::<(channel::Pool, channel::Route, channel::Shipment, farcall::backend::Inlet, farcall::store::TcpStore)>();
    let shown = format!("{:?} {:?}", Native::tcp("localhost", 1).secret("hunter2"), Worker::builder("w0", 0));
    assert!(shown.contains("localhost") && shown.contains("w0"), "{shown}");
    assert!(!shown.contains("hunter2") && !shown.contains("104, 117"), "{shown}");
}
