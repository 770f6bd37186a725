"""Schedulers, clipping, loss scaling, autocast and saving, on a model that is split."""

import asyncio
import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
from torch.nn import BatchNorm1d, Linear, Parameter, Sequential, Tanh
from torch.optim import SGD, lr_scheduler

from farcall import autograd, nn, rpc
from farcall.optim import DistributedOptimizer, GradScaler
from harness import echo, shut_down


@pytest.fixture
def caller(cluster):
    workers = cluster.group(3)
    yield workers[0]
    shut_down(*workers)


SCHEDULERS = [
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.5, 0.1], total_steps=8),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
    ),
]


@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
def test_clipping_and_schedulers_give_what_one_process_gets(caller, norm_type):
    @caller.do
    def _():
        for make_scheduler in SCHEDULERS:
            local = Sequential(Linear(3, 4), Tanh(), Linear(4, 1))
            split = Sequential(nn.RemoteModule("w1", Linear, (3, 4)), Tanh(), Linear(4, 1))
            nn.load_state_dict(split, local.state_dict())
            groups = [split[0].remote_parameters(), [rpc.RRef(p) for p in split.parameters()]]
            plain = SGD([{"params": local[index].parameters()} for index in (0, 2)], lr=0.1, momentum=0.9)
            spread = DistributedOptimizer(SGD, [{"params": group} for group in groups], lr=0.1, momentum=0.9)
            schedulers, x = [make_scheduler(plain), make_scheduler(spread)], torch.randn(16, 3)
            for limit in (0.5, 1000, 0.5, 0.5):
                plain.zero_grad()
                (local(x) - 5).square().mean().backward()
                norm = torch.nn.utils.clip_grad_norm_(local.parameters(), limit, norm_type)
                plain.step()
                with autograd.context() as context:
                    spread.zero_grad()
                    autograd.backward(context, [(split(x) - 5).square().mean()])
                    torch.testing.assert_close(spread.clip_grad_norm_(context, limit, norm_type), norm)
                    spread.step(context)
                for scheduler in schedulers:
                    scheduler.step()
            torch.testing.assert_close(dict(nn.state_dict(split)), dict(local.state_dict()))
            assert spread.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def settings_of(shard):
    group = shard.local_value().optim.param_groups[0]
    return group["lr"], group["momentum"]


def halve(shard):
    shard.local_value().optim.param_groups[0]["lr"] /= 2


def take_a_step(optimizer, weights):
    with autograd.context() as context:
        autograd.backward(context, [sum(weight.rpc_sync().sum() for weight in weights)])
        optimizer.step(context)


def remote_weights():
    return [rpc.remote(owner, Parameter, (torch.ones(1),)) for owner in ("w1", "w2")]


def test_only_changed_settings_are_pushed_also_by_a_copy_that_was_sent(caller):
    @caller.do
    def _():
        weights = remote_weights()
        optimizer = DistributedOptimizer(SGD, weights, lr=1.0)
        lr_scheduler.StepLR(optimizer, 10)
        first = optimizer.remote_optimizers[0]
        rpc.rpc_sync(first.owner(), halve, (first,))
        optimizer.param_groups[0]["momentum"] = 0.5
        rpc.rpc_sync("w2", take_a_step, (optimizer, weights))
        assert [weight.to_here().item() for weight in weights] == [0.5, 0]
        shards = optimizer.remote_optimizers
        assert [rpc.rpc_sync(shard.owner(), settings_of, (shard,)) for shard in shards] == [(0.5, 0.5), (1, 0.5)]

        saved = optimizer.state_dict()
        optimizer.set_lr(4)
        assert optimizer.param_groups[0]["lr"] == 4
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_rate_that_returns_to_an_earlier_value_is_pushed_by_a_copy_too(caller):
    @caller.do
    def _():
        weights = remote_weights()
        optimizer = DistributedOptimizer(SGD, weights, lr=1.0)
        for rate in (0.5, 1.0, 0.5):
            optimizer.param_groups[0]["lr"] = rate
            rpc.rpc_sync("w2", take_a_step, (optimizer, weights))
        assert [weight.to_here().item() for weight in weights] == [-1, -1]


def test_a_rate_that_is_a_tensor_is_pushed_when_it_changes_in_place(caller):
    @caller.do
    def _():
        weights = remote_weights()
        optimizer = DistributedOptimizer(SGD, weights, lr=torch.tensor(1.0))
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            take_a_step(optimizer, weights)
            scheduler.step()
        assert [weight.to_here().item() for weight in weights] == [-0.5, -0.5]


