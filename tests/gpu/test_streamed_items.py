"""A stream's items may be on a GPU, and its generator keeps its own device and CUDA stream."""

import asyncio
import contextlib

import pytest
import torch

from farcall import autograd, rpc
from harness import gpu, status, until
from harness.gpu import filled, hold, hold_briefly, let_go

pytestmark = pytest.mark.gpu

HELD = []


async def asynchronously(function, *args):
    for item in function(*args):
        yield item


def plain_stream(function, *args):
    return rpc.rpc_stream("w1", function, args)


def async_stream(function, *args):
    return rpc.rpc_stream("w1", asynchronously, (function, *args))


both_kinds = pytest.mark.parametrize("start", [plain_stream, async_stream], ids=["plain", "async"])


def read_async(stream):
    async def read():
        return [item async for item in stream]

    return asyncio.run(read())


def refill_late(length, mode):
    with torch.cuda.stream(torch.cuda.Stream()), mode():
        tensor = filled(-1)
        for number in range(length):
            hold_briefly()
            yield tensor.fill_(number)
        tensor.fill_(-1)


@both_kinds
def test_an_item_follows_its_generators_stream_and_is_complete_on_any(mapped, start):
    @mapped[0].do
    def _():
        for mode, read in [(torch.inference_mode, list), (contextlib.nullcontext, read_async)]:
            items = read(start(refill_late, 4, mode))
            with torch.cuda.stream(torch.cuda.Stream()):
                assert all(item.is_cuda for item in items)
                assert [item.cpu().unique().tolist() for item in items] == [[0], [1], [2], [3]]


def place():
    return torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream


async def place_on_the_loop():
    return place()


def places(length):
    with torch.cuda.device(gpu.COUNT - 1), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(length):
            yield place()
    yield place()


@both_kinds
def test_a_generators_device_and_stream_follow_it_and_reach_no_other_call(mapped, start):
    @mapped[0].do
    def _():
        stream, seen = start(places, 300), set()
        for _ in range(6):
            seen.update(next(stream) for _ in range(50))
            assert rpc.rpc_sync("w1", place) == rpc.rpc_sync("w1", place_on_the_loop) == (0, 0)
        [(device, address)] = seen
        assert device == gpu.COUNT - 1 and address != 0
        assert list(stream) == [(0, 0)]


def yield_from_a_held_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield filled(0)
        HELD.append(torch.cuda.current_stream())
        tensor = filled(1)
        hold()
        yield tensor


async def release():
    return bool(HELD) and let_go(HELD[0]) is None


def test_an_item_that_waits_for_its_device_does_not_hold_the_event_loop(mapped):
    @mapped[0].do
    def _():
        stream = async_stream(yield_from_a_held_stream)
        until(lambda: rpc.rpc_sync("w1", release))
        assert [item[0].item() for item in stream] == [0, 1]


def multiples(x, length):
    for factor in range(length):
        yield x * factor


@both_kinds
def test_items_on_a_gpu_carry_gradients_and_may_be_left_unread(mapped, start):
    @mapped[0].do
    def _():
        x = filled(1, 1024).requires_grad_()
        with autograd.context() as context, start(multiples, x, 1000) as stream:
            autograd.backward(context, [sum(next(stream) for _ in range(5)).sum()])
            assert autograd.get_gradients(context)[x].cpu().eq(10).all()
        until(lambda: not rpc.rpc_sync("w1", status)["streams"], "the generator to close")
