"""Runs one forward pass through calls and without, and compares the gradients."""

import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc


def gradients_of(forward):
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [forward().sum()])
        return dist_autograd.get_gradients(context)


def on_w1(function, *args):
    return rpc.rpc_sync("w1", function, args)


def here(function, *args):
    return function(*args)


def check_against_local(forward, leaves):
    """`forward(call)` runs once through `on_w1` and once through `here`."""
    found = gradients_of(lambda: forward(on_w1))
    assert [leaf.grad for leaf in leaves] == [None] * len(leaves)
    forward(here).sum().backward()
    torch.testing.assert_close([found.get(leaf) for leaf in leaves], [leaf.grad for leaf in leaves])
