"""Ctrl-C ends every wait, and the worker goes on."""

import asyncio
import os
import random
import signal
import threading

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

import farcall
from harness import echo, ping, post, stall, wait_for


def stalled():
    return rpc.rpc_async("w1", stall)


def stall_in_backward(x):
    y = x * 2
    y.register_hook(stall)
    return y


def backward():
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [rpc.rpc_sync("w1", stall_in_backward, (torch.ones((), requires_grad=True),))])


async def awaited():
    await stalled()


WAITS = {
    "rpc_sync": lambda: rpc.rpc_sync("w1", stall),
    "wait": lambda: stalled().wait(),
    "then": lambda: stalled().then(echo).wait(),
    "wait_all": lambda: torch.futures.wait_all([stalled(), torch.futures.Future()]),
    "collect_all": lambda: torch.futures.collect_all([stalled()]).wait(),
    "as_completed": lambda: list(farcall.rpc.as_completed([stalled()])),
    "await": lambda: asyncio.run(awaited()),
    "to_here": lambda: rpc.remote("w1", stall).to_here(),
    "local_value": lambda: rpc.remote("w0", stall).local_value(),
    "proxy": lambda: rpc.remote("w1", stall).rpc_sync().anything(),
    "barrier": lambda: (stalled(), farcall.rpc.barrier()),
    "backward": backward,
    "shutdown": lambda: (stalled(), rpc.shutdown()),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_ends_a_wait(cluster, name):
    caller, _ = cluster.group(2, rpc_timeout=0)
    caller.start(WAITS[name])
    wait_for("stalled")
    caller.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in str(caller.error(timeout=10))
    post("resume")
    if name != "shutdown":
        caller.do(ping, "w1")


@pytest.mark.parametrize("call", [rpc.rpc_sync, lambda *call: rpc.rpc_async(*call).wait()], ids=["sync", "async"])
def test_ctrl_c_is_never_lost_in_a_busy_loop(cluster, call):
    @cluster.group(2)[0].do
    def _():
        draw = random.Random(0)
        for _ in range(50):
            timer = threading.Timer(draw.uniform(0.001, 0.005), os.kill, (os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while timer.is_alive():
                    assert call("w1", echo, (5,)) == 5
            timer.join()
