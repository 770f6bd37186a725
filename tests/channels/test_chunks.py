"""A channel whose blocks travel in chunks may fail, stall or die half-way."""

import os
import signal

import pytest
import torch
from ways import CHUNKED, exchange, note_and_echo, start_pair

from farcall import rpc
from harness import peek, post, shut_down, stall, wait_for

pytestmark = pytest.mark.parametrize("way", CHUNKED)


def interrupt_next(kind, method, action):
    """In a worker: have a channel's next `send` or `receive` run `action` after its second chunk."""
    original = getattr(kind, method)

    def interrupted(chunks):
        setattr(kind, method, original)
        for number, chunk in enumerate(chunks):
            yield chunk
            if number == 1:
                action()

    if method == "send":
        kind.send = lambda *args: interrupted(original(*args))
    else:
        kind.receive = lambda self, chunks, *rest: original(self, interrupted(chunks), *rest)


def break_down():
    raise OSError("the wire is on fire")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("method", ["send", "receive"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_channel_that_raises_midway_fails_only_that_call(pair, way, rank, method):
    pair[rank].do(interrupt_next, way.kind, method, break_down)
    with pytest.raises(RuntimeError, match=f"{way.channel} raised OSError: the wire is on fire"):
        pair[0].do(exchange, way, note_and_echo)
    pair[0].do(exchange, way)
    in_reply = (rank, method) in [(1, "send"), (0, "receive")]
    assert (peek("ran") is not None) == in_reply


def test_a_callee_that_dies_midway_fails_the_call(cluster, way, transport):
    caller, callee = start_pair(cluster, way, transport)
    callee.do(interrupt_next, way.kind, "send", die)
    with pytest.raises(rpc.WorkerLostError, match="w1"):
        caller.do(exchange, way, timeout=0)
    shut_down(caller)


def test_a_caller_that_dies_midway_runs_nothing(cluster, way, transport):
    caller, callee = start_pair(cluster, way, transport)
    caller.do(interrupt_next, way.kind, "send", stall)
    caller.start(exchange, way, note_and_echo)
    wait_for("stalled")
    caller.kill()
    shut_down(callee)
    assert peek("ran") is None


def test_a_reply_that_stalls_midway_keeps_to_the_timeout(pair, way):
    pair[0].do(exchange, way)
    pair[0].do(torch.distributed.rpc._set_rpc_timeout, 0)
    pair[1].do(interrupt_next, way.kind, "send", stall)
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        pair[0].do(exchange, way, timeout=1)
    post("resume")
    pair[0].do(exchange, way)


def test_ctrl_c_inside_a_channel_reaches_the_caller(pair, way):
    @pair[0].do
    def _():
        for method in ("send", "receive"):
            interrupt_next(way.kind, method, lambda: signal.raise_signal(signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                exchange(way)
            exchange(way)
