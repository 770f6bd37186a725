"""Seeded random programs of nested calls give the values, gradients and hook counts that one process gives."""

import copy
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc
from torch.utils.checkpoint import checkpoint

import farcall
from harness import echo, shut_down

WORKERS = 3
# Every process has all of these. Worker `rank` uses row `rank`, and all concurrent programs share them.
WEIGHTS = [
    [torch.nn.Parameter(torch.linspace(-1, rank + column, 3, dtype=torch.float64)) for column in range(3)]
    for rank in range(WORKERS)
]
# Makes a value need a gradient.
ZERO = torch.zeros((), dtype=torch.float64, requires_grad=True)
hook_counts = {}
# For each program, the weights of its run in one process.
twins = {}
# For each program, the loss and the gradients of that run.
expected = {}


class Runner:
    def __init__(self, values):
        self.values = values

    def run(self, *where):
        return run(*where, self.values)


@rpc.functions.async_execution
def forward_to_self(*task):
    return rpc.rpc_async(rpc.get_worker_info(), run, task)


def through_a_callback(to, task):
    echoed = rpc.rpc_async(to, echo, (task,))
    return echoed.then(lambda done: rpc.rpc_sync(to, run, done.wait())).wait


def through_a_third(to, task):
    return rpc.rpc_async((to + 1) % WORKERS, rpc.PyRRef.to_here, (rpc.remote(to, run, task),)).wait


def runner(to, task):
    return rpc.remote(to, Runner, task[-1:])


def ready(value):
    return lambda: value


# Each starts `run(*task)` on a worker, and gives a function that waits for the result.
ROUTES = [
    lambda to, task: ready(rpc.rpc_sync(to, run, task)),
    lambda to, task: rpc.rpc_async(to, run, task).wait,
    lambda to, task: rpc.remote(to, run, task).to_here,
    lambda to, task: ready(runner(to, task).rpc_sync().run(*task[:-1])),
    lambda to, task: runner(to, task).rpc_async().run(*task[:-1]).wait,
    lambda to, task: runner(to, task).remote().run(*task[:-1]).to_here,
    lambda to, task: rpc.rpc_async(to, forward_to_self, task).wait,
    through_a_callback,
    through_a_third,
]


def call_on(to, function, *args):
    return rpc.rpc_sync(to, function, args)


def call_here(function, *args):
    return function(*args)


def nested_checkpoints(call, a, b):
    def block(hidden, memory):
        return checkpoint(lambda h: h * memory, hidden, use_reentrant=True) + memory

    return checkpoint(block, a + ZERO, call(torch.sin, b + ZERO), use_reentrant=True)


def masked(x):
    mask = torch.rand_like(x) + 1
    return x * mask, mask


def dropout_in_a_checkpoint(call, a, b):
    """The mask cancels out, as long as it is drawn only once."""
    return checkpoint(lambda x: torch.div(*call(masked, x.sin())) * b, a, use_reentrant=False)


def scale_in_place(whole, part, factor):
    part.mul_(factor.detach()[1:])
    return whole * factor


def overlapping_arguments(call, a, b):
    whole = a * 1
    return call(scale_in_place, whole, whole[1:], b)


def with_a_part(x):
    whole = x * 1
    return whole, whole[1:]


def overlapping_results(call, a, b):
    return scale_in_place(*call(with_a_part, a), b)


def jagged(call, a, b):
    rows = torch.nested.nested_tensor_from_jagged((a * b).unsqueeze(1), torch.tensor([0, 1, 3]))
    return call(torch.sin, rows).values().squeeze(1)


def on_a_thread(call, a, b):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(farcall.autograd.carry(call), torch.mul, a, b).result()


def grad_within_the_pass(call, a, b):
    """It starts from a call's result, and so needs to follow none."""
    z = b.detach().requires_grad_()
    image, y = z * call(torch.cos, a + ZERO), a + ZERO
    y.register_hook(lambda gradient: torch.autograd.grad(image, z, gradient)[0] if gradient is not None else None)
    return y


def refused_ways(call, a, b):
    """What cannot be followed raises, and the program goes on."""
    x = a + ZERO
    y = call(torch.mul, x, b)
    if call is not call_here:
        with pytest.raises(RuntimeError, match="goes through another worker"):
            torch.autograd.grad((x + y).sum(), x)
    return y


