"""Backward passes that cannot work, and contexts whose workers die."""

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

import farcall
from harness import post, shut_down, stall, status, until, wait_for


def leaf():
    return torch.ones(2, requires_grad=True)


def check_that_a_pass_works(to="w1"):
    x = leaf()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [rpc.rpc_sync(to, torch.mul, (x, 2)).sum()])
        assert dist_autograd.get_gradients(context)[x].tolist() == [2, 2]


def remote_square():
    return rpc.rpc_sync("w1", torch.square, (leaf(),))


def pass_twice(context):
    loss = remote_square().sum()
    for _ in range(2):
        dist_autograd.backward(context, [loss])


MISTAKES = {
    "Could not find autograd context": lambda context: dist_autograd.backward(context + 1, [leaf().sum()]),
    "not a scalar": lambda context: dist_autograd.backward(context, [remote_square()]),
    "requires_grad not set": lambda context: dist_autograd.backward(context, [torch.ones(())]),
    "No tensors": lambda context: dist_autograd.backward(context, []),
    "Error on Node 1: .*second time": pass_twice,
    "Use farcall.autograd.backward": lambda _: remote_square().sum().backward(),
    "do not nest": lambda _: dist_autograd.context().__enter__(),
}


def test_each_mistake_is_named_and_later_passes_work(caller):
    @caller.do
    def _():
        for complaint, mistake in MISTAKES.items():
            with dist_autograd.context() as context, pytest.raises(RuntimeError, match=complaint):
                mistake(context)
            check_that_a_pass_works()


def test_a_tensor_from_an_earlier_context_raises_rather_than_lose_its_gradient(caller):
    @caller.do
    def _():
        with dist_autograd.context():
            stale = remote_square()
        with dist_autograd.context() as context, pytest.raises(RuntimeError, match="Detach"):
            dist_autograd.backward(context, [stale.sum()])


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.action(gradient), None


def relay(x, route, at, action):
    x = rpc.rpc_sync(route[0], relay, (x, route[1:], at, action)) if route else x * 2
    return InBackward.apply(x, action) if rpc.get_worker_info().id == at else x


def train_through_every_worker(at, action):
    with dist_autograd.context() as context:
        post("context", str(context))
        dist_autograd.backward(context, [relay(leaf(), [1, 2, 3], at, action).sum()])


def has_context(context):
    try:
        dist_autograd.get_gradients(context)
    except RuntimeError:
        return False
    return True


def wait_until_released(workers):
    context = int(wait_for("context"))
    until(lambda: not any(worker.do(has_context, context) for worker in workers), "the context to go", timeout=10)
    until(lambda: all(worker.do(passes) == 0 for worker in workers), "the passes to end", timeout=10)


def passes():
    return int(dist_autograd._get_debug_info()["num_current_backward_passes"])


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
def test_an_error_on_any_worker_reaches_the_caller_and_later_passes_work(cluster, transport, kind):
    def refuse(_):
        raise kind("no gradient today")

    workers = cluster.group(4, transport=transport)
    for rank in range(kind is SystemExit, 4):
        with pytest.raises(RuntimeError, match=f"Error on Node {rank}: no gradient today"):
            workers[0].do(train_through_every_worker, rank, refuse)
        wait_until_released(workers)
        workers[0].do(train_through_every_worker, rank, torch.clone)
    shut_down(*workers)


@pytest.mark.parametrize("victim", [0, 2, 3], ids=["the creator", "the busy worker", "a waiting worker"])
def test_a_death_during_backward_fails_the_pass_and_releases_its_context_everywhere(cluster, transport, victim):
    workers = cluster.group(4, transport=transport)
    root = workers[0]
    root.start(train_through_every_worker, 2, stall)
    wait_for("stalled")
    assert all(worker.do(has_context, int(wait_for("context"))) for worker in workers[1:])
    workers.pop(victim).kill()
    if victim != 0:
        error = root.error(timeout=10)
        assert isinstance(error, farcall.rpc.WorkerLostError)
        assert error.worker == f"w{victim}"
    post("resume")
    wait_until_released(workers)
    workers[0].do(check_that_a_pass_works, workers[1].name)


def hold_a_context_open():
    with dist_autograd.context() as context:
        relay(leaf(), [1, 2], None, None)
        post("context", str(context))
        stall()


@pytest.mark.parametrize("victim", [0, 1], ids=["the creator", "the worker in between"])
def test_a_context_is_released_on_a_worker_that_its_creator_never_called(cluster, transport, victim):
    workers = cluster.group(3, transport=transport)
    workers[0].start(hold_a_context_open)
    wait_for("stalled")
    assert workers[2].do(has_context, int(wait_for("context")))
    workers[victim].kill()
    post("resume")
    wait_until_released(workers[2:])


def has_lost(name):
    try:
        rpc.rpc_sync(name, abs, (1,))
    except farcall.rpc.WorkerLostError:
        return True
    return False


def double_on(to, x):
    return rpc.rpc_sync(to, torch.mul, (x, 2))


def double_and_fetch(to, x):
    return rpc.remote(to, torch.mul, (x, 2)).to_here()


def double_by_way_of(to, x):
    return rpc.rpc_sync(to, double_on, ("w1", x))


@pytest.mark.parametrize("route", [double_on, double_and_fetch, double_by_way_of])
@pytest.mark.slow
def test_a_pass_through_a_worker_that_has_lost_the_contexts_creator_raises(cluster, route):
    hosts = cluster.hosts(3)
    creator, _, last = cluster.group(3, hosts=hosts, peer_timeout=2)
    assert not last.do(has_lost, "w0")
    hosts[2].drop(f"ip saddr {hosts[0].address}")
    assert last.do(has_lost, "w0")

    @creator.do
    def _():
        with dist_autograd.context() as context:
            output = rpc.rpc_sync("w1", route, ("w2", leaf()))
            assert output.tolist() == [2, 2]
            with pytest.raises(RuntimeError, match=r"w2 has lost w0|worker w2 is lost"):
                dist_autograd.backward(context, [output.sum()])

    assert last.do(status)["contexts"] == 0
