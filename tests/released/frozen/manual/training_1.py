import torch
from torch import nn

from farcall import autograd, rpc
from farcall.nn import RemoteModule
from farcall.optim import DistributedOptimizer


def main(rank):
    if rank != 0:
        return
    model = nn.Sequential(RemoteModule("worker1", nn.Linear, (4, 8)), nn.Tanh(), nn.Linear(8, 1))
    parameters = model[0].remote_parameters() + [rpc.RRef(p) for p in model.parameters()]
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=0.02)
    x, losses = torch.randn(64, 4), []
    for _ in range(100):
        with autograd.context() as context_id:
            loss = (model(x) - x[:, :1]).square().mean()
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4


if __name__ == "__main__":
    rpc.launch(main, 2)