def split_by_hand(call, a, b):
    """An unrecorded call, whose result is detached."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, torch.sin, a).result().detach() * b


CONSTRUCTS = [
    *(nested_checkpoints, dropout_in_a_checkpoint, overlapping_arguments, overlapping_results, jagged),
    *(on_a_thread, grad_within_the_pass, refused_ways, split_by_hand),
]


def run(program, distributed, rank, path, values):
    """The part `path` of a program, on worker `rank` or as if there."""
    draw, values, waits = random.Random(f"{program} {path}"), list(values), []
    weights = WEIGHTS if distributed else twins[program]
    counts = hook_counts.setdefault((program, distributed), [])
    for step in range(draw.randint(2, 6)):
        a, b = draw.choice(values), draw.choice(values + weights[rank])
        action, name = draw.random(), (*path, step)
        if action < 0.4 and len(path) < 3:
            to, route = draw.randrange(WORKERS), draw.choice(ROUTES)
            task = (program, distributed, to, name, [a, b, draw.choice(values)][: draw.randint(1, 3)])
            waits.append(route(to, task) if distributed else ready(run(*task)))
        elif action < 0.45:
            values.append(a.detach() * b)
        elif action < 0.5:
            values.append(checkpoint(torch.mul, a, b, use_reentrant=False))
        elif action < 0.65:
            to = draw.randrange(WORKERS)
            call = partial(call_on, to) if distributed else call_here
            values.append(draw.choice(CONSTRUCTS)(call, a, b).tanh())
        else:
            values.append(draw.choice([torch.add, torch.mul, torch.sub])(a, b).tanh())
            if values[-1].requires_grad:
                values[-1].register_hook(lambda _, name=name: counts.append(name))
        if waits and draw.random() < 0.6:
            values += waits.pop(draw.randrange(len(waits)))()
    for wait in waits:
        values += wait()
    return [draw.choice(values[-4:]) for _ in range(draw.randint(1, 3))]


def report(program, context):
    found = dist_autograd.get_gradients(context)
    own = WEIGHTS[rpc.get_worker_info().id]
    assert all(weight.grad is None for weight in own)
    return [found.get(weight) for weight in own], hook_counts.pop((program, True), [])


def input_and_loss(program, distributed):
    x = torch.tensor([0.5, -1, 2], dtype=torch.float64, requires_grad=True)
    outputs = run(program, distributed, rpc.get_worker_info().id, (), [x, x.cos()])
    return x, sum(output.sum() for output in outputs) + x.sum()


def run_in_one_process(programs):
    """Note what the programs should give. One thread does it while nothing else runs, so no race can touch that."""
    for program in programs:
        twins[program] = copy.deepcopy(WEIGHTS)
        x, loss = input_and_loss(program, distributed=False)
        loss.backward()
        expected[program] = [loss, x.grad, *(weight.grad for row in twins.pop(program) for weight in row)]


def compare(program):
    with dist_autograd.context() as context:
        x, loss = input_and_loss(program, distributed=True)
        dist_autograd.backward(context, [loss])
        reports = [rpc.rpc_sync(to, report, (program, context)) for to in range(WORKERS)]
        found = [dist_autograd.get_gradients(context)[x], *(g for gradients, _ in reports for g in gradients)]
    torch.testing.assert_close([loss, *found], expected.pop(program), msg=lambda m: f"{program}: {m}")
    hooks = Counter(name for _, names in reports for name in names)
    assert hooks == Counter(hook_counts.pop((program, False))), program
    return sum(gradient is None for gradient in found), hooks.total()


def compare_concurrently(programs):
    with ThreadPoolExecutor(3) as threads:
        absent, hooks = map(sum, zip(*threads.map(compare, programs), strict=True))
    assert absent > 0
    assert hooks > 0


@pytest.mark.parametrize("count", [60, pytest.param(900, marks=pytest.mark.slow)])
def test_random_programs_in_concurrent_contexts_match_local_autograd(cluster, transport, count):
    workers = cluster.group(WORKERS, transport=transport, rpc_timeout=20)
    for step in (run_in_one_process, compare_concurrently):
        for rank, worker in enumerate(workers):
            worker.start(step, range(rank, count, WORKERS))
        for worker in workers:
            worker.result(timeout=200)
    shut_down(*workers)
