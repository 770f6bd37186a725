"""Gradients that torch's RPC loses silently, and a death in the middle of a backward pass."""

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

from harness import post, stall, until, wait_for


class Tagged(torch.Tensor):
    pass


def leaf_of(sent):
    return sent.weight if isinstance(sent, torch.nn.Module) else sent


def scale(sent, factor):
    return (leaf_of(sent) * factor).as_subclass(torch.Tensor)


SENT = {
    "tensor": lambda: torch.ones(2, requires_grad=True),
    "Parameter": lambda: torch.nn.Parameter(torch.ones(2)),
    "subclass": lambda: torch.ones(2).as_subclass(Tagged).requires_grad_(),
    "module": lambda: torch.nn.Linear(2, 1, bias=False),
}


@pytest.mark.parametrize("make", SENT.values(), ids=SENT)
def test_gradients_flow_back_to_whatever_was_sent(caller, make):
    @caller.do
    def _():
        sent = make()
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [rpc.rpc_sync("w1", scale, (sent, 3)).sum()])
            assert dist_autograd.get_gradients(context)[leaf_of(sent)].flatten().tolist() == [3, 3]


@pytest.mark.parametrize("unused_calls", [0, 1])
def test_a_call_that_stays_out_of_the_loss_does_not_change_the_gradients(caller, unused_calls):
    @caller.do
    def _():
        x = torch.ones(2, requires_grad=True)
        with dist_autograd.context() as context:
            loss = rpc.rpc_sync("w1", scale, (x, 4)).sum()
            for _ in range(unused_calls):
                rpc.rpc_sync("w1", scale, (x, 9))
            dist_autograd.backward(context, [loss])
            assert dist_autograd.get_gradients(context)[x].tolist() == [4, 4]


class StallInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return stall(gradient)


def relay_through_w3(x):
    return StallInBackward.apply(rpc.rpc_sync("w3", torch.mul, (x, 2)))


def train_through_every_worker():
    with dist_autograd.context() as context:
        post("context", str(context))
        doubled = rpc.rpc_sync("w1", torch.mul, (torch.ones(4, requires_grad=True), 2))
        dist_autograd.backward(context, [rpc.rpc_sync("w2", relay_through_w3, (doubled,)).sum()])


def has_context(context):
    try:
        dist_autograd.get_gradients(context)
    except RuntimeError:
        return False
    return True


def test_a_death_during_backward_fails_the_pass_and_releases_its_context_everywhere(cluster, transport):
    root, near, victim, far = cluster.group(4, transport=transport)
    root.start(train_through_every_worker)
    wait_for("stalled")
    context = int(wait_for("context"))
    assert near.do(has_context, context)
    assert far.do(has_context, context)
    victim.kill()
    assert isinstance(root.error(timeout=10), RuntimeError)
    until(lambda: not any(w.do(has_context, context) for w in (root, near, far)), "the context to go", timeout=10)
