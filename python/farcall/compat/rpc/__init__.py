"""Stands in for `torch.distributed.rpc`: all of `farcall.rpc`, and the private names that libraries use."""

from typing import Any

from farcall import rpc as _rpc
from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall.compat import autograd as _autograd
from farcall.compat.rpc import api, constants, internal, native, options, rref_proxy, server_process_global_profiler
from farcall.compat.rpc.api import AllGatherStates
from farcall.compat.rpc.native import *  # noqa: F403
from farcall.compat.rpc.server_process_global_profiler import _server_process_global_profile
from farcall.rpc import *  # noqa: F403
from farcall.rpc._entering import start_agent as _start_agent

__all__ = ["AllGatherStates", "api", "constants", "internal", "options", "rref_proxy"]
__all__ += ["_server_process_global_profile", "server_process_global_profiler"]
__all__ += _rpc.__all__

_is_tensorpipe_available = True


def _init_rpc_backend(
    backend: _rpc.BackendType = _rpc.BackendType.TENSORPIPE,
    store: Any = None,
    name: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    """`init_rpc` with a store that the program has opened."""
    if this_worker.is_active():
        raise RpcError("RPC is already initialized")
    _start_agent(backend, store, name, rank, world_size, rpc_backend_options)


def _get_debug_info() -> dict[str, str]:
    agent: _rpc.RpcAgent = this_worker.agent()
    return native._rref_context_get_debug_info() | agent.get_debug_info() | _autograd._get_debug_info()
