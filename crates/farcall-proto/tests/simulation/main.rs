//! Membership, references and shutdown together, under crashes, in virtual time.

#[path = "../common/mod.rs"]
mod common;
mod group;
mod network;
mod worker;

use group::{Report, simulate};

#[test]
fn groups_free_every_value_and_shut_down_whoever_crashes() {
    let (mut restarts, mut sweeping) = (0, 0);
    for seed in 0..1000 {
        let (size, crashes) = (2 + seed % 9, seed % 5);
        let report = std::panic::catch_unwind(|| simulate(seed.into(), size, crashes))
            .unwrap_or_else(|_| panic!("simulate({seed}, {size}, {crashes}) failed"));
        restarts += report.restarts;
        sweeping += report.traffic.sweeping;
    }
    assert!(restarts > 0 && sweeping > 0, "no run reached a restart or a sweep");
}

#[test]
fn a_seed_gives_the_same_run_again() {
    assert_eq!(simulate(7, 30, 4), simulate(7, 30, 4));
}

#[test]
#[ignore = "needs a gigabyte of memory"]
fn messages_and_memory_from_100_to_1000_workers() {
    let rows = |report: Report| {
        [
            ("Crashes", report.crashes),
            ("Restarts", report.restarts),
            ("Values made", report.values),
            ("Messages: calls and replies", report.traffic.calls),
            ("Messages: membership", report.traffic.membership),
            ("Messages: reference counts", report.traffic.counting),
            ("Messages: sweeps", report.traffic.sweeping),
            ("Messages: shutdown", report.traffic.shutdown),
            ("Messages: goodbyes, one for each end of a link", report.traffic.goodbyes),
            ("Bytes of rosters sent", report.traffic.roster_bytes),
            ("Most bytes on a worker: roster", report.roster_memory),
            ("Most bytes on a worker: references", report.refs_memory),
            ("Most bytes on a worker: shutdown", report.shutdown_memory),
        ]
    };
    let [small, middle, large] = [100, 300, 1000].map(|size| rows(simulate(1, size, 5)));
    println!("| Workers | 100 | 300 | 1,000 | Growth |\n| --- | ---: | ---: | ---: | ---: |");
    for (((name, small), (_, middle)), (_, large)) in small.into_iter().zip(middle).zip(large) {
        println!("| {name} | {small} | {middle} | {large} | {:.1} |", large as f64 / small as f64);
    }
}
