import torch
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile

from farcall import rpc


def main(rank):
    all_threads = _ExperimentalConfig(profile_all_threads=True)
    with profile(activities=[ProfilerActivity.CPU], experimental_config=all_threads) as profiler:
        rpc.barrier()
        if rank == 0:
            rpc.rpc_sync("worker1", torch.eye, args=(3,))
        rpc.barrier()
    return [event.name for event in profiler.events() if "eye" in event.name]


if __name__ == "__main__":
    caller, callee = rpc.launch(main, 2)
    assert caller[0].startswith("rpc_sync#") and callee[0].startswith("rpc_serve#") and "aten::eye" in callee
