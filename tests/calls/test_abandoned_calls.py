"""Calls that nobody waits for any more, and what a function can ask of its call."""

import asyncio
import time

import pytest

from farcall import rpc
from harness import DEADLINE, peek, post, stall, status, until, wait_for


def time_out(caller, callee):
    with pytest.raises(rpc.CallTimeoutError):
        caller.do(rpc.rpc_sync, "w1", post, ("ran",), timeout=0.05)
    # A barrier needs no place, and follows the word of the timeout.
    callee.start(rpc.barrier)
    caller.do(rpc.barrier)
    callee.result()


def die(caller, callee):
    caller.start(rpc.rpc_sync, "w1", post, ("ran",))
    until(lambda: callee.do(status)["queued"])
    caller.kill()
    until(lambda: len(callee.do(rpc.get_worker_infos)) == 1)


@pytest.mark.parametrize("abandon", [time_out, die])
@pytest.mark.parametrize("options", [{}, {"drop_abandoned_calls": True}], ids=["default", "dropping"])
def test_a_queued_call_that_is_abandoned_runs_unless_its_callee_has_chosen_otherwise(cluster, abandon, options):
    caller, callee = cluster.group(2, num_worker_threads=1, **options)
    callee.do(lambda: rpc.rpc_async("w1", stall) and None)
    wait_for("stalled")
    abandon(caller, callee)
    post("resume")
    # With one thread, this runs after whatever was queued.
    callee.do(rpc.rpc_sync, "w1", abs, (1,))
    assert (peek("ran") is None) == bool(options)


def time_left():
    deadline = rpc.current_call().deadline
    return deadline and deadline - time.monotonic()


async def time_left_later():
    await asyncio.sleep(0)
    return await asyncio.to_thread(time_left)


class Clock:
    def time_left(self):
        return time_left()


def test_a_function_knows_its_deadline(caller):
    @caller.do
    def _():
        assert rpc.current_call() is None
        for function in (time_left, time_left_later):
            assert 1000 - DEADLINE < rpc.rpc_sync("w1", function, timeout=1000) < 1001
            assert rpc.rpc_sync("w1", function, timeout=0) is None
        assert 1000 - DEADLINE < rpc.actor("w1", Clock).rpc_sync(timeout=1000).time_left() < 1001


def work():
    call = rpc.current_call()
    post("started", str(call.cancelled()))
    until(call.cancelled)
    post("stopped")


def work_in_a_stream():
    yield from range(5000)
    work()


async def work_in_a_thread():
    await asyncio.to_thread(work)


@pytest.mark.parametrize("function", [work, work_in_a_thread])
def test_a_running_function_sees_a_cancellation(caller, function):
    @caller.do
    def _():
        future = rpc.rpc_async("w1", function)
        assert wait_for("started") == "False"
        assert future.cancel()
        wait_for("stopped")


def test_a_generator_sees_that_its_stream_is_closed(caller):
    @caller.do
    def _():
        with rpc.rpc_stream("w1", work_in_a_stream) as stream:
            assert [next(stream) for _ in range(5000)] == list(range(5000))
            assert wait_for("started") == "False"
        wait_for("stopped")


def test_a_running_function_sees_that_its_caller_is_gone(cluster, transport):
    caller, _ = cluster.group(2, transport=transport)
    caller.start(rpc.rpc_sync, "w1", work)
    assert wait_for("started") == "False"
    caller.kill()
    wait_for("stopped")
