"""Code that the callee cannot import, and so travels by value."""

import functools
import gc
import importlib
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from torch.distributed import autograd, rpc

from harness import echo, wait_for

made = []


@pytest.fixture
def transport():
    """One is enough for `caller`."""


def test_a_class_keeps_its_state_on_the_callee(caller):
    @caller.do
    def _():
        class Tally:
            total = 0

            def add(self, other=None):
                type(self).total += 1
                return type(self).total

        tally = rpc.remote("w1", Tally).rpc_sync()
        assert [tally.add(), tally.add(), tally.add(Tally())] == [1, 2, 3]
        del tally
        rpc.rpc_sync("w1", gc.collect)
        assert sorted(rpc.wait_all([rpc.rpc_async("w1", Tally().add) for _ in range(3)])) == [4, 5, 6]
        assert Tally.total == 0


def send_local_class_around():
    class Job:
        rate = 1

        def __init__(self):
            made.append(1)

    future = rpc.rpc_async("w1", echo, (Job(),))
    Job.rate = 2
    assert type(future.wait()) is Job
    Job()
    return Job.rate, len(made)


def test_a_class_that_comes_home_is_left_as_it_is(caller):
    assert caller.do(send_local_class_around) == (2, 2)


def send_closures():
    config, cudnn, aten = importlib.import_module("torch._dynamo.config"), torch.backends.cudnn, torch.ops.aten
    add = torch.ops.aten.add.Tensor
    functions = [
        lambda: torch.backends.cudnn.deterministic,
        lambda: torch.backends.mkldnn.enabled,
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: torch._dynamo.config.verbose,
        lambda: torch.nn.functional.relu(torch.ones(1)).item(),
        lambda: torch.ops.aten.add(torch.ones(1), 1).item(),
        lambda: (config.verbose, cudnn.benchmark, aten.neg(add(torch.ones(1), 1)).item()),
    ]
    for function in functions:
        assert rpc.rpc_sync("w1", function) == function()
    assert rpc.rpc_sync("w1", echo, (cudnn,)) is cudnn
    assert rpc.rpc_sync("w1", torch.ops.aten.neg, (torch.ones(1),)) == -1


def test_a_closure_may_mention_torchs_modules_and_operators(caller):
    caller.do(send_closures)


graphs = []


def recording_backend(graph, inputs):
    graphs.append(graph)
    return graph.forward


def count_graphs():
    return len(graphs)


def triple(x: torch.Tensor, factor: int = 3) -> torch.Tensor:
    return x * factor


def breaks_the_graph(x):
    torch._dynamo.graph_break()
    return x + 1


def test_compiled_functions_and_modules_can_be_called_and_keep_their_options(caller):
    @caller.do
    def _():
        compiled = torch.compile(triple, backend=recording_backend, dynamic=True)
        for size in (2, 3, 4):
            assert rpc.rpc_sync("w1", compiled, (torch.ones(size),)).tolist() == [3] * size
        assert rpc.rpc_sync("w1", count_graphs) == 1
        whole = torch.compile(breaks_the_graph, backend="eager", fullgraph=True)
        with pytest.raises(RuntimeError, match="graph_break"):
            rpc.rpc_sync("w1", whole, (torch.ones(1),))

        layer, scale = torch.nn.Linear(2, 1), 2
        for function in (layer, lambda x: x * scale, torch.sin, torch.compiler.disable(triple)):
            result = rpc.rpc_sync("w1", torch.compile(function, backend="eager"), (torch.ones(2),))
            assert torch.equal(result, function(torch.ones(2)))


def test_torchscript_can_be_called_and_passes_gradients_back(caller):
    @caller.do
    def _():
        scripted, x = torch.jit._script.script(triple), torch.ones(2, requires_grad=True)
        assert rpc.remote("w1", scripted, kwargs={"x": torch.ones(2)}).to_here().tolist() == [3, 3]
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("w1", scripted, (x,)).sum()])
            assert autograd.get_gradients(context)[x].tolist() == [3, 3]
        traced = torch.jit._trace.trace(torch.nn.ReLU(), torch.ones(1))
        assert rpc.rpc_sync("w1", traced, (-torch.ones(1),)) == 0
        assert rpc.rpc_sync("w1", torch.jit._script.script(torch.nn.ReLU()).forward, (-torch.ones(1),)) == 0


