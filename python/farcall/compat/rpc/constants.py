"""Stands in for `torch.distributed.rpc.constants`."""

from farcall._base.defaults import DEFAULT_INIT_METHOD
from farcall._base.defaults import DEFAULT_THREADS as DEFAULT_NUM_WORKER_THREADS
from farcall._base.defaults import DEFAULT_TIMEOUT as DEFAULT_RPC_TIMEOUT_SEC
from farcall._base.defaults import UNSET_TIMEOUT as UNSET_RPC_TIMEOUT

__all__ = [
    "DEFAULT_INIT_METHOD",
    "DEFAULT_NUM_WORKER_THREADS",
    "DEFAULT_RPC_TIMEOUT_SEC",
    "DEFAULT_SHUTDOWN_TIMEOUT",
    "UNSET_RPC_TIMEOUT",
]

DEFAULT_SHUTDOWN_TIMEOUT = 0.0
