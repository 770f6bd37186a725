//! How much the system has left to give. Linux does not refuse a file's pages when it has none, but kills a process.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// Memory that must be left over.
const MARGIN: u64 = 64 << 20;

/// Whether `size` more bytes fit in the host's memory, and in each control group of version 2 that holds this process.
pub(super) fn has_memory(size: u64) -> bool {
    let host = read_to_string("/proc/meminfo").unwrap_or_default();
    let [free, swap] = ["MemAvailable:", "SwapFree:"].map(|name| figure(&host, name).map(|kibibytes| kibibytes << 10));
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let in_groups = Path::new(own).ancestors().filter_map(|group| left_in(&Path::new("/sys/fs/cgroup").join(group)));
    in_groups.chain(free).all(|left| left + swap.unwrap_or(0) >= size + MARGIN)
}

/// `None` if the group has no limit. What it caches of files on disk counts as free.
fn left_in(group: &Path) -> Option<u64> {
    let read = |name| read_to_string(group.join(name)).ok();
    let (limit, used) = (figure(&read("memory.max")?, "")?, figure(&read("memory.current")?, "")?);
    let details = read("memory.stat")?;
    let cached = figure(&details, "active_file ")? + figure(&details, "inactive_file ")?;
    Some((limit + cached).saturating_sub(used))
}

/// The number on the first line that begins with `name`.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// Whether a file may have this size. Making a larger one would kill the process.
pub(super) fn allows_file(size: u64) -> bool {
    getrlimit(Resource::Fsize).current.is_none_or(|limit| size <= limit)
}

pub(super) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_group_has_its_limit_less_what_it_cannot_give_back() {
        let group = tempfile::tempdir().unwrap();
        let write = |name, text| std::fs::write(group.path().join(name), text).unwrap();
        write("memory.current", "900\n");
        write("memory.stat", "file 700\nshmem 400\ninactive_file 100\nactive_file 200\n");
        write("memory.max", "max\n");
        assert_eq!(left_in(group.path()), None);
        write("memory.max", "1000\n");
        assert_eq!(left_in(group.path()), Some(400));
    }

    #[test]
    fn no_host_has_a_petabyte_left() {
        assert!(has_memory(0) && !has_memory(1 << 50));
    }
}
