"""Runs farcall on a torch from which some private names have gone."""

import pytest
import torch

del torch._neg_view, torch._C._current_graph_task_id, torch._C._len_torch_dispatch_stack
del torch.autograd.profiler._is_profiler_enabled, torch.nn.parallel.DistributedDataParallel._pre_forward

from farcall import autograd, rpc  # noqa: E402

rpc.init_rpc("only", rpc.BackendType.LOCAL, rank=0, world_size=1)
assert rpc.rpc_sync("only", torch.add, (torch.ones(2), 1)).tolist() == [2, 2]
assert rpc.remote("only", torch.ones, (1,)).to_here() == 1
with pytest.raises(rpc.RpcError, match=r"has no torch\._neg_view, which farcall needs for sending negated views"):
    rpc.rpc_sync("only", len, (torch.ones(1, dtype=torch.complex64).conj().imag,))
for _ in range(2):
    with pytest.raises(rpc.RpcError, match=r"_current_graph_task_id, .* distributed autograd"), autograd.context():
        pass
rpc.shutdown()
