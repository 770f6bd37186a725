"""How a reader waits: on an event loop, on several threads, and through Ctrl-C."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from streaming import count, held_back, keep, kept_stream, plain_stream, read_async, streams, take

from farcall import rpc
from harness import peek, post, stall, status, until, wait_for


def stall_between():
    yield 0
    stall()
    yield from (rpc.RRef(number) for number in range(1, 50))


def values(references):
    return [reference.to_here() for reference in references]


def test_a_cancelled_wait_loses_no_item_and_keeps_their_order(reader):
    @reader.do
    def _():
        async def give_up(stream):
            waiting = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting

        keep("stream", plain_stream, stall_between)
        asyncio.run(give_up(kept_stream("stream")))
        post("resume")
        assert values(take("stream")) == list(range(1, 50))


def test_a_task_whose_items_are_all_there_lets_others_run(reader):
    @reader.do
    def _():
        async def read(stream):
            other = asyncio.create_task(asyncio.sleep(0))
            assert [item async for item in stream] == list(range(60))
            assert other.done()

        stream = plain_stream(count, 60)
        wait_for("closed")
        until(lambda: not streams(), "the end to arrive")
        asyncio.run(read(stream))


def test_threads_and_tasks_can_share_a_stream(reader):
    @reader.do
    def _():
        async def read(stream):
            return [item async for item in stream]

        async def read_together(stream):
            return await asyncio.gather(*(read(stream) for _ in range(4)))

        with ThreadPoolExecutor(4) as pool:
            by_threads = list(pool.map(list, [plain_stream(count, 5000)] * 4))
        for shares in (by_threads, asyncio.run(read_together(plain_stream(count, 5000)))):
            assert sorted(item for share in shares for item in share) == list(range(5000))


@pytest.mark.parametrize("read", [list, read_async])
def test_close_ends_a_wait_on_another_thread(cluster, read):
    @cluster.group(2)[0].do
    def _():
        keep("stream", plain_stream, stall_between)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(read, kept_stream("stream"))
            wait_for("stalled")
            kept_stream("stream").close()
            assert waiting.result() == []


def announce_and_read(read):
    keep("stream", plain_stream, stall_between)
    post("reading")
    read(kept_stream("stream"))


@pytest.mark.parametrize("read", [list, read_async])
def test_ctrl_c_ends_a_wait_and_the_stream_goes_on(cluster, read):
    reader, _ = cluster.group(2, rpc_timeout=0)
    reader.start(announce_and_read, read)
    wait_for("reading")
    reader.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in str(reader.error())
    post("resume")
    assert reader.do(lambda: values(take("stream"))) == list(range(1, 50))


def interrupt_then_yield(pid):
    yield 0
    wait_for("reading")
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING, "the reader to wait")
    os.kill(pid, signal.SIGINT)
    yield from (1, 2)


def test_ctrl_c_just_before_an_item_does_not_cost_it(cluster):
    @cluster.group(2)[0].do
    def _():
        stream = plain_stream(interrupt_then_yield, os.getpid())
        assert next(stream) == 0
        with pytest.raises(KeyboardInterrupt):
            post("reading")
            next(stream)
        assert list(stream) == [1, 2]


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    wait_for("never")


class Interrupting:
    def __reduce__(self):
        return interrupt, ()


def test_a_stream_whose_item_is_cut_off_by_ctrl_c_does_not_seem_whole(cluster):
    @cluster.group(2)[0].do
    def _():
        stream = plain_stream(lambda: [Interrupting(), 1])
        with pytest.raises(KeyboardInterrupt):
            next(stream)
        with pytest.raises(RuntimeError, match="ended early"):
            next(stream)


def until_a_call_has_run():
    while peek("called") is None:
        yield until(lambda: status()["queued"], "a call to be queued")


def test_a_generator_lets_a_call_have_the_only_thread_between_two_items(cluster):
    @cluster.group(2, num_worker_threads=1)[0].do
    def _():
        stream = plain_stream(until_a_call_has_run)
        rpc.rpc_sync("w1", post, ("called",))
        assert len(list(stream)) <= 1


def test_a_generator_runs_ahead_by_a_bounded_count_and_size(reader):
    @reader.do
    def _():
        with plain_stream(count):
            assert rpc.rpc_sync("w1", held_back) == [64]
            with plain_stream(lambda: (bytes(5 << 20) for _ in range(100))):
                assert sorted(rpc.rpc_sync("w1", held_back, (2,))) == [4, 64]
        until(lambda: not rpc.rpc_sync("w1", streams))
        keep("stream", plain_stream, count)
        take("stream", 19_999)
        assert rpc.rpc_sync("w1", held_back)[0] <= 20_000 + 1024
