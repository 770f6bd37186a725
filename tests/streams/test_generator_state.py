"""What a generator sets follows it from thread to thread, and reaches no other call."""

import contextlib
import contextvars
import itertools

import pytest
import torch
from streaming import async_stream, both_kinds, held_back, plain_stream

from farcall import rpc
from harness import post, shut_down, wait_for

VARIABLE = contextvars.ContextVar("variable", default="unset")
ONE = torch.ones(1, 1)


@contextlib.contextmanager
def variable():
    token = VARIABLE.set("set")
    try:
        yield
    finally:
        VARIABLE.reset(token)


MODES = {
    "nothing": list,
    "no grad": lambda: [torch.no_grad()],
    "inference": lambda: [torch.inference_mode()],
    "inference with grad": lambda: [torch.inference_mode(), torch.enable_grad()],
    "autocast": lambda: [torch.autocast("cpu", torch.float16, cache_enabled=False)],
    "autocast undone": lambda: [torch.autocast("cpu", torch.float16), torch.autocast("cpu", enabled=False)],
    "inference and autocast": lambda: [torch.autocast("cpu"), torch.inference_mode()],
    "device": lambda: [torch.device("meta")],
    "variable": lambda: [variable()],
}


def state():
    product, device = ONE @ ONE, torch.empty(0).device
    torch.autocast_increment_nesting()
    autocast = torch.autocast_decrement_nesting(), torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()
    return torch.is_grad_enabled(), product.is_inference(), product.dtype, device, autocast, VARIABLE.get()


async def state_on_the_loop():
    return state()


@contextlib.contextmanager
def entered(mode):
    with contextlib.ExitStack() as stack:
        for manager in MODES[mode]():
            stack.enter_context(manager)
        yield


def states(mode, length):
    with entered(mode):
        for _ in range(length):
            yield state()
    yield state()


@both_kinds
@pytest.mark.parametrize("threads", [1, 4])
def test_each_generator_keeps_its_own_state(cluster, start, threads):
    workers = cluster.group(2, num_worker_threads=threads)

    @workers[0].do
    def _():
        clean, expected = state(), {}
        for mode in MODES:
            with entered(mode):
                expected[mode] = state()
        streams = {mode: start(states, mode, 200) for mode in MODES}
        for _ in range(4):
            for mode, stream in streams.items():
                assert set(itertools.islice(stream, 50)) == {expected[mode]}, mode
                assert rpc.rpc_sync("w1", state) == rpc.rpc_sync("w1", state_on_the_loop) == clean, mode
        assert all(list(stream) == [clean] for stream in streams.values())

    shut_down(*workers)


def report_at_the_end(mark):
    with entered("inference and autocast"), variable():
        first = state()
        try:
            yield from itertools.count()
        finally:
            post(mark, str(state() == first))


def occupy():
    post("occupied")
    wait_for("never")


def stop_in_a_mode_of_its_own():
    with entered("autocast"), entered("no grad"):
        before = state()
        rpc.shutdown(graceful=False)
        assert state() == before


@pytest.mark.parametrize("pool", ["free", "occupied"])
def test_a_generator_winds_up_in_its_own_state_at_an_abrupt_shutdown(cluster, pool):
    reader, writer = cluster.group(2, num_worker_threads=1)

    @reader.start
    def _():
        with plain_stream(report_at_the_end, "plain"), async_stream(report_at_the_end, "async"):
            wait_for("held back")
            if pool == "occupied":
                rpc.rpc_async("w1", occupy)
            wait_for("never")

    writer.do(held_back, 2)
    post("held back")
    if pool == "occupied":
        wait_for("occupied")
    writer.do(stop_in_a_mode_of_its_own)
    assert (wait_for("plain"), wait_for("async")) == ("True", "True")
