//! Naming and choosing, in both registries.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use farcall_link::channel::{self, AnyChannel};
use farcall_link::transport::{self, Listener, Stream, Transport};
use farcall_link::{Plugin, Registry, RegistryError};
use proptest::prelude::*;
use proptest::sample::subsequence;

use crate::channels::Chunked;
use crate::{loopback, seeded};

/// TCP by another name and priority.
struct Renamed(&'static str, i32);

impl Plugin for Renamed {
    fn name(&self) -> &str {
        self.0
    }

    fn priority(&self) -> i32 {
        self.1
    }
}

impl Transport for Renamed {
    fn listen(&self) -> io::Result<Box<dyn Listener>> {
        loopback().listen()
    }

    fn connect(&self, address: &str, same_host: bool, limit: Duration) -> io::Result<Arc<dyn Stream>> {
        loopback().connect(address, same_host, limit)
    }
}

fn transports() -> Registry<dyn Transport> {
    transport::registry(loopback())
}

fn channels(extra: &'static str) -> Registry<AnyChannel> {
    let mut registry = channel::registry();
    registry.register(AnyChannel::plain(Chunked(extra))).unwrap();
    registry
}

fn selected<T: Plugin + ?Sized>(mut registry: Registry<T>, names: &[&str]) -> Registry<T> {
    registry.select(names).unwrap();
    registry
}

fn names<T: Plugin + ?Sized>(registry: &Registry<T>) -> Vec<&str> {
    registry.iter().map(|entry| entry.name()).collect()
}

/// What two workers choose, which must be the same at both.
fn agreed<T: Plugin + ?Sized>(one: &Registry<T>, other: &Registry<T>, same_host: bool) -> Vec<String> {
    let [here, there] = [(one, other), (other, one)].map(|(ours, theirs)| {
        ours.shared_with(&theirs.offers(), same_host).iter().map(|entry| entry.name().to_owned()).collect::<Vec<_>>()
    });
    assert_eq!(here, there);
    here
}

#[test]
fn entries_are_ordered_by_priority() {
    let mut registry = transports();
    registry.register(Arc::new(Renamed("between", 150))).unwrap();
    assert_eq!(names(&registry), ["shm", "between", "tcp"]);
    assert_eq!(names(&channels("chunked")), ["chunked", "basic"]);
}

#[test]
fn a_name_is_registered_once() {
    let mut registry = transports();
    assert_eq!(registry.register(Arc::new(Renamed("tcp", 1))), Err(RegistryError::Duplicate("tcp".into())));
    assert_eq!(registry.offers(), transports().offers());
    assert_eq!(
        channel::registry().register(AnyChannel::plain(Chunked("basic"))),
        Err(RegistryError::Duplicate("basic".into()))
    );
}

#[test]
fn selecting_filters_and_orders() {
    assert_eq!(names(&selected(transports(), &["tcp", "shm"])), ["tcp", "shm"]);
    assert_eq!(names(&selected(transports(), &["shm"])), ["shm"]);
    assert_eq!(names(&selected(channels("chunked"), &["basic", "chunked"])), ["basic", "chunked"]);
}

#[test]
fn tensorpipe_names_mean_the_nearest_entry_or_are_skipped() {
    assert_eq!(names(&selected(transports(), &["ibv", "shm", "uv", "tcp"])), ["tcp", "shm"]);
    let all = ["cuda_ipc", "cuda_xth", "cuda_gdr", "cuda_basic", "cma", "mpt_uv", "basic"];
    assert_eq!(names(&selected(channel::registry(), &all)), ["basic"]);
    assert_eq!(names(&selected(channels("cuda_basic"), &["cma", "cuda_gdr"])), ["basic", "cuda_basic"]);
    assert_eq!(names(&selected(channels("cma"), &["cma"])), ["cma"]);
}

fn with_cuda() -> Registry<AnyChannel> {
    let mut registry = channels("cuda_basic");
    registry.register(AnyChannel::plain(Chunked("cuda_ipc"))).unwrap();
    registry
}

#[test]
fn naming_a_direct_channel_keeps_its_fallback() {
    for name in ["cuda_ipc", "cuda_xth", "cuda_gdr"] {
        assert_eq!(names(&selected(with_cuda(), &[name, "basic"])), ["cuda_ipc", "cuda_basic", "basic"]);
    }
    assert_eq!(names(&selected(with_cuda(), &["cuda_basic"])), ["cuda_basic"]);
}

#[test]
fn a_direct_channel_goes_ahead_of_its_fallback_unless_a_worker_says_otherwise() {
    assert_eq!(agreed(&with_cuda(), &with_cuda(), true), ["cuda_ipc", "cuda_basic", "basic"]);
    let reversed = selected(with_cuda(), &["cuda_basic", "cuda_ipc"]);
    assert_eq!(agreed(&reversed, &with_cuda(), true), ["cuda_basic", "cuda_ipc"]);
}

#[test]
fn an_unknown_name_lists_the_known_ones_and_changes_nothing() {
    let mut registry = transports();
    let error = registry.select(&["tcp", "pigeon"]).unwrap_err();
    assert_eq!(error.to_string(), "unknown name \"pigeon\"; the known ones are shm, tcp, uv, ibv");
    assert_eq!(registry.offers(), transports().offers());
    let known = "cuda_basic, basic, cma, mpt_uv, cuda_ipc, cuda_xth, cuda_gdr";
    assert_eq!(channels("cuda_basic").select(&["uv"]), Err(RegistryError::Unknown("uv".into(), known.into())));
}

#[test]
fn shared_memory_is_chosen_only_on_one_host_and_only_if_both_have_it() {
    assert_eq!(agreed(&transports(), &transports(), true), ["shm", "tcp"]);
    assert_eq!(agreed(&transports(), &transports(), false), ["tcp"]);
    let mut without = transports();
    without.retain(|transport| transport.name() != "shm");
    assert_eq!(agreed(&transports(), &without, true), ["tcp"]);
    assert!(agreed(&selected(transports(), &["shm"]), &without, true).is_empty());
}

#[test]
fn a_better_channel_wins_only_if_both_have_it() {
    assert_eq!(agreed(&channels("chunked"), &channels("chunked"), false), ["chunked", "basic"]);
    assert_eq!(agreed(&channels("chunked"), &channel::registry(), false), ["basic"]);
}

#[test]
fn the_order_that_one_worker_gave_outweighs_the_defaults_of_the_other() {
    assert_eq!(agreed(&selected(transports(), &["uv", "shm"]), &transports(), true), ["tcp", "shm"]);
    let reversed = selected(channels("chunked"), &["basic", "chunked"]);
    assert_eq!(agreed(&reversed, &channels("chunked"), true), ["basic", "chunked"]);
}

fn any_transports() -> impl Strategy<Value = (i32, Option<Vec<&'static str>>)> {
    let selection = subsequence(vec!["shm", "tcp", "uv", "extra"], 0..=4).prop_shuffle();
    (prop_oneof![Just(100), Just(i32::MIN), Just(i32::MAX), 0..300], prop::option::of(selection))
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn both_ends_agree_on_all_that_they_share(ends in [any_transports(), any_transports()], same_host: bool) {
        let [one, other] = ends.map(|(priority, selection)| {
            let mut registry = transports();
            registry.register(Arc::new(Renamed("extra", priority))).unwrap();
            selection.into_iter().fold(registry, |registry, names| selected(registry, &names))
        });
        let chosen = agreed(&one, &other, same_host);
        for name in ["shm", "tcp", "extra"] {
            let usable = one.get(name).is_some() && other.get(name).is_some() && (same_host || name != "shm");
            prop_assert_eq!(chosen.iter().filter(|found| *found == name).count(), usize::from(usable));
        }
    }
}
