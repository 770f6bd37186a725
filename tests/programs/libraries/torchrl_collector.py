"""torchrl's RPC collector gathers from two nodes, and new weights reach them."""

import os
import socket

import torch
from tensordict.nn import TensorDictModule
from torch.distributed import rpc
from torchrl.collectors.distributed import RPCCollector
from torchrl.envs import PendulumEnv


class Constant(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.action = torch.nn.Parameter(torch.zeros(1))

    def forward(self, angle):
        return self.action.clone()


if __name__ == "__main__":
    assert rpc.init_rpc.__module__.startswith("farcall")
    socket.gethostname = lambda: "localhost"  # The collector meets its nodes at whatever this resolves to.
    policy = Constant()
    collector = RPCCollector(
        [PendulumEnv] * 2,
        TensorDictModule(policy, in_keys=["th"], out_keys=["action"]),
        frames_per_batch=20,
        total_frames=60,
        sync=True,
        launcher="mp",
        tcp_port=os.environ["MASTER_PORT"],
    )
    actions = []
    for batch in collector:
        assert batch.numel() == 20
        actions.append(batch["action"].unique().tolist())
        policy.action.data += 0.5
        collector.update_policy_weights_()
    collector.shutdown()
    assert actions == [[0], [0.5], [1]], actions
