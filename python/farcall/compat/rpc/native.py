"""Stands in for `torch._C._distributed_rpc`."""

import gc

from farcall._base import this_worker
from farcall._base.defaults import DEFAULT_INIT_METHOD as _DEFAULT_INIT_METHOD
from farcall._base.defaults import DEFAULT_THREADS as _DEFAULT_NUM_WORKER_THREADS
from farcall._base.defaults import DEFAULT_TIMEOUT as _DEFAULT_RPC_TIMEOUT_SEC
from farcall._base.defaults import UNSET_TIMEOUT as _UNSET_RPC_TIMEOUT
from farcall.compat.rpc.server_process_global_profiler import RemoteProfilerManager, _retired
from farcall.rpc import PyRRef, RpcAgent, RpcBackendOptions, WorkerInfo, get_rpc_timeout
from farcall.rpc._backends import FarcallAgent as TensorPipeAgent
from farcall.rpc._options import TensorPipeRpcBackendOptions as _TensorPipeRpcBackendOptionsBase

__all__ = [
    "_DEFAULT_INIT_METHOD",
    "_DEFAULT_NUM_WORKER_THREADS",
    "_DEFAULT_RPC_TIMEOUT_SEC",
    "_UNSET_RPC_TIMEOUT",
    "PyRRef",
    "RemoteProfilerManager",
    "RpcAgent",
    "RpcBackendOptions",
    "TensorPipeAgent",
    "WorkerInfo",
    "_TensorPipeRpcBackendOptionsBase",
    "_delete_all_user_and_unforked_owner_rrefs",
    "_disable_server_process_global_profiler",
    "_enable_server_process_global_profiler",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "_rref_context_get_debug_info",
    "_set_and_start_rpc_agent",
    "_set_rpc_timeout",
    "enable_gil_profiling",
    "get_rpc_timeout",
]

_get_current_rpc_agent = this_worker.agent
_is_current_rpc_agent_set = this_worker.is_active
_set_and_start_rpc_agent = this_worker.activate
_enable_server_process_global_profiler = _disable_server_process_global_profiler = enable_gil_profiling = _retired


def _set_rpc_timeout(seconds: float) -> None:
    this_worker.native().timeout = seconds


def _delete_all_user_and_unforked_owner_rrefs() -> None:
    """Release the references that only garbage holds. Those still in use stay valid until shutdown, which frees all."""
    gc.collect()


def _rref_context_get_debug_info() -> dict[str, str]:
    status = this_worker.agent()._status()
    counts = {
        "num_owner_rrefs": status["refs"]["shared"],
        "num_forks": status["refs"]["holders"],
        "num_pending_users": status["refs"]["unconfirmed"],
        "num_pending_futures": len(status["outgoing"]),
    }
    return {name: str(count) for name, count in counts.items()}
