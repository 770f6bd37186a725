"""DistributedDataParallel inside a context."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch import nn
from torch.distributed import rpc
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

import farcall


@pytest.fixture
def on_both_trainers(cluster):
    """Runs `function(rank)` on w0 and w1, which share a process group. w2 only serves."""
    trainers = cluster.group(3, rpc_timeout=20)[:2]

    def run(function):
        for rank, trainer in enumerate(trainers):
            trainer.start(function, rank)
        for trainer in trainers:
            trainer.result()

    run(lambda rank: dist.init_process_group("gloo", rank=rank, world_size=2))
    return run


def seeded(kind, *args):
    torch.manual_seed(0)
    return kind(*args)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x, branch=None):
        return self.first(x) + self.second(x) if branch is None else getattr(self, branch)(x)


def batch(rank, step):
    return torch.arange(3.0) + rank + 10 * step


def mean_gradients(model, loss_of_rank):
    total = (loss_of_rank(0) + loss_of_rank(1)) / 2
    return list(torch.autograd.grad(total, list(model.parameters()), allow_unused=True))


def in_context(context, model):
    found = dist_autograd.get_gradients(context)
    return [found.get(parameter) for parameter in model.parameters()]


OPTIONS = [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}, {"find_unused_parameters": True}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_remote_table_under_replicated_layers_trains_as_in_one_process(on_both_trainers, options):
    @on_both_trainers
    def _(rank):
        table = farcall.nn.RemoteModule("w2", nn.Embedding, (8, 3))
        table.get_module_rref().rpc_sync().load_state_dict(seeded(nn.Embedding, 8, 3).state_dict())
        twin_table, twin = seeded(nn.Embedding, 8, 3), seeded(Branches)
        dense = DistributedDataParallel(copy.deepcopy(twin), **options)
        optimizer = farcall.optim.DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, dense.parameters()), lr=0.1)
        local = torch.optim.SGD(twin.parameters(), lr=0.1)
        for step in range(4):

            def loss(of_rank, table=twin_table, dense=twin, step=step):
                return dense(table(torch.tensor([of_rank, step]))).square().sum()

            own = torch.autograd.grad(loss(rank), twin_table.weight)
            for parameter, gradient in zip(twin.parameters(), mean_gradients(twin, loss), strict=True):
                parameter.grad = gradient
            local.step()
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [loss(rank, table, dense)])
                optimizer.step(context)
                torch.testing.assert_close(
                    tuple(rpc.rpc_sync("w2", dist_autograd.get_gradients, (context,)).values()), own
                )
            torch.testing.assert_close(dense.module.state_dict(), twin.state_dict())


def test_a_replicated_model_can_have_a_remote_layer_unless_it_looks_for_unused_parameters(on_both_trainers):
    @on_both_trainers
    def _(rank):
        twin = seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)))
        split = copy.deepcopy(twin)
        split[1] = farcall.nn.RemoteModule("w2", nn.Tanh)
        model = DistributedDataParallel(split)
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [model(batch(rank, 0)).sum()])
            expected = mean_gradients(twin, lambda rank: twin(batch(rank, 0)).sum())
            torch.testing.assert_close(in_context(context, model), expected)
        with dist_autograd.context(), pytest.raises(RuntimeError, match="find_unused_parameters"):
            DistributedDataParallel(split, find_unused_parameters=True)(batch(rank, 0))


@pytest.mark.parametrize("branches", [(None, None), ("first", "second")], ids=["all used", "some unused"])
def test_contexts_whose_forwards_both_come_first_each_get_their_own_mean(on_both_trainers, branches):
    @on_both_trainers
    def _(rank):
        twin = seeded(Branches)
        model = DistributedDataParallel(copy.deepcopy(twin), find_unused_parameters=any(branches))

        def steps(step):
            with dist_autograd.context() as context:
                loss = rpc.rpc_sync("w2", torch.sum, (model(batch(rank, step), branches[step]),))
                yield
                dist_autograd.backward(context, [loss])
                expected = mean_gradients(twin, lambda rank: twin(batch(rank, step), branches[step]).sum())
                torch.testing.assert_close(in_context(context, model), expected)

        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            for _ in range(2):
                for thread, progress in [(first, steps(0)), (second, steps(1))] * 2:
                    thread.submit(next, progress, None).result()


def test_overlapping_passes_on_one_module_never_mix_gradients(cluster):
    @cluster.group(2, rpc_timeout=20)[0].do
    def _():
        dist.init_process_group("gloo", rank=0, world_size=1)
        model = DistributedDataParallel(nn.Linear(3, 1, bias=False), gradient_as_bucket_view=True)

        def train(step):
            x = batch(0, step).requires_grad_()
            with dist_autograd.context() as context:
                y = model(rpc.rpc_sync("w1", torch.clone, (x,)))
                dist_autograd.backward(context, [rpc.rpc_sync("w1", torch.sum, (y,))])
                return in_context(context, model)

        with ThreadPoolExecutor(4) as threads:
            torch.testing.assert_close(list(threads.map(train, range(100))), [[batch(0, n)[None]] for n in range(100)])


@pytest.mark.slow
def test_a_compiled_replica_still_gets_the_mean(on_both_trainers):
    @on_both_trainers
    def _(rank):
        twin = seeded(Branches)
        model = torch.compile(DistributedDataParallel(copy.deepcopy(twin)), backend="aot_eager")
        for step in range(3):
            expected = mean_gradients(twin, lambda rank, step=step: twin(batch(rank, step)).sum())
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [rpc.rpc_sync("w2", torch.sum, (model(batch(rank, step)),))])
                torch.testing.assert_close(in_context(context, model), expected)


def test_no_sync_adds_up_within_a_context_until_a_pass_reduces(on_both_trainers):
    @on_both_trainers
    def _(rank):
        twin = seeded(Branches)
        model = DistributedDataParallel(copy.deepcopy(twin))
        with dist_autograd.context() as context:
            with model.no_sync():
                dist_autograd.backward(context, [model(batch(rank, 0)).sum()])
            dist_autograd.backward(context, [model(batch(rank, 1)).sum()])
            expected = mean_gradients(twin, lambda rank: (twin(batch(rank, 0)) + twin(batch(rank, 1))).sum())
            torch.testing.assert_close(in_context(context, model), expected)


class OwnForward(DistributedDataParallel):
    def forward(self, x):
        output = self.module(x)
        self.reducer.prepare_for_backward([])
        return output


def compiled(module):
    warnings.filterwarnings("error", "Dynamo does not know how to trace")
    return torch.compile(DistributedDataParallel(module), backend="eager")


@pytest.mark.parametrize("wrap", [replicate, OwnForward, compiled])
def test_other_users_of_the_reducer_give_each_context_its_mean(on_both_trainers, wrap):
    @on_both_trainers
    def _(rank):
        twin = seeded(Branches)
        model = wrap(copy.deepcopy(twin))
        with dist_autograd.context() as outer, ThreadPoolExecutor() as threads:

            def between():
                with dist_autograd.context() as inner:
                    dist_autograd.backward(inner, [model(batch(rank, 1)).sum()])
                    return in_context(inner, model)

            loss = model(batch(rank, 0)).sum()
            inner = threads.submit(between).result()
            dist_autograd.backward(outer, [loss])
            for step, found in enumerate([in_context(outer, model), inner]):
                expected = mean_gradients(twin, lambda of_rank, step=step: twin(batch(of_rank, step)).sum())
                torch.testing.assert_close(found, expected)


def test_a_first_pass_may_fall_within_another_contexts_forward_under_replicate(on_both_trainers):
    @on_both_trainers
    def _(rank):
        twin = seeded(Branches)
        model = replicate(copy.deepcopy(twin))

        def train(step):
            with dist_autograd.context() as context:
                dist_autograd.backward(context, [model(batch(rank, step)).sum()])
                return in_context(context, model)

        def interrupt(*_):
            hook.remove()
            with ThreadPoolExecutor() as threads:
                threads.submit(train, 0).result()

        hook = model.first.register_forward_hook(interrupt)
        for step in (1, 2, 3):
            expected = mean_gradients(twin, lambda of_rank, step=step: twin(batch(of_rank, step)).sum())
            torch.testing.assert_close(train(step), expected)
