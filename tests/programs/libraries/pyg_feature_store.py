"""PyTorch Geometric's feature store looks up nodes that lie in two partitions."""

import os

import torch
import torch.multiprocessing as mp

# PyTorch Geometric scripts two classes as it loads, which torch 2.16 no longer offers.
torch.jit.script = lambda definition: definition

from torch_geometric.distributed import DistContext, LocalFeatureStore, rpc  # noqa: E402

FEATURES = torch.arange(40.0).view(10, 4)
PARTITION_OF = torch.arange(10) % 2


def main(rank):
    assert rpc.rpc.init_rpc.__module__.startswith("farcall")
    context = DistContext(rank, rank, world_size=2, global_world_size=2, group_name="sampler")
    rpc.init_rpc(context, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    mine = torch.nonzero(rank == PARTITION_OF).flatten()
    store = LocalFeatureStore.from_data(mine, x=FEATURES[mine])
    store.num_partitions, store.partition_idx = 2, rank
    store.node_feat_pb, store.meta = PARTITION_OF, {"is_hetero": False}
    store.set_rpc_router(rpc.RPCRouter(rpc.rpc_partition_to_workers(context, 2, rank)))
    rpc.global_barrier()
    for wanted in (torch.tensor([9, 0, 4, 3]), mine):
        assert store.lookup_features(wanted).wait().equal(FEATURES[wanted])
    rpc.shutdown_rpc()


if __name__ == "__main__":
    mp.start_processes(main, nprocs=2, start_method="fork")