def test_zero_grad_between_two_passes_of_one_context_drops_the_first(caller):
    @caller.do
    def _():
        weights = remote_weights()
        optimizer = DistributedOptimizer(SGD, weights, lr=1.0)
        with autograd.context() as context:
            for weight in weights:
                optimizer.zero_grad()
                autograd.backward(context, [weight.rpc_sync().sum()])
            optimizer.step(context)
        assert [weight.to_here().item() for weight in weights] == [1, 0]


def in_half(weight, factor):
    return (weight.local_value().half() * factor).float().sum()


def test_an_overflow_on_one_owner_skips_the_step_on_all(caller):
    @caller.do
    def _():
        weights, scaler = remote_weights(), GradScaler(init_scale=2**15, growth_interval=2)
        optimizer, history = DistributedOptimizer(SGD, weights, lr=0.25), []
        for _ in range(4):
            with autograd.context() as context:
                parts = [rpc.rpc_sync(w.owner(), in_half, (w, k)) for w, k in zip(weights, (1, 4), strict=True)]
                autograd.backward(context, [scaler.scale(sum(parts))])
                scaler.unscale_(optimizer, context)
                history.append((scaler.step(optimizer, context), [weight.to_here().item() for weight in weights]))
            scaler.update()
        assert history == [(False, [1, 1]), (False, [1, 1]), (True, [0.75, 0]), (True, [0.5, -1])]
        torchs, again = torch.amp.GradScaler("cpu"), GradScaler()
        torchs.load_state_dict(scaler.state_dict())
        again.load_state_dict(torchs.state_dict())
        assert (again.get_scale(), again.state_dict()) == (2**14, torchs.state_dict())


def local_layers():
    return Sequential(Linear(2, 2), BatchNorm1d(2))


def nested_layers():
    return Sequential(Linear(2, 2), nn.RemoteModule("w2", BatchNorm1d, (2,)))


def test_a_split_model_is_saved_and_loaded_as_the_local_one(caller):
    @caller.do
    def _():
        local = Sequential(BatchNorm1d(2), local_layers(), Linear(2, 1))
        split = Sequential(BatchNorm1d(2), nn.RemoteModule("w1", nested_layers), Linear(2, 1))
        local(torch.randn(4, 2))
        state = local.state_dict()
        assert nn.load_state_dict(split, state) == ([], [])
        saved = nn.state_dict(split)
        assert (list(saved), saved._metadata) == (list(state), state._metadata)
        torch.testing.assert_close(saved, state)
        torch.testing.assert_close(nn.state_dict(split[1]), local[1].state_dict())
        assert nn.load_state_dict(split[1], local[1].state_dict()) == ([], [])

        wrong = copy.deepcopy(state)
        wrong["1.1.extra"] = wrong.pop("1.1.num_batches_tracked")
        assert nn.load_state_dict(split, wrong, strict=False) == local.load_state_dict(wrong, strict=False)
        with pytest.raises(RuntimeError, match=r'Missing key.*"1.1.num_batches_tracked"'):
            nn.load_state_dict(split, wrong)
        with pytest.raises(RuntimeError, match=r"In 1, on w1(?s:.*)size mismatch for 0.bias"):
            nn.load_state_dict(split, state | {"1.0.bias": torch.ones(3)}, strict=False)
        with pytest.raises(ValueError, match=r"farcall\.nn\.state_dict"):
            split.state_dict()


def product():
    return torch.mm(torch.ones(1, 1), torch.ones(1, 1)).dtype


async def products():
    return [product(), await rpc.rpc_async("w2", product), await asyncio.to_thread(product), product()]


def test_a_context_can_carry_autocast_into_calls(caller):
    @caller.do
    def _():
        half = torch.float16
        with autograd.context(autocast=True), ThreadPoolExecutor(1) as pool:
            with torch.autocast("cpu", half):
                assert rpc.rpc_sync("w1", products) == [half] * 4
                assert rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", product)) == half
                assert pool.submit(autograd.carry(rpc.rpc_sync), "w1", func=product).result() == half
                assert rpc.rpc_async("w1", echo, (1,)).then(lambda _: product()).wait() == half
            assert rpc.rpc_sync("w1", products) == [torch.float32] * 4
        with autograd.context(), torch.autocast("cpu", half):
            assert rpc.rpc_sync("w1", product) == torch.float32
