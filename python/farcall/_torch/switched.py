"""The private modules of torch's that the switch replaces or patches. It does not import torch.

The switch passes over a module that has gone, since nothing can then import it.
"""

import sys
from typing import Any

__all__ = ["JIT_INTERNALS", "NATIVE_AUTOGRAD", "NATIVE_RPC", "SHARDED_TENSOR", "is_torchs_rpc_running"]

NATIVE_RPC = "torch._C._distributed_rpc"
NATIVE_AUTOGRAD = "torch._C._distributed_autograd"
JIT_INTERNALS = "torch._jit_internal"
SHARDED_TENSOR = ("torch.distributed._shard.sharded_tensor.api", "torch.distributed._shard.sharded_tensor.utils")


def is_torchs_rpc_running() -> bool:
    rpc: Any = sys.modules.get("torch.distributed.rpc")
    return getattr(rpc, "_is_current_rpc_agent_set", bool)()
