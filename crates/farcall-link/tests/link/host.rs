//! Telling whether a worker is on this host.

use farcall_link::host::Beacon;

fn fresh_number() -> u64 {
    u64::from_le_bytes(farcall_link::random())
}

#[test]
fn a_beacon_is_seen_only_while_it_is_lit() {
    let (watcher, number) = (Beacon::light(fresh_number()).unwrap(), fresh_number());
    assert!(!watcher.sees(number));
    let beacon = Beacon::light(number).unwrap();
    // Looking leaves nothing behind that could fill its queue.
    assert!((0..1000).all(|_| watcher.sees(number)));
    drop(beacon);
    assert!(!watcher.sees(number));
}
