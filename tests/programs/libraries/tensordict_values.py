"""Each kind of tensordict makes the round trip, and gradients flow back through one."""

import pickle
import tempfile

import torch
import torch.distributed.autograd as dist_autograd
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.distributed import rpc


@tensorclass
class Step:
    reward: torch.Tensor


def echo(value):
    return value


def main(rank):
    if rank:
        return
    nested = TensorDict({"a": torch.rand(4, 3), "b": {"c": torch.arange(4)}}, batch_size=[4], names=["time"])
    with tempfile.TemporaryDirectory() as folder:
        values = [
            nested,
            nested[::2],
            nested.clone().lock_(),
            nested.consolidate(),
            nested.memmap(folder),
            lazy_stack([nested, nested]),
            Step(torch.rand(4), batch_size=[4]),
        ]
        for value in values:
            back = rpc.rpc_sync("worker1", echo, (value,))
            assert (type(back), back.batch_size) == (type(value), value.batch_size)
            assert back.is_locked == pickle.loads(pickle.dumps(value)).is_locked
            assert (back == value).all()
    assert rpc.rpc_sync("worker1", echo, (TensorDict({"note": "text"}),))["note"] == "text"

    leaf = torch.ones(2, requires_grad=True)
    with dist_autograd.context() as context:
        tripled = rpc.rpc_sync("worker1", TensorDict.mul, (TensorDict({"x": leaf}), 3))
        dist_autograd.backward(context, [tripled["x"].sum()])
        assert dist_autograd.get_gradients(context)[leaf].tolist() == [3, 3]


if __name__ == "__main__":
    rpc.launch(main, 2, start_method="fork")
