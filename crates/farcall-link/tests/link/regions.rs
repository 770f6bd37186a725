//! The memory of snapshots: who sees which bytes, and when a file is reused.

use farcall_link::region::{Region, Regions, SMALL, View};
use farcall_link::{Part, Pool};

use crate::pattern;

const SIZE: u64 = 3 << 20;

fn regions() -> Regions {
    Regions::new(&Pool::default())
}

fn filled(regions: &Regions, size: u64, salt: usize) -> Region {
    let mut region = regions.take(size).unwrap();
    region.fill(&[(0, &Part::from(&pattern(size as usize, salt)[..]))]).unwrap();
    region
}

fn view_of(region: &Region) -> View {
    View::open(&region.location().unwrap(), region.size()).unwrap()
}

fn file_of(region: &Region) -> (u64, u64) {
    region.location().unwrap().file
}

#[test]
fn parts_of_any_size_lie_at_their_offsets() {
    let sizes = [5, 0, 9 << 20, 4099, 63, (8 << 20) + 1];
    let bytes = sizes.map(|size| pattern(size, size));
    let (parts, mut end) = (bytes.each_ref().map(|bytes| Part::from(&bytes[..])), 0);
    let placed = parts.each_ref().map(|part| {
        end += part.size() + 3;
        (end - part.size(), part)
    });
    let mut region = regions().take(end).unwrap();
    region.fill(&placed).unwrap();
    let mapped = view_of(&region).map().unwrap();
    for ((offset, _), bytes) in placed.iter().zip(&bytes) {
        assert!(mapped[*offset as usize..][..bytes.len()] == bytes[..]);
    }
}

#[test]
fn what_a_reader_writes_stays_its_own() {
    let region = filled(&regions(), SIZE, 1);
    let view = view_of(&region);
    view.map().unwrap().fill(0);
    assert!(*view.map().unwrap() == pattern(SIZE as usize, 1));
}

#[test]
fn a_file_is_reused_only_once_nothing_maps_it() {
    let regions = regions();
    let first = filled(&regions, SIZE, 1);
    let (file, location) = (file_of(&first), first.location().unwrap());
    let (mapped, pin) = (view_of(&first).map().unwrap(), view_of(&first).pin().unwrap());
    assert!(!first.retire());
    drop(first);

    let second = filled(&regions, SIZE, 2);
    assert!(file_of(&second) != file && *mapped == pattern(SIZE as usize, 1));
    drop(mapped);
    let third = filled(&regions, SIZE, 3);
    assert_ne!(file_of(&third), file);
    drop(pin);
    let fourth = filled(&regions, SIZE, 4);
    assert_eq!(file_of(&fourth), file);
    assert!(View::open(&location, SIZE).is_err(), "a reader that comes late must not take the new contents");
}

#[test]
fn a_location_that_is_retired_or_wrong_cannot_be_opened() {
    let (region, other) = (filled(&regions(), SIZE, 1), tempfile::tempfile().unwrap());
    let mut location = region.location().unwrap();
    assert!(View::open(&location, 2 * SIZE).is_err());
    assert!(region.retire() && View::open(&location, SIZE).is_err());
    location.descriptor = std::os::fd::AsRawFd::as_raw_fd(&other) as u32;
    assert!(View::open(&location, SIZE).is_err());
}

#[test]
fn values_of_two_sizes_that_take_turns_each_keep_their_file() {
    let regions = regions();
    let round = || [SIZE, 2 * SIZE].map(|size| file_of(&regions.take(size).unwrap()));
    assert_eq!(round(), round());
}

#[test]
fn a_spare_file_is_closed_soon_unless_a_loop_keeps_coming_back_for_it() {
    let regions = regions();
    let step = |trims| {
        drop(regions.take(SIZE).unwrap());
        (0..trims).for_each(|_| regions.trim());
        regions.spare() > 0
    };
    assert_eq!([1, 2, 5, 5, 5, 11].map(step), [true, false, false, true, true, false]);
}

#[test]
fn many_small_regions_leave_files_for_a_large_one() {
    let regions = regions();
    assert!(regions.take(SMALL).unwrap().location().is_none());
    let small: Vec<_> = (0..300).map(|_| regions.take(SMALL + 1).unwrap()).collect();
    assert!(small[0].location().is_some() && small[299].location().is_none());
    assert!(regions.take(64 << 20).unwrap().location().is_some());
}

#[test]
fn a_region_that_memory_cannot_hold_fails_before_it_takes_any() {
    let regions = regions();
    let error = regions.take(1 << 44).and_then(|mut region| region.fill(&[])).unwrap_err();
    assert_eq!((error.kind(), regions.spare()), (std::io::ErrorKind::OutOfMemory, 0));
}
