import torch
from farcall import autograd, rpc


def main(rank):
    if rank == 0:
        layer = rpc.remote("worker1", torch.nn.Linear, args=(4, 1))  # made on worker1, and kept there
        x = torch.ones(4, requires_grad=True)
        with autograd.context() as context:
            loss = layer.rpc_sync().forward(x).sum()
            autograd.backward(context, [loss])  # follows the call back across the workers
            print(autograd.get_gradients(context)[x])


if __name__ == "__main__":
    rpc.launch(main, 2)
