//! Runs the ring under loom. Each byte is a cell, so an unordered access is a reported race, and a
//! lost wake-up is a reported deadlock.

use std::io::IoSlice;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::{Consumer, Header, Memory, Producer};

struct Cells<const CAPACITY: usize, const STEP: usize> {
    header: Header,
    bytes: [UnsafeCell<u8>; CAPACITY],
}

impl<const CAPACITY: usize, const STEP: usize> Memory for Arc<Cells<CAPACITY, STEP>> {
    const CAPACITY: usize = CAPACITY;
    const STEP: usize = STEP;

    fn header(&self) -> &Header {
        &self.header
    }

    fn copy_in(&self, at: usize, bytes: &[u8]) {
        for (cell, byte) in self.bytes[at..][..bytes.len()].iter().zip(bytes) {
            // SAFETY: loom checks that the access is exclusive.
            cell.with_mut(|place| unsafe { *place = *byte });
        }
    }

    fn copy_out(&self, at: usize, target: &mut [u8]) {
        for (cell, byte) in self.bytes[at..][..target.len()].iter().zip(target) {
            // SAFETY: loom checks that nothing writes meanwhile.
            *byte = cell.with(|place| unsafe { *place });
        }
    }
}

/// Like the socket, it stays rung until it is answered.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

/// Sends `total` bytes, of which the consumer asks for `sip` at a time. Each side sleeps when it is stuck.
fn transfer<const CAPACITY: usize, const STEP: usize>(total: u8, sip: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let bytes = std::array::from_fn(|_| UnsafeCell::new(0));
        let memory = Arc::new(Cells::<CAPACITY, STEP> { header: Header::default(), bytes });
        let (producer, consumer) = (Producer::new(memory.clone()), Consumer::new(memory));
        let (input, room) = (Arc::new(Doorbell::default()), Arc::new(Doorbell::default()));
        let sent: Vec<u8> = (1..=total).collect();
        let sender = thread::spawn({
            let (input, room, sent) = (input.clone(), room.clone(), sent.clone());
            move || {
                let mut rest = sent.as_slice();
                loop {
                    rest = &rest[producer.write(&[IoSlice::new(rest)], || input.ring()).unwrap()..];
                    if rest.is_empty() {
                        break;
                    }
                    if !producer.arm() {
                        room.wait();
                    }
                    producer.disarm();
                }
            }
        });
        let mut received: Vec<u8> = Vec::new();
        while received.len() < sent.len() {
            if !consumer.arm() {
                input.wait();
            }
            consumer.disarm();
            let mut target = vec![0; sip];
            let count = consumer.read(&mut target, || room.ring()).unwrap();
            received.extend(&target[..count]);
        }
        sender.join().unwrap();
        assert_eq!(received, sent);
    });
}

#[test]
fn a_sleeping_consumer_is_woken_by_input() {
    transfer::<2, 1>(2, 2);
}

#[test]
fn a_sleeping_producer_is_woken_by_room() {
    transfer::<1, 1>(2, 1);
}

#[test]
fn bytes_are_not_overwritten_before_they_are_read() {
    transfer::<2, 1>(3, 2);
}

#[test]
fn a_position_published_late_stops_nobody() {
    transfer::<4, 2>(5, 3);
}
