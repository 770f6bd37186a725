import pytest


@pytest.fixture(params=["cuda_ipc", "cuda_basic"])
def channel(request):
    return request.param


@pytest.fixture
def mapped(cluster, channel):
    """Two workers whose cuda:0 map onto each other by each channel. Each runs its functions on one thread."""
    # This file loads before the switch is on, and the harness must not.
    from harness import shut_down

    maps = {"w0": {0: 0}, "w1": {0: 0}}
    workers = cluster.group(2, device_maps=maps, _channels=[channel, "basic"], num_worker_threads=1, rpc_timeout=25)
    yield workers
    shut_down(*workers)
