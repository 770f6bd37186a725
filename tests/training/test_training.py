"""DistributedOptimizer and RemoteModule."""

import copy
import io
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
import torch.distributed.autograd as dist_autograd
from torch import nn
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

from harness import echo, shut_down
from harness.paths import PROGRAMS

OPTIMIZERS = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.LBFGS)
]


def start_values():
    return [nn.Parameter(torch.linspace(-1, 2 + index, 6).reshape(3, 2)) for index in range(4)]


def spread(parameters, owners):
    return [rpc.remote(owner, echo, (copy.deepcopy(p),)) for p, owner in zip(parameters, owners, strict=True)]


def loss_of(parameters, sparse):
    """The last parameter is unused."""
    rows = torch.tensor([0, 2])
    return sum(nn.functional.embedding(rows, p, sparse=sparse).sin().sum() for p in parameters[:-1])


def step_both(optimizer, references, local, parameters):
    sparse = isinstance(local, torch.optim.SparseAdam)
    for _ in range(2):
        local.zero_grad()
        loss_of(parameters, sparse).backward()
        local.step()
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [loss_of([reference.to_here() for reference in references], sparse)])
            optimizer.step(context)
    torch.testing.assert_close([reference.to_here() for reference in references], parameters)


def test_every_optimizer_steps_saves_and_loads_as_a_local_one(cluster):
    @cluster.group(3)[0].do
    def _():
        for kind in OPTIMIZERS:
            parameters = start_values()
            references = spread(parameters, [1, 0, 1, 2])
            optimizer, local = DistributedOptimizer(kind, references, lr=0.1), kind(parameters, lr=0.1)
            step_both(optimizer, references, local, parameters)
            saved = io.BytesIO()
            torch.save(optimizer.state_dict(), saved)
            assert optimizer.state_dict()["param_groups"] == local.state_dict()["param_groups"]
            torch.testing.assert_close(optimizer.state_dict()["state"], local.state_dict()["state"])

            references = spread(parameters, [2, 2, 0, 1])
            optimizer = DistributedOptimizer(kind, references, lr=0.5)
            optimizer.load_state_dict(local.state_dict())
            local = kind(parameters, lr=0.5)
            local.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
            step_both(optimizer, references, local, parameters)


@pytest.mark.parametrize("first_rate", [0.1, torch.tensor(0.1)], ids=["number", "tensor"])
def test_groups_keep_their_own_settings_and_learning_rates(caller, first_rate):
    def grouped(items):
        return [{"params": items[0], "momentum": 0.5}, {"params": items[1:]}]

    @caller.do
    def _():
        parameters = start_values()
        references = spread(parameters, [1, 0, 1, 0])
        optimizer = DistributedOptimizer(torch.optim.SGD, grouped(references), lr=first_rate)
        local = torch.optim.SGD(grouped(parameters), lr=0.1)
        for given, rates in [([0.3, 0.01], [0.3, 0.01]), (0.2, [0.2, 0.2])]:
            optimizer.set_lr(given)
            for group, rate in zip(local.param_groups, rates, strict=True):
                group["lr"] = rate
            step_both(optimizer, references, local, parameters)


def test_bad_input_to_an_optimizer_is_named(caller):
    @caller.do
    def _():
        references = spread(start_values(), [1, 0, 1, 0])
        optimizer = DistributedOptimizer(torch.optim.SGD, references, lr=0.1)
        for kind, complaint, mistake in [
            (ValueError, "LBFGS", lambda: DistributedOptimizer(torch.optim.LBFGS, references)),
            (TypeError, "RRef", lambda: DistributedOptimizer(torch.optim.SGD, start_values())),
            (ValueError, "learning rate", lambda: DistributedOptimizer(torch.optim.SGD, references, lr=-1)),
            (ValueError, "learning rate", lambda: optimizer.set_lr([0.1, 0.2])),
            (ValueError, "saved groups", lambda: optimizer.load_state_dict({"state": {}, "param_groups": []})),
            (RuntimeError, "Could not find autograd context", lambda: optimizer.step(7)),
            (NotImplementedError, "groups are fixed", lambda: optimizer.add_param_group({"params": references})),
            (NotImplementedError, "each owner's optimizer", lambda: optimizer.register_step_pre_hook(print)),
        ]:
            with pytest.raises(kind, match=complaint):
                mistake()


