"""Tensors are right on every stream, with no `record_stream` or synchronize by the user."""

import asyncio

import pytest
import torch

from farcall import autograd, rpc
from farcall.channels._staged import _new_buffer
from farcall.optim import DistributedOptimizer
from harness import echo, gpu, until
from harness.gpu import filled, hold, hold_briefly, let_go

pytestmark = pytest.mark.gpu

BUSY = []


def on_new_stream():
    return torch.cuda.stream(torch.cuda.Stream())


def first(tensor):
    return tensor[0].item()


def fetched(reference):
    return first(reference.to_here())


def read_on_side_stream(tensor):
    with on_new_stream():
        return first(tensor)


def late(value):
    hold_briefly()
    return filled(value)


def late_on_a_stream_left_current(value):
    torch.cuda.set_stream(torch.cuda.Stream())
    return late(value)


def test_a_send_follows_the_current_stream_and_then_any_stream_may_change_the_tensor(mapped):
    @mapped[0].do
    def _():
        assert _new_buffer().is_pinned()
        with on_new_stream():
            tensor = late(1)
            future = rpc.rpc_async("w1", echo, (tensor,))
        with on_new_stream():
            assert first(tensor.zero_()) == 0
            assert future.wait().cpu().eq(1).all()


def test_an_argument_is_complete_on_any_stream(mapped):
    assert mapped[0].do(lambda: rpc.rpc_sync("w1", read_on_side_stream, (filled(5),))) == 5


def test_a_result_follows_the_stream_that_its_function_ended_on(mapped):
    assert mapped[0].do(lambda: first(rpc.rpc_sync("w1", late_on_a_stream_left_current, (3,)))) == 3


def occupy():
    let_go()
    hold()
    BUSY[:] = filled(0, 8), torch.cuda.current_stream().record_event()


def had_to_wait(tensor):
    return BUSY[-1].query()


def test_a_tensor_arrives_while_the_default_stream_is_busy(mapped):
    @mapped[0].do
    def _():
        # The first rounds may allocate, and that waits for the device.
        for _ in range(2):
            rpc.rpc_sync("w1", read_on_side_stream, (filled(5),))
        rpc.rpc_sync("w1", occupy)
        assert not rpc.rpc_sync("w1", had_to_wait, (filled(5),))
        rpc.rpc_sync("w1", let_go)


def arrived(value):
    future = rpc.rpc_async("w1", filled, (value,))
    until(future.done)
    return future


async def awaited(awaitable):
    return await awaitable


def called_back(future, side):
    def take(done):
        with torch.cuda.stream(side):
            return [done.value()]

    with torch.cuda.stream(torch.cuda.default_stream()):
        return future.then(take).wait().pop()


TAKERS = {
    "sync": lambda _: rpc.rpc_sync("w1", filled, (1,)),
    "wait": lambda _: arrived(1).wait(),
    "wait_all": lambda _: torch.futures.wait_all([arrived(1)])[0],
    "await": lambda _: asyncio.run(awaited(arrived(1))),
    "callback": lambda side: called_back(rpc.rpc_async("w1", filled, (1,)), side),
    "then": lambda _: rpc.rpc_async("w1", filled, (1,)).then(lambda done: done.value()).wait(),
    "to_here": lambda _: rpc.remote("w1", filled, (1,)).to_here(),
    "await-reference": lambda _: asyncio.run(awaited(rpc.remote("w1", filled, (1,)))),
}


@pytest.mark.parametrize("taker", TAKERS)
def test_a_result_that_a_side_stream_still_reads_is_not_overwritten_by_the_next(mapped, taker):
    @mapped[0].do
    def _():
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            result, kept = TAKERS[taker](side), torch.empty(1 << 16, device="cuda:0")
            hold_briefly()
            kept.copy_(result)
        del result
        assert [arrived(2).wait().sum().item() for _ in range(3)] == [2 << 16] * 3
        side.synchronize()
        assert kept.cpu().eq(1).all()


def keep_a_copy(tensor):
    kept = torch.empty_like(tensor)
    hold_briefly()
    BUSY.append(kept.copy_(tensor))


def test_an_argument_that_the_default_stream_still_reads_is_not_overwritten_by_the_next(mapped):
    for value in range(3):
        mapped[0].do(lambda value=value: rpc.rpc_sync("w1", keep_a_copy, (filled(value),)))
    assert mapped[1].do(lambda: [first(kept) for kept in busy()]) == [0, 1, 2]


def busy():
    return BUSY


def test_a_result_can_be_taken_in_or_out_of_inference_mode(mapped):
    @mapped[0].do
    def _():
        with torch.inference_mode():
            future = rpc.rpc_async("w1", filled, (1,))
            assert first(future.wait()) == 1
        with on_new_stream():
            assert first(future.wait().add_(1)) == 2


