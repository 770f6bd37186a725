"""One step of an optimizer whose state matters."""

import torch

from farcall import autograd, optim, rpc


def step(state=None):
    """Step from a weight of 1 with a gradient of 1. Gives the weight, and the optimizer's state."""
    rpc.init_rpc("alone", rpc.BackendType.LOCAL)
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, [rpc.RRef(weight)], lr=1, momentum=0.5)
    if state is not None:
        optimizer.load_state_dict(state)
    with autograd.context() as context:
        autograd.backward(context, [weight.sum()])
        optimizer.step(context)
    outcome = weight.tolist(), optimizer.state_dict()
    rpc.shutdown()
    return outcome
