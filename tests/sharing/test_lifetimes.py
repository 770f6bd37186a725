"""When a snapshot's memory is freed or reused, and what happens when there is none."""

import os
import resource

import pytest
import torch
from copies import bytes_kept, check, drop, hand_out, mapped_files, open_files, pattern, publish, read

from farcall import rpc, weights
from harness import MIB, post, shut_down, status, until, wait_for
from harness.limits import leave_room, set_limit

# Written in place, since what malloc keeps of fresh tensors would hide a leak.
TARGET = {"w": torch.zeros(MIB // 4, dtype=torch.int32)}


def is_free_of_snapshots(*workers):
    return not (open_files(*workers) or mapped_files(*workers) or any(map(bytes_kept, workers)))


def test_the_owners_copy_goes_with_the_last_reference_anywhere(cluster):
    owner, *readers = workers = cluster.group(3)
    owner.do(hand_out, ["w1", "w2"])
    readers[0].do(read)
    readers[0].do(drop, "version", "value")
    readers[1].do(read)
    assert bytes_kept(owner) > 4 * MIB
    readers[1].kill()
    until(lambda: is_free_of_snapshots(*workers[:2]))


@pytest.mark.slow
@pytest.mark.parametrize("last", ["version", "value"])
def test_a_hosts_copy_lasts_while_any_of_its_workers_has_a_reference_or_a_mapping(cluster, last):
    near, far = cluster.hosts(2)
    owner, keeper, other = cluster.group(3, hosts=[near, far, far])
    owner.do(hand_out, ["w0", "w1", "w2"])
    keeper.do(read)
    other.do(read)
    assert len(mapped_files(keeper, other)) == 1 and not bytes_kept(other)
    copy = open_files(keeper)
    keeper.do(drop, "version", "value")
    other.do(drop, *{"version", "value"} - {last})

    # A copy that was made later, and that nobody uses, shows that unused ones have had their time.
    keeper.do(lambda: rpc.rpc_sync("w0", publish_and_keep).to_here().sum())
    until(lambda: len(keeper.do(status)["snapshots"]) == 1 and open_files(keeper) == copy)
    assert bytes_kept(keeper) > 4 * MIB

    other.do(drop, last)
    until(lambda: is_free_of_snapshots(keeper, other))
    assert len(owner.do(status)["snapshots"]) == 2
    shut_down(owner, keeper, other)


def publish_and_keep(kept=[]):  # noqa: B006
    kept.append(publish())
    return kept[-1]


def load_and_check(version, turn):
    weights.load(TARGET, version)
    assert TARGET["w"].min() == TARGET["w"].max() == turn


def push(readers, turns):
    for turn in turns:
        version = rpc.share({"w": TARGET["w"].fill_(turn)})
        rpc.wait_all([rpc.rpc_async(reader, load_and_check, (version, turn)) for reader in readers])


@pytest.mark.slow
def test_a_thousand_versions_leave_memory_and_descriptors_level(cluster):
    near, far = cluster.hosts(2)
    workers = cluster.group(4, hosts=[near, near, far, far])
    readers = ["w1", "w2", "w3"]

    def use():
        files = len(open_files(*workers))
        assert files <= 8
        return sum(worker.rss() for worker in workers), sum(worker.process.num_fds() for worker in workers) - files

    workers[0].do(push, readers, range(100))
    memory, descriptors = use()
    for turn in range(100, 1100, 250):
        workers[0].do(push, readers, range(turn, turn + 250))
    assert use()[0] < memory + 16 * MIB and use()[1] <= descriptors
    until(lambda: is_free_of_snapshots(*workers))
    shut_down(*workers)


def overwrite_what_can_be():
    until(lambda: not status()["snapshots"])
    for turn in range(1, 5):
        publish(turn=turn)


def test_a_file_that_nobody_maps_serves_the_next_version(cluster):
    (owner,) = cluster.group(1)
    owner.do(lambda: publish().owner_name())
    first = open_files(owner)
    owner.do(overwrite_what_can_be)
    assert len(first) == 1 and open_files(owner) == first


def hand_to_a_child():
    if os.fork() == 0:
        wait_for("overwritten")
        try:
            check()
            post("child", "unchanged")
        finally:
            os._exit(0)
    drop("value")


@pytest.mark.parametrize("mapper", ["reader", "owner", "forked child", "reader that has left"])
def test_a_version_that_is_still_mapped_is_never_reused(cluster, mapper):
    owner, other = cluster.group(2, dynamic=True)
    reader = owner if mapper == "owner" else other
    owner.do(hand_out, [reader.name])
    reader.do(read)
    reader.do(drop, "version")
    if mapper == "forked child":
        reader.do(hand_to_a_child)
    elif mapper == "reader that has left":
        reader.do(rpc.shutdown)
    owner.do(overwrite_what_can_be)
    post("overwritten")
    if mapper == "forked child":
        assert wait_for("child") == "unchanged"
    else:
        reader.do(check)


def read_each(versions, size):
    values = [version.to_here() for version in versions]
    assert all(torch.equal(value, pattern(size, turn)) for turn, value in enumerate(values))
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(("count", "size", "most"), [(10_000, 1 << 10, 0), (400, 300 << 10, 256)])
def test_many_snapshots_do_not_take_a_descriptor_each(caller, count, size, most):
    @caller.do
    def _():
        before = read_each([], size), rpc.rpc_sync("w1", read_each, ([], size))
        versions = [publish(size, turn) for turn in range(count)]
        after = read_each(versions, size), rpc.rpc_sync("w1", read_each, (versions, size))
        # A link may still have been opening.
        assert after[0] - before[0] <= most + 4 and after[1] - before[1] <= most + 4


def share_large(large=[]):  # noqa: B006
    large[:] = large or [pattern(256 * MIB)]
    return rpc.share(large[0]).owner_name()


@pytest.mark.slow
def test_with_no_memory_share_raises_and_the_worker_goes_on(caller):
    caller.do(share_large)
    until(lambda: is_free_of_snapshots(caller))
    caller.do(leave_room, 128 * MIB)
    with pytest.raises(MemoryError, match=r"w0 has no memory for a snapshot of 268\d+ bytes"):
        caller.do(share_large)
    caller.do(hand_out, ["w0"])
    caller.do(read)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["on the owner's host", "as its host's keeper"])
def test_with_no_memory_a_read_raises_and_the_worker_goes_on(cluster, where):
    hosts = cluster.hosts(2) if where == "as its host's keeper" else None
    owner, reader = cluster.group(2, hosts=hosts)
    owner.do(hand_out, ["w1"], 256 * MIB)
    reader.do(leave_room, 128 * MIB)
    with pytest.raises(MemoryError, match="w1 has no memory for a snapshot"):
        reader.do(read)
    reader.do(set_limit, resource.RLIMIT_AS)
    reader.do(read, 256 * MIB)
    shut_down(owner, reader)