DOWNLOADED = """
import functools
class Config:
    width = 8
def eight():
    return 8
@functools.cache
def nine():
    return 9
"""


def width(config, other=None):
    return config.width


def test_a_module_that_is_registered_with_cloudpickle_travels_by_value(caller):
    @caller.do
    def _():
        package = sys.modules["downloaded"] = types.ModuleType("downloaded")
        module = sys.modules["downloaded.code"] = types.ModuleType("downloaded.code")
        exec(DOWNLOADED, vars(module))
        cloudpickle.register_pickle_by_value(package)
        assert rpc.rpc_sync("w1", width, (module.Config(),)) == 8
        assert rpc.rpc_sync("w1", width, (module.Config(), lambda: 0)) == 8
        assert [rpc.rpc_sync("w1", function) for function in (module.eight, module.nine)] == [8, 9]
        assert rpc.rpc_sync("w1", functools.partial(module.eight)) == 8
        assert rpc.rpc_sync("w1", lambda: module.eight()) == 8
        cloudpickle.unregister_pickle_by_value(package)
        with pytest.raises(ModuleNotFoundError, match="downloaded"):
            rpc.rpc_sync("w1", module.eight)


PACKAGE = {
    # The package goes on loading once all the calls that need it have come.
    "__init__.py": """
from harness import status, until
until(lambda: len(status()["running"]) == 2)
from .policy import Policy, act
from .world import World, advance
""",
    "policy.py": "class Policy: pass\ndef act(): return True\n",
    "world.py": "from . import Policy\nclass World: pass\ndef advance(): return True\n",
}


@pytest.mark.parametrize("as_argument", [False, True], ids=["functions", "arguments"])
def test_calls_that_import_one_package_at_once_all_succeed(cluster, tmp_path, as_argument):
    for side in ("caller", "callee"):
        (tmp_path / side / "agents").mkdir(parents=True)
        for name, text in PACKAGE.items():
            (tmp_path / side / "agents" / name).write_text(text.replace("== 2", ">= 0") if side == "caller" else text)
    callee, *callers = cluster.group(3)
    callee.do(lambda: sys.path.insert(0, str(tmp_path / "callee")))

    def call(part):
        sys.path.insert(0, str(tmp_path / "caller"))
        agents = importlib.import_module("agents")
        if as_argument:
            return rpc.rpc_sync("w0", bool, ((agents.Policy, agents.World)[part](),))
        return rpc.rpc_sync("w0", (agents.act, agents.advance)[part])

    for part, worker in enumerate(callers):
        worker.start(call, part)
    assert [worker.result() for worker in callers] == [True, True]


def test_a_call_waits_for_a_package_that_has_loaded_its_part_but_not_ended(cluster, tmp_path):
    (tmp_path / "scaled").mkdir()
    (tmp_path / "scaled" / "part.py").write_text("import scaled\ndef scale(): return scaled.SCALE")
    (tmp_path / "scaled" / "__init__.py").write_text(
        "from . import part\n"
        "from harness import post, status, until\n"
        "if __import__('farcall').rpc.get_worker_info().id == 1:\n"
        "    post('halfway')\n"
        "    until(lambda: len(status()['running']) == 2)\n"
        "SCALE = 2"
    )
    workers = cluster.group(2)
    for worker in workers:
        worker.do(lambda: sys.path.insert(0, str(tmp_path)))

    @workers[0].do
    def _():
        scale = importlib.import_module("scaled.part").scale
        first = rpc.rpc_async("w1", scale)
        wait_for("halfway")
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(rpc.rpc_sync, "w1", scale).result() == first.wait() == 2
