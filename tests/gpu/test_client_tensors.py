"""A client's tensors on a GPU."""

import pytest

from farcall import rpc
from harness import shut_down
from harness.gpu import filled

pytestmark = pytest.mark.gpu


def test_a_clients_device_map_takes_its_tensors_there_and_back(cluster, channel):
    workers = cluster.group(1)

    @cluster.worker("client").do
    def _():
        options = rpc.TensorPipeRpcBackendOptions(device_maps={"w0": {0: 0}}, _channels=[channel, "basic"])
        with rpc.connect(rpc_backend_options=options):
            there, doubled = rpc.rpc_sync("w0", lambda tensor: (str(tensor.device), tensor * 2), (filled(3),))
            assert (there, str(doubled.device), doubled.cpu().unique().tolist()) == ("cuda:0", "cuda:0", [6])

    shut_down(*workers)
