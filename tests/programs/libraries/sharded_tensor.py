"""With `init_rrefs=True`, each rank can fetch the other's shard of a ShardedTensor."""

import torch.distributed as dist
from torch.distributed import rpc
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec


def main(rank):
    dist.init_process_group("gloo")
    spec = ChunkShardingSpec(dim=0, placements=["worker0/cpu", "worker1/cpu"])
    tensor = sharded_tensor.zeros(spec, 4, 3, init_rrefs=True)
    tensor.local_tensor().fill_(rank)
    dist.barrier()
    other = 1 - rank
    [reference] = tensor.remote_shards()[other]
    shard = reference.to_here()
    assert shard.metadata.shard_offsets == [2 * other, 0]
    assert shard.tensor.tolist() == [[other] * 3] * 2


if __name__ == "__main__":
    rpc.launch(main, 2, start_method="fork")
