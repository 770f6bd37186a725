//! Who is woken, and when.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use farcall_link::{Poller, Wakening};

use crate::PATIENCE;

fn reported(poller: &Poller) -> Vec<(u64, bool)> {
    let mut events = Vec::new();
    poller.ready(|token, writable| events.push((token, writable)));
    events
}

#[test]
fn a_stream_is_reported_while_it_is_ready_and_watched() {
    let (poller, (near, mut far)) = (Poller::new().unwrap(), UnixStream::pair().unwrap());
    poller.add(near.as_fd(), 7).unwrap();
    assert_eq!(reported(&poller), []);
    poller.report_writable(near.as_fd(), 7, true);
    assert_eq!(reported(&poller), [(7, true)]);
    poller.report_writable(near.as_fd(), 7, false);
    far.write_all(b"x").unwrap();
    assert_eq!([reported(&poller), reported(&poller)], [[(7, false)]; 2]);
    poller.remove(near.as_fd());
    poller.report_writable(near.as_fd(), 7, true);
    assert_eq!(reported(&poller), []);
}

#[test]
fn the_bell_rings_once_for_each_arming_even_for_earlier_input() {
    let (poller, (near, mut far)) = (Poller::new().unwrap(), UnixStream::pair().unwrap());
    poller.add(near.as_fd(), 7).unwrap();
    far.write_all(b"x").unwrap();
    for _ in 0..2 {
        assert_eq!(poller.sleep(Duration::ZERO), Wakening::Nothing);
        poller.arm(true);
        assert_eq!(poller.sleep(PATIENCE), Wakening::Rang);
    }
    poller.arm(true);
    poller.arm(false);
    assert_eq!(poller.sleep(Duration::ZERO), Wakening::Nothing);
}

#[test]
fn a_summons_or_an_interruption_waits_for_the_next_sleeper() {
    let (poller, start) = (Poller::new().unwrap(), Instant::now());
    for _ in 0..2 {
        poller.summon();
        poller.summon();
        assert_eq!([poller.sleep(PATIENCE), poller.sleep(Duration::ZERO)], [Wakening::Summoned, Wakening::Nothing]);
        poller.interrupt();
        poller.await_stream(PATIENCE);
    }
    assert!(start.elapsed() < PATIENCE);
}
