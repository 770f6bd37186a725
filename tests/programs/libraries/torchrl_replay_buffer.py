"""One worker fills torchrl's remote replay buffer on another, and samples from it."""

import torch
from tensordict import TensorDict
from torch.distributed import rpc
from torchrl.data import LazyTensorStorage, RemoteTensorDictReplayBuffer


def make_buffer():
    return RemoteTensorDictReplayBuffer(storage=LazyTensorStorage(100))


def main(rank):
    if rank == 0:
        buffer = rpc.remote("worker1", make_buffer)
        steps = TensorDict({"step": torch.arange(50), "next": {"step": torch.arange(50) + 1}}, batch_size=[50])
        # The buffer's methods take a reference in place of `self`.
        rpc.rpc_sync(buffer.owner(), RemoteTensorDictReplayBuffer.extend, (buffer, steps))
        buffer.rpc_sync().add(steps[0])
        assert buffer.rpc_sync().__len__() == 51
        sample = rpc.rpc_sync(buffer.owner(), RemoteTensorDictReplayBuffer.sample, (buffer, 16))
        assert sample.batch_size == (16,)
        assert sample["next", "step"].equal(sample["step"] + 1)


if __name__ == "__main__":
    rpc.launch(main, 2, start_method="fork")
