import asyncio

import torch

from farcall import rpc


async def total_of_squares(count):
    return sum(await asyncio.gather(*(rpc.rpc_async("worker0", pow, (n, 2)) for n in range(count))))


def main(rank):
    if rank != 0:
        return
    assert rpc.rpc_sync("worker1", torch.add, (torch.ones(1), 2)) == 3
    assert rpc.rpc_async("worker1", total_of_squares, (4,)).wait(timeout=30) == 14
    items = rpc.remote("worker1", list)
    items.rpc_sync().append("kept on worker1")
    assert items.to_here() == ["kept on worker1"]


if __name__ == "__main__":
    rpc.launch(main, 2)
