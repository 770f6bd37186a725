use farcall_proto::card::Card;
use farcall_proto::devices::{UncheckedMap, check_group, check_map, declare, names_an_accelerator};
use farcall_proto::tensor::Device;

use crate::{common, worker};

const CPU: Device = Device::CPU;

fn gpu(index: u16) -> Device {
    Device { kind: "cuda".into(), index }
}

fn two_gpus() -> Vec<Device> {
    vec![CPU, gpu(0), gpu(1)]
}

fn card(rank: u32, size: Option<u32>, devices: Vec<Device>) -> Card {
    Card { devices, ..common::card(worker(rank), size) }
}

fn mapping(mut card: Card, callee: &str, pairs: &[(Device, Device)]) -> Card {
    card.device_maps.insert(callee.into(), pairs.to_vec());
    card
}

#[test]
fn hardware_matters_only_once_an_accelerator_is_named() {
    let maps = |source, target| [("w1".to_owned(), vec![(source, target)])].into();
    assert!(!names_an_accelerator(&[CPU], &maps(CPU, CPU)));
    assert!(names_an_accelerator(&[gpu(0)], &maps(CPU, CPU)));
    assert!(names_an_accelerator(&[], &maps(gpu(0), CPU)));
    assert!(names_an_accelerator(&[], &maps(CPU, gpu(0))));
}

#[test]
fn a_card_declares_what_is_listed_or_else_what_is_present() {
    assert_eq!(declare("w0", &[CPU, gpu(1)], &two_gpus()), Ok(vec![gpu(1)]));
    assert_eq!(declare("w0", &[], &two_gpus()), Ok(two_gpus()));
    assert_eq!(declare("w0", &[CPU], &[]), Ok(vec![]));
    assert!(declare("w0", &[gpu(0), gpu(0)], &two_gpus()).unwrap_err().contains("duplicated devices"));
    assert!(declare("w0", &[gpu(0)], &[CPU]).unwrap_err().contains("indices: cuda:0. It has no accelerator"));
}

#[test]
fn each_fault_of_a_map_is_named() {
    for (here, pairs, there, fault) in [
        (two_gpus(), vec![(gpu(0), CPU), (gpu(1), CPU)], vec![], "both cuda:0 and cuda:1 go to cpu"),
        (two_gpus(), vec![(gpu(2), CPU)], vec![], "source devices with invalid indices"),
        (two_gpus(), vec![(CPU, gpu(2))], two_gpus(), "target devices with invalid indices"),
        (vec![gpu(1)], vec![(gpu(0), CPU)], vec![], "unexpected source devices"),
        (two_gpus(), vec![(CPU, gpu(0))], vec![gpu(1)], "w1 may use only cuda:1"),
    ] {
        let error = check_map(&mapping(card(0, None, here), "w1", &pairs), "w1", &there).unwrap_err();
        assert!(error.starts_with("Node w0 has") && error.contains(fault), "{error}");
    }
    let caller = mapping(card(0, None, vec![gpu(0)]), "w1", &[(gpu(0), CPU), (CPU, gpu(1))]);
    assert_eq!(check_map(&caller, "w1", &[gpu(1)]), Ok(()));
}

#[test]
fn a_bad_map_stops_all_of_a_fixed_group_and_only_its_ends_in_a_dynamic_one() {
    for (size, stopped) in [(Some(3), [true, true, true]), (None, [true, true, false])] {
        let caller = mapping(card(0, size, two_gpus()), "w1", &[(CPU, gpu(2))]);
        let members = [&caller, &card(1, size, two_gpus()), &card(2, size, vec![])];
        assert_eq!(members.map(|me| check_group(me, &members).is_err()), stopped);
    }
}

#[test]
fn only_a_dynamic_group_may_have_a_map_for_a_worker_that_is_not_there() {
    let caller = |size| mapping(card(0, size, two_gpus()), "w9", &[(CPU, gpu(0))]);
    let (fixed, dynamic) = (caller(Some(1)), caller(None));
    assert!(check_group(&fixed, &[&fixed]).unwrap_err().ends_with("named 'w9'. Give set_device_map one of w0"));
    assert_eq!(check_group(&dynamic, &[&dynamic]), Ok(vec![]));
}

#[test]
fn a_map_to_undeclared_devices_is_left_to_its_caller_or_to_the_end_that_joins() {
    for (size, checkers) in [(Some(3), [true, false, false]), (None, [true, true, false])] {
        let caller = mapping(card(0, size, two_gpus()), "w1", &[(CPU, gpu(7))]);
        let caller = mapping(caller, "w2", &[(gpu(0), CPU)]);
        let members = [&caller, &card(1, size, vec![]), &card(2, size, vec![])];
        for (me, is_checker) in members.into_iter().zip(checkers) {
            let left = is_checker.then_some(UncheckedMap { caller: &caller, callee: "w1" });
            assert_eq!(check_group(me, &members), Ok(Vec::from_iter(left)), "{size:?} {}", me.name);
        }
    }
}
