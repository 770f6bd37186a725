"""Whatever ends a stream early closes its generator, and no reader takes it for a whole one."""

import asyncio
import contextlib
import itertools
import os
import threading

import pytest
import torch
from streaming import (
    both_kinds,
    count,
    count_async,
    held_back,
    keep,
    kept_stream,
    none_left,
    plain_stream,
    read_async,
    streams,
    take,
    unkeep,
)

from farcall import rpc
from harness import MIB, peek, ping, post, shut_down, stall, status, until, wait_for

both_groups = pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])


async def wait_for_ever(mark):
    try:
        yield 0
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        post(mark)


GENERATORS = {
    "plain": lambda mark: count(mark=mark),
    "async": lambda mark: count_async(mark=mark),
    "waiting": wait_for_ever,
    "passed on": lambda mark: plain_stream(count, None, mark),
}


def generate(name, mark):
    return GENERATORS[name](mark)


def open_each_kind():
    for name in GENERATORS:
        assert keep(name, plain_stream, generate, name, name) == 0


def by_close(stream):
    stream.close()
    stream.close()
    assert list(stream) == read_async(stream) == []
    return stream


def by_with(stream):
    with stream:
        return stream


def by_async_with(stream):
    async def leave():
        async with stream:
            return stream

    return asyncio.run(leave())


def by_dropping(stream):
    return None


def test_closing_or_dropping_a_stream_closes_its_generator(caller):
    @caller.do
    def _():
        for name, end in itertools.product(GENERATORS, (by_close, by_with, by_async_with, by_dropping)):
            mark = f"{name} {end.__name__}"
            keep("stream", plain_stream, generate, name, mark)
            _stream = end(unkeep("stream"))
            wait_for(mark)
        none_left()
        rpc.rpc_sync("w1", none_left)


def stall_then_yield():
    try:
        yield 0
        yield stall()
        post("went on")
    finally:
        post("closed")


def test_close_does_not_wait_and_the_generator_closes_at_its_next_yield(cluster):
    reader, writer = cluster.group(2)
    reader.do(keep, "stream", plain_stream, stall_then_yield)
    wait_for("stalled")
    reader.do(lambda: (kept_stream("stream").close(), ping("w1")))
    assert peek("closed") is None
    post("resume")
    wait_for("closed")
    writer.do(none_left)
    assert peek("went on") is None


@pytest.mark.parametrize("size", [1, 8 * MIB])
def test_a_stream_that_is_closed_before_its_request_has_arrived_leaves_nothing(cluster, transport, size):
    reader, writer = cluster.group(2, transport=transport)
    reader.do(ping, "w1")
    writer.stop()
    reader.do(lambda: plain_stream(lambda _: count(), torch.ones(size)).close())
    writer.resume()
    reader.do(ping, "w1")
    writer.do(none_left)


def refuse_to_close():
    with contextlib.suppress(GeneratorExit):
        yield from count(mark="refused")
    yield "again"


def fail_to_close():
    try:
        yield from count(mark="failed")
    finally:
        raise ValueError("in its cleanup")


@both_kinds
def test_a_generator_that_closes_badly_harms_nothing(cluster, start):
    reader, writer = workers = cluster.group(2)
    for function, mark in [(refuse_to_close, "refused"), (fail_to_close, "failed")]:
        reader.do(keep, "stream", start, function)
        reader.do(lambda: kept_stream("stream").close())
        wait_for(mark)
    writer.do(none_left)
    shut_down(*workers)
    assert "in its cleanup" in writer.output()


def test_the_readers_death_closes_its_generators(cluster, transport):
    reader, writer = cluster.group(2, transport=transport)
    reader.do(open_each_kind)
    reader.kill()
    for name in GENERATORS:
        wait_for(name)
    writer.do(none_left)


@pytest.mark.parametrize("read", [next, lambda stream: asyncio.run(stream.__anext__())], ids=["for", "async for"])
def test_the_writers_death_comes_after_the_items_that_had_arrived(cluster, transport, read):
    reader, writer = cluster.group(2, transport=transport)
    reader.do(keep, "stream", plain_stream, count)
    reader.do(until, lambda: streams()[0]["unread"] == 63)
    writer.kill()

    @reader.do
    def _():
        none_left()
        assert [read(kept_stream("stream")) for _ in range(63)] == list(range(1, 64))
        with pytest.raises(rpc.WorkerLostError, match="w1"):
            read(kept_stream("stream"))


