"""What goes wrong on the loop of the `async def` handlers, and how it shows."""

import asyncio
import logging
import sys
import threading

import pytest

from farcall import rpc
from farcall.rpc import _watchdog
from harness import post, shut_down, stall, until


async def await_a_cancelled_task():
    task = asyncio.create_task(asyncio.Event().wait())
    asyncio.get_running_loop().call_soon(task.cancel)
    await task


async def cancel_own_task():
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


@pytest.mark.parametrize("handler", [await_a_cancelled_task, cancel_own_task])
def test_a_cancellation_that_the_caller_did_not_ask_for_arrives_with_its_traceback(caller, handler):
    @caller.do
    def _():
        for call in (lambda: rpc.rpc_sync("w1", handler), lambda: rpc.remote("w1", handler).to_here()):
            with pytest.raises(RuntimeError, match=rf"(?s)line \d+, in {handler.__name__}.*CancelledError"):
                call()


async def hog_the_loop(reference):
    return reference.local_value()


def log_impatiently():
    _watchdog._PATIENCE = 0.05
    logging.getLogger("farcall").addHandler(logging.StreamHandler(sys.__stderr__))


def test_the_log_names_a_handler_that_blocks_the_loop(cluster):
    caller, callee = cluster.group(2)
    callee.do(log_impatiently)
    caller.start(lambda: rpc.rpc_sync("w1", hog_the_loop, (rpc.remote("w1", stall, (5,)),)))
    until(lambda: "return reference.local_value()" in callee.output())
    assert "hog_the_loop has held the event loop" in callee.output()
    post("resume")
    assert caller.result() == 5
    shut_down(caller, callee)
    until(lambda: callee.do(lambda: not any(thread.name.startswith("farcall") for thread in threading.enumerate())))
