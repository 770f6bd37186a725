"""Streams under strain: many of them, a reader that stops, little memory, and links that break."""

import asyncio
import itertools
import threading

import psutil
import pytest
import torch
from streaming import both_kinds, count, held_back, keep, kept, none_left, take

from farcall import rpc
from harness import MIB, ping, post, shut_down, status, until, wait_for
from harness.limits import leave_room

LARGE = 128 * MIB
THREADS = 4
# Those that look after the links while every place is taken.
ATTENDANTS = 2
closed = []


def one_large_item():
    try:
        yield 0
        yield kept["large"]
        yield from itertools.count()
    finally:
        post("closed")


def prepare(kind):
    pieces = [bytes(32 << 10) for _ in range(LARGE >> 15)] if kind == "pieces" else None
    kept["large"] = pieces or torch.empty(LARGE, dtype=torch.uint8)


@both_kinds
@pytest.mark.parametrize(("kind", "starved"), [("pieces", 1), ("tensor", 0)], ids=["writer", "reader"])
def test_no_memory_for_an_item_fails_only_its_stream(cluster, start, kind, starved):
    reader, writer = workers = cluster.group(2)
    writer.do(prepare, kind)
    reader.do(keep, "other", start, count, 5000, "other")
    workers[starved].do(leave_room, LARGE // 2)
    assert reader.do(keep, "stream", start, one_large_item) == 0
    with pytest.raises(MemoryError, match=f"w{starved}.*memory"):
        reader.do(take, "stream", 1)
    wait_for("closed")
    assert reader.do(take, "other") == list(range(1, 5000))
    writer.do(none_left)
    shut_down(*workers)


def endless():
    try:
        yield from itertools.count()
    finally:
        closed.append(True)


def threads():
    return psutil.Process().num_threads()


def count_closed():
    return len(closed)


def open_many(start, number):
    kept["streams"] = [start(endless) for _ in range(number)]
    assert all(next(stream) == 0 for stream in kept["streams"])


def read_each(number):
    async def read(stream):
        return [await anext(stream) for _ in range(number)]

    async def read_all():
        return await asyncio.gather(*map(read, kept["streams"]))

    assert asyncio.run(read_all()) == [list(range(1, number + 1))] * len(kept["streams"])


@pytest.mark.slow
@both_kinds
def test_ten_thousand_idle_streams_take_no_threads(cluster, start):
    reader, writer = workers = cluster.group(2, num_worker_threads=THREADS)
    reader.do(open_many, start, 1)
    before = [(worker.do(threads), worker.rss()) for worker in workers]
    reader.start(open_many, start, 10_000)
    reader.result(timeout=120)
    writer.do(until, lambda: not status()["running"] and not status()["queued"])
    assert writer.do(status)["streams_written"] == 10_000
    for worker, (count_before, rss) in zip(workers, before, strict=True):
        print(f"{worker.name}: {count_before} -> {worker.do(threads)} threads, {(worker.rss() - rss) // MIB} MiB more")
        assert worker.do(threads) <= count_before + THREADS + ATTENDANTS
    reader.do(ping, "w1")
    reader.start(read_each, 70)
    reader.result(timeout=120)
    reader.do(drop_streams)
    writer.do(none_left)
    assert writer.do(count_closed) == 10_001
    shut_down(*workers)


def drop_streams():
    del kept["streams"]


def tensors(size):
    for number in itertools.count():
        yield torch.full((size,), number, dtype=torch.int32)


@pytest.mark.slow
@both_kinds
def test_a_reader_that_stops_holds_the_memory_of_both_level(cluster, transport, start):
    reader, writer = workers = cluster.group(2, transport=transport)
    reader.do(lambda: list(start(count, 1)))
    before = [worker.rss() for worker in workers]
    reader.do(lambda: keep("stream", start, tensors, MIB // 4) is None)
    assert writer.do(held_back) == [16]
    for _ in range(10):
        reader.do(lambda: all(take("stream", 1) for _ in range(200)))
        writer.do(held_back)
    growth = [(worker.rss() - rss) // MIB for worker, rss in zip(workers, before, strict=True)]
    print(f"MiB more after 2,000 items of 1 MiB: {growth}")
    assert max(growth) < 100
    assert writer.do(held_back)[0] <= 2001 + 16
    shut_down(*workers)


def open_and_end(start, rounds):
    for _ in range(rounds):
        assert list(start(lambda: (yield bytes(1000)))) == [bytes(1000)]
        assert next(start(lambda: (yield from itertools.repeat(0)))) == 0
    none_left()
    rpc.rpc_sync("w1", none_left)


@pytest.mark.slow
@both_kinds
def test_streams_that_have_ended_leave_nothing(cluster, start):
    reader, _ = workers = cluster.group(2)
    reader.do(open_and_end, start, 2000)
    before = [worker.rss() for worker in workers]
    for _ in range(5):
        reader.do(open_and_end, start, 2000)
    growth = [(worker.rss() - rss) >> 10 for worker, rss in zip(workers, before, strict=True)]
    print(f"KiB more after 20,000 streams: {growth}")
    assert max(growth) < 4096
    shut_down(*workers)


SIZES = [1, 1, 1000, 1, 30_000, 1, 1, 400_000]


def of_each_size():
    for number, size in enumerate(itertools.cycle(SIZES)):
        yield torch.full((size,), number, dtype=torch.int32)


def check_until_told(start):
    stream, told = start(of_each_size), threading.Event()
    threading.Thread(target=lambda: (wait_for("enough", timeout=200), told.set())).start()
    for (number, size), item in zip(enumerate(itertools.cycle(SIZES)), stream, strict=True):
        assert item.shape == (size,) and item.eq(number).all(), f"item {number} is another"
        if number % 100 == 0:
            post(f"read {number // 100}")
        if told.is_set():
            return number


@pytest.mark.slow
@both_kinds
def test_every_item_comes_once_and_in_order_through_resets(cluster, start):
    hosts = cluster.hosts(2)
    reader, writer = workers = cluster.group(2, hosts=hosts, peer_timeout=600)
    reader.start(check_until_told, start)
    for reset in range(20):
        until(lambda: hosts[reset % 2].reset_links(), "a link to reset")  # noqa: B023
        wait_for(f"read {writer.do(items_sent) // 100 + 1}")
    post("enough")
    print(f"{reader.result()} items through 20 resets")
    shut_down(*workers)


def items_sent():
    return until(lambda: status()["streams"])[0]["items"]