def check_that_each_was_cut_short(error=rpc.RpcError):
    for name in GENERATORS:
        with pytest.raises(error, match=r"shut|w1"):
            take(name)


@both_groups
def test_a_graceful_shutdown_closes_idle_streams(cluster, transport, dynamic):
    reader, writer = cluster.group(2, transport=transport, dynamic=dynamic, rpc_timeout=0)
    reader.do(open_each_kind)
    shut_down(*[writer] if dynamic else [writer, reader])
    assert [name for name in GENERATORS if peek(name) is None] == []
    reader.do(check_that_each_was_cut_short, rpc.WorkerLostError if dynamic else rpc.RpcError)


@both_groups
def test_the_writers_abrupt_shutdown_closes_its_generators_before_its_process_ends(cluster, dynamic):
    reader, writer = cluster.group(2, dynamic=dynamic, rpc_timeout=0)
    reader.do(open_each_kind)
    writer.start(lambda: (rpc.shutdown(graceful=False), os._exit(0)))
    for name in GENERATORS:
        wait_for(name)
    reader.do(check_that_each_was_cut_short, rpc.WorkerLostError)


@pytest.mark.parametrize(("dynamic", "graceful"), [(False, False), (True, False), (True, True)])
def test_the_readers_shutdown_closes_its_generators(cluster, dynamic, graceful):
    reader, writer = cluster.group(2, dynamic=dynamic, rpc_timeout=0)
    reader.do(open_each_kind)
    reader.do(rpc.shutdown, graceful)
    for name in GENERATORS:
        wait_for(name)
    reader.do(check_that_each_was_cut_short)
    writer.do(none_left)
    shut_down(writer)


def read_on_threads():
    """Each kind of generator has a reader of each kind, which goes on until its stream fails."""

    async def drain(stream):
        async for _ in stream:
            pass

    def run(read, stream, mark):
        with pytest.raises(RuntimeError):
            read(stream)
        post(f"{mark} failed")

    reads = {"for": lambda stream: sum(stream), "async for": lambda stream: asyncio.run(drain(stream))}
    marks = []
    for (way, read), name in itertools.product(reads.items(), GENERATORS):
        marks.append(mark := f"{way} {name}")
        keep(mark, plain_stream, generate, name, mark)
        threading.Thread(target=run, args=(read, kept_stream(mark), mark)).start()
    return marks


@pytest.mark.parametrize("leaving", ["both", "reader", "writer"])
def test_endless_streams_that_are_being_read_do_not_hold_up_a_shutdown(cluster, leaving):
    reader, writer = cluster.group(2, dynamic=leaving != "both", rpc_timeout=0)
    marks = reader.do(read_on_threads)
    shut_down(*{"both": [reader, writer], "reader": [reader], "writer": [writer]}[leaving])
    for mark in marks:
        wait_for(mark)
        wait_for(f"{mark} failed")


def test_a_worker_that_waits_in_shutdown_still_streams(cluster):
    reader, writer = cluster.group(2)
    reader.do(keep, "stream", plain_stream, count, 5000)
    writer.do(held_back)
    writer.start(rpc.shutdown)
    reader.do(until, lambda: rpc.rpc_sync("w1", status)["in_shutdown"])
    assert reader.do(take, "stream") == list(range(1, 5000))
    shut_down(reader)
    writer.result()


def test_aclosing_closes_the_generator(reader):
    async def read_one():
        async with contextlib.aclosing(stream := kept_stream("open")):
            return await anext(stream)

    reader.do(keep, "open", plain_stream, count)
    assert reader.do(lambda: asyncio.run(read_one())) == 1
    wait_for("closed")


@pytest.mark.parametrize("generator", [count, count_async])
def test_a_plain_call_of_a_generator_points_to_streams(reader, generator):
    with pytest.raises(TypeError, match=r"generator' object\. To get a generator's items, use rpc_stream"):
        reader.do(rpc.rpc_sync, "w1", generator)