def descend(reference, slope):
    optimizer = DistributedOptimizer(torch.optim.SGD, [reference], lr=1)
    for _ in range(50):
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [reference.to_here().sum() * slope])
            optimizer.step(context)


def test_trainers_that_step_one_parameter_lose_no_update(cluster, transport):
    workers = cluster.group(3, transport=transport)

    @workers[0].do
    def _():
        parameter = nn.Parameter(torch.zeros(20_000))
        trainers = [(1, 1), (1, 10), (2, 100), (0, 1000)]
        torch.futures.wait_all([rpc.rpc_async(to, descend, (rpc.RRef(parameter), slope)) for to, slope in trainers])
        assert parameter.unique().tolist() == [-50 * 1111]
        assert parameter.grad is None

    shut_down(*workers)


def test_a_remote_module_trains_as_a_layer_of_a_local_model(caller):
    @caller.do
    def _():
        twin, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)), torch.randn(4, 3)
        model = copy.deepcopy(twin)
        model[1] = RemoteModule("w1/cpu", echo, (twin[1],))
        references = [*map(rpc.RRef, model.float().parameters()), *model[1].remote_parameters()]
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [model(x).square().sum()])
            DistributedOptimizer(torch.optim.SGD, references, lr=0.1).step(context)
        twin(x).square().sum().backward()
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
        torch.testing.assert_close(model(x), twin(x))


def test_the_parents_mode_reaches_a_remote_layer(caller):
    @caller.do
    def _():
        model, x = nn.Sequential(RemoteModule("rank:1", nn.Dropout, (1.0,))), torch.ones(2)
        assert model.eval()(x).tolist() == [1, 1]
        assert model.train()(x).tolist() == [0, 0]


def test_a_remote_module_is_the_same_module_wherever_it_is_sent(cluster):
    @cluster.group(3)[0].do
    def _():
        model, x = nn.Sequential(RemoteModule("w1", nn.Linear, (2, 2))), torch.ones(2, requires_grad=True)
        torch.testing.assert_close(rpc.rpc_sync("w2", echo, (model[0],)).forward_async(x).wait(), model(x))
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [rpc.rpc_sync("w2", model, (x,)).sum()])
            found = dist_autograd.get_gradients(context)[x]
        torch.testing.assert_close(found, model[0].get_module_rref().to_here().weight.sum(0))


def test_what_a_remote_module_cannot_do_raises(caller):
    @caller.do
    def _():
        module = RemoteModule("w1", nn.Linear, (2, 2))
        for name in ["parameters", "named_parameters", "named_buffers", "named_modules", "state_dict", "to", "half"]:
            with pytest.raises(ValueError, match=f"``{name}`` not supported"):
                getattr(module, name)()
        with pytest.raises(RuntimeError, match="only be pickled when using RPC"):
            pickle.dumps(module)
        with pytest.raises(ValueError, match=r"nn\.Module"):
            RemoteModule("w1", list)(torch.ones(1))


@pytest.mark.parametrize(
    ("place", "error", "text"),
    [
        ("w1/cuda:0/cuda:1", ValueError, "Could not parse remote_device: w1/cuda:0/cuda:1"),
        ("/cpu", ValueError, "Could not parse remote_device: /cpu"),
        ("w1/", RuntimeError, "Device string must not be empty"),
        ("w1/foo", RuntimeError, "device type at start of device string: foo"),
    ],
)
def test_a_bad_place_for_a_remote_module_is_named(place, error, text):
    with pytest.raises(error, match=text):
        RemoteModule(place, nn.Linear, (2, 2))


WITHOUT_TORCHS_RPC = """
import sys, pytest, switch_checks
switch_checks.hide_torchs_rpc()
import torch
assert not hasattr(torch._C, "_rpc_init")
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_training_works_on_a_torch_whose_rpc_is_compiled_out(cluster, monkeypatch):
    tests = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS), prepend=os.pathsep)
    chosen = [
        f"{tests}/test_training.py::test_a_remote_module_trains_as_a_layer_of_a_local_model[shm]",
        f"{tests}/test_gradients.py::test_a_reference_starts_a_pass_on_its_owner[shm]",
        f"{tests}/test_data_parallel.py::test_no_sync_adds_up_within_a_context_until_a_pass_reduces",
    ]
    assert "3 passed" in cluster.run(sys.executable, "-c", WITHOUT_TORCHS_RPC, "-p", "no:cacheprovider", *chosen)
