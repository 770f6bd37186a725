"""Snapshots of tensors on a GPU, and loading into them. Neither needs a device map."""

import pytest
import torch
from torch import nn

from farcall import rpc, weights
from harness import shut_down
from harness.gpu import filled, hold, hold_briefly, let_go

pytestmark = pytest.mark.gpu


@pytest.fixture
def reader(cluster):
    workers = cluster.group(2, rpc_timeout=25)
    yield workers[0]
    shut_down(*workers)


def share_from_a_side_stream(size):
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_briefly()
        weight = torch.arange(size, device="cuda").view(-1, 8)
        version = rpc.share({"weight": weight, "column": weight.clone()[:, 3], "on host": torch.ones(3)})
    weight.zero_()
    torch.cuda.synchronize()
    return version


@pytest.mark.parametrize("size", [64, (1 << 19) + 8])
def test_a_snapshot_follows_the_current_stream_and_gives_cpu_tensors(reader, size):
    @reader.do
    def _():
        weight = torch.arange(size).view(-1, 8)
        for version in (rpc.rpc_sync("w1", share_from_a_side_stream, (size,)), share_from_a_side_stream(size)):
            expected = {"weight": weight, "column": weight[:, 3], "on host": torch.ones(3)}
            torch.testing.assert_close(version.to_here(), expected)


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300))


def publish(device):
    return rpc.share(model(1).to(device).state_dict())


@pytest.mark.parametrize(("source", "target"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_load_across_devices_and_any_stream_may_then_use_them(reader, source, target, dtype):
    @reader.do
    def _():
        loaded = model(2).to(target, dtype)
        places = [parameter.data_ptr() for parameter in loaded.parameters()]
        hold_briefly()
        weights.load(loaded, rpc.rpc_sync("w1", publish, (source,)))
        with torch.cuda.stream(torch.cuda.Stream()):
            state = {name: tensor.cpu() for name, tensor in loaded.state_dict().items()}
        torch.testing.assert_close(state, dict(model(1).to(dtype).state_dict()), rtol=0, atol=0)
        assert places == [parameter.data_ptr() for parameter in loaded.parameters()]


def test_a_strided_target_is_complete_for_every_stream(reader):
    @reader.do
    def _():
        base = filled(0, 1 << 10)
        weights.load({"w": base[::2]}, rpc.share({"w": torch.ones(1 << 9)}))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert base.tolist() == [1, 0] * (1 << 9)


def test_sharing_gives_up_on_a_device_that_is_stuck(cluster):
    (worker,) = cluster.group(1, rpc_timeout=1)

    @worker.do
    def _():
        tensor = filled(1)
        hold()
        with pytest.raises(rpc.CallTimeoutError, match="the device"):
            rpc.share(tensor)
        let_go()
        assert rpc.share(tensor).to_here().eq(1).all()
