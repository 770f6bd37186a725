"""Stands in for `torch.distributed.rpc`: all of `farcall.rpc`, and the private names that libraries use."""

from typing import Any

from farcall import _current
from farcall import rpc as _rpc
from farcall.compat import autograd as _autograd
from farcall.compat.rpc import (
    api,
    backend_registry,
    constants,
    functions,
    internal,
    native,
    options,
    rref_proxy,
    server_process_global_profiler,
)
from farcall.compat.rpc.api import AllGatherStates
from farcall.compat.rpc.server_process_global_profiler import _server_process_global_profile
from farcall.rpc._lifecycle import start_agent as _start_agent

__all__ = [*_rpc.__all__, "AllGatherStates", "TensorPipeAgent", "api", "constants", "internal", "options", "rref_proxy"]
__all__ += ["_server_process_global_profile", "backend_registry", "functions", "server_process_global_profiler"]

_is_tensorpipe_available = True
globals().update({name: getattr(_rpc, name) for name in _rpc.__all__ if name not in globals()})
globals().update({name: getattr(native, name) for name in native.__all__})


def _init_rpc_backend(
    backend: _rpc.BackendType = _rpc.BackendType.TENSORPIPE,
    store: Any = None,
    name: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Any = None,
) -> None:
    """`init_rpc` with a store that the program has opened."""
    if _current.is_active():
        raise RuntimeError("RPC is already initialized")
    _start_agent(backend, store, name, rank, world_size, rpc_backend_options)


def _get_debug_info() -> dict[str, str]:
    return native._rref_context_get_debug_info() | _current.agent().get_debug_info() | _autograd._get_debug_info()
