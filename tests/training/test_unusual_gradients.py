"""Rarer ways to a gradient: each gives what one process does, raises, or for an unrecorded call warns."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed import rpc
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, set_checkpoint_early_stop

from farcall import autograd
from farcall.optim import DistributedOptimizer
from harness import MIB, echo, shut_down
from training.comparing import check_against_local, gradients_of, on_w1

CROSSES = "goes through another worker"
kept = {}


@pytest.fixture
def caller(cluster):
    workers = cluster.group(3)
    yield workers[0]
    shut_down(*workers)


def leaf(*values):
    return torch.tensor(values or (3.0,), requires_grad=True)


class Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + on_w1(torch.square, x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x + on_w1(torch.square, x), x, gradient)


def by_hook(x):
    z = x.detach().requires_grad_()
    image, y = z + on_w1(torch.square, z), x * 1
    y.register_hook(lambda gradient: torch.autograd.grad(image, z, gradient)[0])
    return y


def test_autograd_grad_through_a_call_raises_within_a_running_pass(caller):
    @caller.do
    def _():
        for layer in (Adjoint.apply, by_hook):
            with pytest.raises(RuntimeError, match=CROSSES):
                gradients_of(lambda layer=layer: layer(leaf()))


def keep(value):
    kept["value"] = value


def pass_on(x, ring, uses_x):
    function, more = (pass_on, (ring[1:], uses_x)) if ring[1:] else (keep, ())
    rpc.rpc_sync(ring[0], function, (x * 2 if uses_x else leaf() * 2, *more))


def around_a_ring(uses_x, afterwards):
    x = leaf()
    with autograd.context():
        rpc.rpc_sync("w1", pass_on, (x, ["w2", "w0"], uses_x))
        differentiate = partial(torch.autograd.grad, kept.pop("value") + x, x)
        if not afterwards:
            return differentiate()[0].item()
    return differentiate()[0].item()


@pytest.mark.parametrize("afterwards", [False, True])
def test_autograd_grad_raises_for_what_came_around_a_ring_only_if_that_was_made_of_its_input(caller, afterwards):
    assert caller.do(around_a_ring, False, afterwards) == 1
    with pytest.raises(RuntimeError, match=CROSSES):
        caller.do(around_a_ring, True, afterwards)


def test_autograd_grad_raises_on_another_thread_and_after_the_context_has_ended(caller):
    @caller.do
    def _():
        x, unrelated, head = leaf(), leaf(), leaf()
        with autograd.context(), ThreadPoolExecutor(1) as pool:
            on_w1(torch.neg, unrelated)
            loss = on_w1(torch.square, on_w1(torch.neg, x * 2)) * head + x + unrelated
            with pytest.raises(RuntimeError, match=CROSSES):
                pool.submit(torch.autograd.grad, loss, x).result()
        with pytest.raises(RuntimeError, match=CROSSES):
            torch.autograd.grad(loss, x)
        assert torch.autograd.grad(loss, [head, unrelated]) == (36, 1)


def block(hidden, memory):
    return checkpoint(lambda h: h * memory, hidden, use_reentrant=True) + memory


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, memory):
        ctx.inputs = hidden, memory
        return hidden * memory + memory

    @staticmethod
    def backward(ctx, gradient):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.inputs]
        with torch.enable_grad():
            block(*inputs).backward(gradient)
        return inputs[0].grad, inputs[1].grad


def test_an_inner_reentrant_checkpoint_may_close_over_an_outer_ones_input(caller):
    @caller.do
    def _():
        for outer in (lambda *inputs: checkpoint(block, *inputs, use_reentrant=True), Recomputed.apply):
            x, w = leaf(), leaf(2.0)
            check_against_local(lambda call, outer=outer, x=x, w=w: outer(x * 1, call(torch.square, w)), [x, w])


@pytest.mark.parametrize("early_stop", [True, False])
def test_remote_dropout_inside_checkpoints_is_drawn_once(caller, early_stop):
    @caller.do
    def _():
        x, w = torch.ones(64, requires_grad=True), torch.ones(64, requires_grad=True)

        def inner(y):
            with ThreadPoolExecutor(1) as pool:
                call = on_w1 if early_stop else lambda *task: pool.submit(autograd.carry(on_w1), *task).result()
                return call(dropout, y.square()) * w

        def forward():
            with set_checkpoint_early_stop(early_stop):
                kept["output"] = checkpoint(
                    lambda y: checkpoint(inner, y.square(), use_reentrant=False) * w, x, use_reentrant=False
                )
            return kept["output"]

        found = gradients_of(forward)
        assert set(kept["output"].tolist()) == {0, 2}
        torch.testing.assert_close([found[x], found[w]], [4 * kept["output"], 2 * kept["output"]])
        assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


def test_what_a_checkpoint_allows_still_works_after_a_call_in_it(caller):
    @caller.do
    def _():
        for block, options in [
            (lambda call, x: call(torch.sin, x).exp().add_(x), {}),
            (lambda call, x: call(torch.sin, x @ x) @ x, {"context_fn": selective}),
        ]:
            x, checkpointed = torch.randn(2, 2, requires_grad=True), partial(checkpoint, use_reentrant=False, **options)
            check_against_local(partial(checkpointed, block, x=x), [x])


class Tagged(torch.Tensor):
    pass


def warnings_of(run):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        run()
    return [(os.path.basename(one.filename), one.lineno) for one in warned if "context" in str(one.message)]


def forward_first():
    loss = on_w1(torch.square, leaf())
    gradients_of(lambda: loss * 1)


def on_a_thread(wrap):
    x = leaf()
    with ThreadPoolExecutor(1) as pool:
        return gradients_of(lambda: x + pool.submit(wrap(on_w1), torch.square, x).result())[x].item()


def at_two_places():
    for _ in range(3):
        first = rpc.rpc_async("w1", torch.square, (leaf(),)).wait()
        second = rpc.remote("w1", torch.square, (leaf(),)).to_here()
        (first + second).backward()


def test_a_pass_that_reaches_an_unrecorded_result_warns_once_for_each_place(caller):
    @caller.do
    def _():
        assert [file for file, _ in warnings_of(forward_first)] == ["comparing.py"]
        assert len(warnings_of(lambda: on_a_thread(echo))) == 1
        assert len(warnings_of(lambda: on_w1(lambda: (leaf() * 2).as_subclass(Tagged)).backward())) == 1
        assert len(warnings_of(lambda: on_w1(rpc.rpc_sync, "w2", torch.square, (leaf(),)).backward())) == 1
        assert (
            len(warnings_of(lambda: on_w1(ragged, torch.ones(4, 1, requires_grad=True)).values().sum().backward())) == 1
        )
        made_before = rpc.remote("w1", torch.square, (leaf(),))
        assert len(warnings_of(lambda: gradients_of(made_before.to_here))) == 1
        first = at_two_places.__code__.co_firstlineno + 2
        assert sorted(line for _, line in warnings_of(at_two_places)) == [first, first + 1]


def learn_by_hand(activation):
    with warnings.catch_warnings(action="error"):
        (activation * 7).backward()
    return activation.grad


def test_fetched_leaves_detached_results_and_carried_calls_are_quiet(caller):
    @caller.do
    def _():
        warnings.simplefilter("error")
        assert learn_by_hand(on_w1(torch.square, leaf()).detach().requires_grad_()) == 7
        assert learn_by_hand(rpc.remote("w1", leaf).to_here()) == 7
        assert on_w1(learn_by_hand, leaf() * 2) == 7
        torch.save(on_w1(torch.square, leaf()), io.BytesIO())
        assert on_a_thread(autograd.carry) == 7


def test_a_tangent_is_refused_rather_than_lost(caller):
    @caller.do
    def _():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
            for sent in (dual, [dual * 2, range(1)], dual.as_subclass(Tagged)):
                with pytest.raises(RuntimeError, match="unpack_dual"):
                    on_w1(echo, sent)
            assert on_w1(torch.add, *forward_ad.unpack_dual(dual)) == 2
        for transform in (torch.func.grad, torch.func.jacfwd, torch.func.vmap):
            with pytest.raises(RuntimeError, match=r"torch\.func"):
                transform(lambda x: on_w1(torch.sum, x))(torch.ones(2))


def change_one(whole, part):
    before = part.sum() * 2
    whole.mul_(whole.detach() + 1)
    part[1:].add_(3)
    return before + part.square().sum() + whole.sum()


def views_of(x):
    whole = x * 1
    return whole, whole[1:].view(2, 2).t()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_change_in_place_is_followed_between_overlapping_arguments_and_results(caller):
    @caller.do
    def _():
        for forward in (
            lambda call, x: call(change_one, *views_of(x)),
            lambda call, x: change_one(*call(views_of, x)),
            lambda call, x: call(lambda a, b: a * 5 + b, y := x * 1, Reversed.apply(y)),
            lambda call, x: call(lambda a, b: a.sum() + b.square().sum(), x, x.expand(3, 5)),
            lambda call, x: call(lambda a, b: a.mul_(3) * b.sum(), y := x * 1, y.expand(3, 5)),
            lambda call, x: call(lambda whole, part, w: (part.add_(w), whole * 2)[1], y := torch.ones(7), y[2:], x),
            lambda call, x: call(lambda a, b, w: (a.add_(w), b * 2)[1], (y := torch.ones(7))[:5], y[2:], x),
            lambda call, x: call(lambda a, b: a.mul_(3).sum() + b.square().sum(), (y := x * 1)[:4], y[1:]),
            lambda call, x: call(lambda a, unused: a * 2, x[:3], x[2:]),
        ):
            x = torch.randn(5, requires_grad=True)
            check_against_local(lambda call, forward=forward, x=x: forward(call, x), [x])


def change_the_first(first, second):
    first.mul_(3)
    return second.abs() * 1


def sizes(first, second):
    return (first.abs().sum() * second.abs().sum()).as_subclass(torch.Tensor)


def test_a_change_in_place_that_cannot_be_followed_raises(caller):
    @caller.do
    def _():
        for pair in (
            lambda y: (y, y.real),
            lambda y: (y, y.conj()),
            lambda y: (y.detach(), y),
            lambda y: (y.as_subclass(Tagged), y[1:]),
            lambda y: (y[1:], y.as_subclass(Tagged)),
        ):
            x = torch.randn(3, dtype=torch.complex64, requires_grad=True)
            with pytest.raises(RuntimeError, match="Clone the one that you change"):
                gradients_of(lambda pair=pair, x=x: on_w1(change_the_first, *pair(x * 1)))
            check_against_local(lambda call, pair=pair, x=x: call(sizes, *pair(x * 1)), [x])


def test_views_that_do_not_overlap_stay_apart_and_a_base_sees_its_views_gradient(caller):
    @caller.do
    def _():
        x = torch.ones(2, 4, requires_grad=True)

        def forward():
            left, right = on_w1(lambda x: (x * 1).chunk(2, 1), x)
            return left.square() + right.mul_(3)

        assert gradients_of(forward)[x].tolist() == [[2, 2, 3, 3]] * 2
        with autograd.context():
            whole, part = on_w1(lambda x: (y := x * 1, y[:, 0]), x)
            assert torch.autograd.grad(whole.sum() + part.sum(), whole)[0].tolist() == [[2, 1, 1, 1]] * 2


def ragged(x):
    return torch.nested.nested_tensor_from_jagged(x * 2, torch.tensor([0, 1, 4]))


def test_jagged_tensors_get_their_gradients_back(caller):
    @caller.do
    def _():
        for forward in (
            lambda call, x: call(ragged, x).values(),
            lambda call, x: call(torch.mul, y := ragged(x), y.sin()).values(),
            lambda call, x: call(torch.sin, ragged(x).unsqueeze(2).transpose(1, 2)).values(),
        ):
            x = torch.randn(4, 3, requires_grad=True)
            check_against_local(lambda call, forward=forward, x=x: forward(call, x), [x])


def test_a_pass_under_compiled_autograd_runs_uncompiled(caller):
    @caller.do
    def _():
        x = leaf()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            assert gradients_of(lambda: on_w1(torch.square, on_w1(torch.neg, x) * 2))[x] == 24
            assert torch._dynamo.compiled_autograd.compiled_autograd_enabled


def test_a_hook_on_a_leafs_node_finds_the_gradient_in_grad(caller):
    @caller.do
    def _():
        x, seen = leaf(), []
        node = torch.autograd.graph.get_gradient_edge(x).node
        node.register_hook(lambda *_: seen.append(x.grad.item()))
        assert gradients_of(lambda: on_w1(torch.square, x) + on_w1(torch.neg, x))[x] == 5
        assert (seen, x.grad) == ([5], None)


def train_sharded(rank, folder, reentrant):
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    layer = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.ones_(layer.weight)
    weight = fully_shard(layer, mesh=init_device_mesh("cpu", (2,))).weight
    optimizer = DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight)], lr=1)
    for _ in range(2):
        with autograd.context() as context:
            x = rpc.rpc_sync("w2", torch.mul, (leaf(1.0, 1.0), rank + 1))
            y = checkpoint(layer, x, use_reentrant=True) if reentrant else layer(x)
            autograd.backward(context, [y.sum()])
            assert optimizer.clip_grad_norm_(context, 100).item() == pytest.approx(3)
            optimizer.step(context)
    assert weight.grad is None
    return weight.full_tensor().tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_under_fully_shard_trains(cluster, tmp_path, reentrant):
    trainers = cluster.group(3)[:2]
    for rank, trainer in enumerate(trainers):
        trainer.start(train_sharded, rank, tmp_path, reentrant)
    assert [trainer.result() for trainer in trainers] == [[[-2, -2], [-2, -2]]] * 2


def test_sending_a_leaf_does_not_copy_it(caller):
    @caller.do
    def _():
        sent = torch.ones(MIB, requires_grad=True)
        with autograd.context(), torch.profiler.profile(profile_memory=True) as profile:
            on_w1(len, sent)
        assert max(event.cpu_memory_usage for event in profile.events()) < MIB
