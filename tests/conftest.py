"""Turns the switch on for the whole suite, and offers the fixtures of `harness`."""

import os
import signal
from importlib import import_module

import pytest

# Set before torch loads. Workers are forked from this process, and a fork does not carry OpenMP's threads along.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
# Nor could they use CUDA if it had started here, as asking whether it is available would otherwise make it.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")
# A shell starts background jobs with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption("--on", choices=["farcall", "torch"], default="farcall", help="whose RPC torch's names give")
    parser.addoption("--share", metavar="I/N", default="0/1", help="run only every Nth test, from the Ith")


def pytest_configure(config):
    side = config.getoption("--on")
    if side == "farcall":
        import_module("farcall").install()
    import_module("harness.gpu")
    origin = import_module("torch.distributed.rpc").init_rpc.__module__
    if not origin.startswith(side):
        raise pytest.UsageError(f"the suite is to run on {side}, but init_rpc comes from {origin}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("--share").split("/"))
    items[:] = items[first::step]
    if any(item.get_closest_marker("gpu") for item in items) and not import_module("harness.gpu").COUNT:
        raise pytest.UsageError("the tests marked gpu need a CUDA device, or tests/cudasim/run")


@pytest.fixture
def cluster(tmp_path):
    """A `harness.Cluster`. Its processes end with the test, and a failure shows what they printed."""
    from harness import Cluster

    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    """Runs the test once over each transport: pass it to `Cluster.group`."""
    return request.param


@pytest.fixture
def caller(cluster, transport):
    """w0 of a group of two, over each transport. After the test, both workers must shut down cleanly."""
    from harness import shut_down

    workers = cluster.group(2, transport=transport, rpc_timeout=20)
    yield workers[0]
    shut_down(*workers)
