"""A worker goes on with whichever gradient comes first, and is charged only for the time in which it works."""

import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import rpc

from farcall import autograd
from farcall.autograd._gates import Gates, lowest_other_number
from farcall.rpc import CallTimeoutError
from harness import DEADLINE, post, shut_down, stall, status, until, wait_for
from training.comparing import gradients_of, on_w1

weight = torch.nn.Parameter(torch.ones(1))
seen = []


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(count=st.integers(2, 70), in_any_order=st.booleans(), draw=st.randoms())
def test_the_engine_runs_each_gates_nodes_right_after_it_opens(count, in_any_order, draw):
    shut, opened, ran, reaches = list(range(count)), [], [], []
    messages = [[weight.sum() for _ in range(draw.randint(1, 2))] for _ in shut]
    for index, tokens in enumerate(messages):
        for token in tokens:
            token.register_hook(lambda _, index=index: ran.append((index, opened[-1])))

    def receive(reach):
        reaches.append(reach)
        opened.append(shut.pop(position := draw.randrange(reach)))
        return position

    gates = Gates(messages, receive, in_any_order)
    torch.autograd.grad(gates.heads, weight)
    assert ran == [(index, index) for index in opened for _ in messages[index]]
    assert shut == []
    assert all(token.grad_fn._sequence_nr() >= lowest_other_number(count) for token in messages[0])
    if not in_any_order:
        assert reaches == [1] * count
    elif count <= 17:
        assert reaches == list(range(count, 0, -1))


def test_a_share_that_was_overtaken_often_gets_the_links_for_that_next_time():
    def overtake_all(count):
        reaches = []

        def take_oldest(reach):
            reaches.append(reach)
            return reach - 1

        torch.autograd.grad(Gates([[weight.sum()] for _ in range(count)], take_oldest, True).heads, weight)
        return reaches

    with mock.patch.dict("farcall.autograd._gates._most_passed", {(100).bit_length(): 0}):
        assert [overtake_all(100) == list(range(100, 0, -1)) for _ in range(3)] == [False, False, True]


def hold_until(tensor, mark):
    def hold(_):
        wait_for(mark)

    tensor = tensor * 1
    tensor.register_hook(hold)
    return tensor


def pass_micro_batches(order):
    """Each comes back from a worker of its own, only once the one before it has gone through the shared stage."""
    batches = [torch.ones(1, requires_grad=True) for _ in order]
    outputs = []
    for index, x in enumerate(batches):
        entering, turn = x * 1, order.index(index)
        entering.register_hook(lambda _, turn=turn: post(f"{order} {turn + 1}"))
        hidden = on_w1(stage, entering)
        outputs.append(rpc.rpc_sync(2 + index, hold_until, (hidden, f"{order} {turn}")))
    post(f"{order} 0")
    return sum(outputs)


def stage(x):
    return x * weight


def watch_weight():
    weight.register_hook(lambda gradient: seen.append(gradient.item()))
    weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.item()))


def what_was_seen():
    return seen


def test_micro_batches_go_through_in_any_order_and_hooks_see_the_whole_gradient(cluster):
    workers = cluster.group(6)
    workers[1].do(watch_weight)
    orders = [[0, 1, 2, 3], [3, 2, 1, 0], random.Random(0).sample(range(4), 4)]
    for order in orders:
        workers[0].do(lambda order=order: len(gradients_of(lambda: pass_micro_batches(order))))
    assert workers[1].do(what_was_seen) == [4, 4] * len(orders)
    shut_down(*workers)


class Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient / 2


def delay(tensor, factor, seconds):
    tensor = tensor * factor
    tensor.register_hook(lambda _: time.sleep(seconds))
    return tensor


def reduce_in_backward(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    leaves = [torch.ones(1, requires_grad=True) for _ in range(2)]

    def forward():
        # On each rank the gradient of another branch comes first.
        calls = [(2 + 2 * rank + i, (Averaged.apply(x), 10**i, 0.1 * (i == rank))) for i, x in enumerate(leaves)]
        return sum(rpc.rpc_sync(to, delay, arguments) for to, arguments in calls)

    found = gradients_of(forward)
    return [found[x].item() for x in leaves]


def test_collectives_in_a_backward_pass_keep_one_order_on_all_ranks(cluster, tmp_path):
    replicas = cluster.group(6)[:2]
    for rank, replica in enumerate(replicas):
        replica.start(reduce_in_backward, rank, tmp_path)
    assert [replica.result() for replica in replicas] == [[1, 10], [1, 10]]


def onward(x, route):
    return rpc.rpc_sync(route[0], onward, (x * 2, route[1:])) if route else x * 2


def test_a_pass_starts_without_asking_who_takes_part(cluster):
    first, *others = cluster.group(4)

    @first.do
    def _():
        def run():
            with autograd.context() as context:
                x = rpc.remote("w2", stage, (torch.ones(1),)).to_here()
                loss = onward(x, [1, 2, 3]) * 1
                loss.register_hook(lambda _: post("running"))
                stall()
                autograd.backward(context, [loss])
                post("ended")

        threading.Thread(target=run).start()

    wait_for("stalled")
    for worker in others:
        worker.stop()
    post("resume")
    wait_for("running")
    for worker in others:
        worker.resume()
    wait_for("ended")


def slowly(x, route, seconds):
    return delay(rpc.rpc_sync(route[0], slowly, (x, route[1:], seconds)) if route else x, 2, seconds)


def test_time_without_work_is_charged_to_nobody(cluster):
    workers = cluster.group(4)
    x = torch.ones(1, requires_grad=True)

    @workers[0].do
    def _():
        with autograd.context() as context:
            loss = delay(rpc.rpc_sync("w1", slowly, (x, [2, 3], 0.9)), 1, 2.1)
            for rank in (3, 2, 1, 0):
                rpc.rpc_sync(rank, rpc._set_rpc_timeout, (2,))
            autograd.backward(context, [loss])
            assert autograd.get_gradients(context)[x] == 8


def stuck(x):
    x = x * 1
    x.register_hook(lambda _: stall())
    return x


@pytest.mark.parametrize("is_stopped", [False, True], ids=["busy", "stopped"])
def test_a_worker_that_is_over_its_time_fails_the_pass_and_is_named(cluster, is_stopped):
    workers = cluster.group(3)

    def run():
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", stuck, (rpc.rpc_sync("w2", stage, (torch.ones(1),)),))
            rpc._set_rpc_timeout(1)
            autograd.backward(context, [loss])

    workers[0].start(run)
    wait_for("stalled")
    if is_stopped:
        workers[1].stop()
    with pytest.raises(CallTimeoutError, match="backward on w1"):
        workers[0].result(DEADLINE)
    until(lambda: workers[2].do(status)["passes"] == 0, "the waiting worker to be let go")