def test_what_a_callback_computes_is_ready_for_the_stream_that_waits(mapped):
    @mapped[0].do
    def _():
        for make in (late, late_on_a_stream_left_current):
            gate = rpc.Future()
            chained = gate.then(lambda _, make=make: make(4))
            gate.set_result(None)
            with on_new_stream():
                assert first(chained.wait()) == 4


def test_a_reference_is_sent_after_the_stream_that_made_it(mapped):
    @mapped[0].do
    def _():
        with on_new_stream():
            reference = rpc.RRef(late(7))
        assert rpc.rpc_sync("w1", fetched, (reference,)) == 7
        assert fetched(rpc.remote("w1", late_on_a_stream_left_current, (8,))) == 8


def test_a_reference_gives_what_the_default_stream_has_written_since(mapped):
    @mapped[0].do
    def _():
        reference = rpc.RRef(weight := filled(1))
        hold_briefly()
        weight.fill_(2)
        assert rpc.rpc_sync("w1", fetched, (reference,)) == 2


def test_a_method_follows_the_stream_that_made_its_value(mapped):
    @mapped[0].do
    def _():
        assert first(rpc.remote("w1", late_on_a_stream_left_current, (6,)).rpc_sync().clone()) == 6


@pytest.mark.parametrize("make", [late, late_on_a_stream_left_current])
def test_the_owner_can_take_its_value_on_any_stream(mapped, make):
    @mapped[0].do
    def _():
        reference = rpc.remote("w0", make, (9,))
        with on_new_stream():
            assert fetched(reference) == 9


class Holder:
    def __init__(self, value):
        self.layers = [{"weight": filled(value)}]


def test_a_value_that_its_owners_side_stream_still_reads_is_not_overwritten(mapped):
    @mapped[0].do
    def _():
        holder, side = Holder(1), torch.cuda.Stream()
        reference = rpc.RRef(holder)
        with torch.cuda.stream(side):
            kept = torch.empty(1 << 16, device="cuda:0")
            weight = reference.local_value().layers[0].pop("weight")
            hold_briefly()
            kept.copy_(weight)
        del weight
        assert first(filled(2)) == 2
        side.synchronize()
        assert first(kept) == 1


def where():
    streams = [torch.cuda.current_stream(device).cuda_stream for device in range(gpu.COUNT)]
    return torch.cuda.current_device(), streams


def stray():
    for device in range(gpu.COUNT):
        torch.cuda.set_stream(torch.cuda.Stream(device))
    return where()


async def stray_and_wait():
    strayed = stray()
    for _ in range(3):
        assert await rpc.rpc_async("w1", where_on_loop) == (0, [0] * gpu.COUNT)
        assert where() == strayed


async def where_on_loop():
    return where()


def test_each_function_starts_on_the_first_device_and_the_default_streams(mapped):
    @mapped[0].do
    def _():
        fresh = (0, [0] * gpu.COUNT)
        assert rpc.rpc_sync("w1", stray) != fresh
        assert rpc.rpc_sync("w1", where) == fresh
        rpc.rpc_sync("w1", torch.cuda.set_device, (gpu.COUNT - 1,))
        assert rpc.rpc_sync("w1", where) == fresh
        rpc.rpc_sync("w1", stray_and_wait)
        assert rpc.rpc_sync("w1", where_on_loop) == fresh
        gate = rpc.Future()
        gate.then(lambda _: stray())
        after = gate.then(lambda _: where())
        gate.set_result(None)
        assert after.wait() == fresh


def test_a_call_leaves_its_callers_device_and_streams_alone(mapped):
    @mapped[0].do
    def _():
        strayed = stray()
        assert first(rpc.rpc_sync("w1", echo, (filled(1),))) == 1
        assert where() == strayed


def product_on_side_streams(left, right):
    outputs = []
    for tensor, factor in ((left, 2), (right, 3)):
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            hold_briefly()
            outputs.append(tensor * factor)
        torch.cuda.current_stream().wait_stream(side)
    return outputs[0] + outputs[1]


def test_gradients_and_a_step_are_right_on_side_streams(mapped):
    @mapped[0].do
    def _():
        weights = [filled(1).requires_grad_() for _ in range(2)]
        optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight) for weight in weights], 1.0, foreach=False)
        torch.cuda.synchronize()
        with on_new_stream(), autograd.context() as context:
            output = rpc.rpc_sync("w1", product_on_side_streams, [weight * 1 for weight in weights])
            autograd.backward(context, [output.sum()])
            with on_new_stream():
                assert [first(autograd.get_gradients(context)[weight]) for weight in weights] == [2, 3]
            optimizer.step(context)
            assert [first(weight) for weight in weights] == [-1, -2]
