"""Tensors on a GPU among the arguments that are kept for an actor's restart."""

import pytest
import torch

from farcall import rpc
from harness import init, post, wait_for
from harness.gpu import filled, hold_briefly

pytestmark = pytest.mark.gpu

OPTIONS = {"device_maps": {"w0": {0: 0}, "w1": {0: 0}}, "rpc_timeout": 25}


class Adder:
    def __init__(self, base):
        self.base = base

    def add(self, other):
        return self.base + other


def from_a_side_stream(value, use):
    """Call `use` with a tensor that is not ready yet, and is overwritten afterwards."""
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_briefly()
        tensor = filled(value)
        outcome = use(tensor)
        tensor.zero_()
    return outcome


@pytest.mark.parametrize("own_thread", [False, True])
def test_the_constructor_and_the_calls_that_wait_get_the_tensors_as_they_were(cluster, channel, own_thread):
    options = {**OPTIONS, "_channels": [channel, "basic"]}
    creator, owner = cluster.group(2, dynamic=True, **options)

    def program():
        handle = from_a_side_stream(1, lambda base: rpc.actor("w1", Adder, (base,), restarts=2, own_thread=own_thread))
        sums = [handle.rpc_sync().add(filled(1))]
        for life in (1, 2):
            post(f"life {life} may end")
            wait_for(f"life {life} has ended")
            with pytest.raises(rpc.WorkerLostError):
                rpc.rpc_sync("w1", abs, (1,))
            future = from_a_side_stream(10 * life, handle.rpc_async().add)
            post(f"call {life} waits")
            sums.append(future.wait())
        return [(str(total.device), total.cpu().unique().tolist()) for total in sums]

    creator.start(program)
    for life in (1, 2):
        wait_for(f"life {life} may end")
        owner.kill()
        post(f"life {life} has ended")
        wait_for(f"call {life} waits")
        owner = cluster.worker("w1")
        owner.do(init, 1, None, **options)
    assert creator.result() == [("cuda:0", [2]), ("cuda:0", [11]), ("cuda:0", [21])]
