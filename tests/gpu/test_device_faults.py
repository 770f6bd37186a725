"""A device that is busy or full fails or delays only the calls that need it."""

import signal
import threading

import pytest
import torch

from farcall import rpc
from harness import MIB, echo, post, until, wait_for
from harness.gpu import filled, hold, let_go

pytestmark = pytest.mark.gpu

KEPT = []


def exchange(value, size=1 << 16, **options):
    assert rpc.rpc_sync("w1", echo, (filled(value, size),), **options).cpu().eq(value).all()


def test_a_send_that_waits_for_the_device_keeps_to_its_timeout(mapped):
    @mapped[0].do
    def _():
        exchange(1)
        tensor, side = filled(2), torch.cuda.Stream()
        torch.cuda.synchronize()
        hold(side)
        with torch.cuda.stream(side):
            with pytest.raises(RuntimeError, match=r"RPC ran for more than its timeout.*echo on w1"):
                rpc.rpc_sync("w1", echo, (tensor,), timeout=0.2)
            future = rpc.rpc_async("w1", echo, (tensor,), timeout=0.2)
        with pytest.raises(RuntimeError, match="RPC ran for more than its timeout"):
            future.wait()
        # The copies that were given up are still queued, and must not land in this one.
        queued = rpc.remote("w1", echo, (filled(3),))
        let_go(side)
        assert queued.to_here().cpu().eq(3).all()


def test_ctrl_c_ends_a_wait_for_the_device(mapped):
    @mapped[0].do
    def _():
        exchange(1)
        hold()
        tensor = filled(2)
        main = threading.get_ident()
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_sync("w1", echo, (tensor,), timeout=0)
        let_go()
        exchange(3)


def test_a_worker_serves_calls_while_it_waits_for_the_device(mapped):
    def send_held():
        exchange(1)
        hold()
        post("held")
        return rpc.rpc_sync("w1", echo, (filled(2),)).cpu().eq(2).all().item()

    mapped[0].start(send_held)
    wait_for("held")
    assert mapped[1].do(rpc.rpc_sync, "w0", abs, (-1,)) == 1
    assert not mapped[0].done()
    mapped[1].do(rpc.rpc_sync, "w0", let_go)
    assert mapped[0].result()


async def answer_late():
    KEPT[:] = filled(4), torch.ones(3), filled(0)
    torch.cuda.synchronize()
    hold()
    post("held")
    return KEPT[0].add_(1), KEPT[1]


async def change_what_was_returned():
    # The simulator computes `zero_` at once, after all the work that is held. A plain copy only joins the queue.
    KEPT[0].copy_(KEPT[2])
    KEPT[1].zero_()


def test_a_coroutine_whose_result_waits_for_the_device_does_not_hold_the_event_loop(mapped):
    @mapped[0].do
    def _():
        exchange(1)
        # On a real GPU, a kernel's first launch waits for the others.
        rpc.rpc_sync("w1", lambda: filled(1).add_(1).clone())
        future = rpc.rpc_async("w1", answer_late)
        wait_for("held")
        rpc.rpc_sync("w1", change_what_was_returned)
        assert not future.done()
        rpc.rpc_sync("w1", let_go)
        until(future.done)
        on_device, on_host = future.wait()
        assert on_device.cpu().eq(5).all() and on_host.eq(1).all()


def allow(size):
    """Let torch have only `size` bytes of the device."""
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.get_device_properties(0).total_memory)


@pytest.mark.parametrize("full", [0, 1], ids=["caller", "callee"])
def test_a_device_with_no_room_for_a_tensor_fails_that_call_with_torchs_error(mapped, full):
    mapped[full].do(allow, 24 * MIB)

    @mapped[0].do
    def _():
        with pytest.raises(torch.OutOfMemoryError, match=f"w{full} .*CUDA out of memory") as raised:
            rpc.rpc_sync("w1", echo, (filled(1, 8 * MIB),)) if full else rpc.rpc_sync("w1", filled, (1, 8 * MIB))
        assert isinstance(raised.value, MemoryError)
        exchange(2)
