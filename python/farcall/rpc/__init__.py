"""Calls, references, actors, streams and shared values. What torch's RPC has too keeps its name here."""

from farcall._base.errors import CallCancelledError, CallFailedError, CallTimeoutError, RpcError, WorkerLostError
from farcall._base.worker_info import WorkerInfo
from farcall._calling.actors import ActorRef, actor, lookup
from farcall._calling.calls import remote, rpc_async, rpc_sync
from farcall._calling.futures import Future
from farcall._calling.references import PyRRef, RRef
from farcall._calling.sharing import share
from farcall._calling.streams import Stream, rpc_stream
from farcall._calling.waiting import as_completed, collect_all, wait_all
from farcall._serving.current_call import CallInfo, current_call
from farcall.rpc import backend_registry, functions
from farcall.rpc._agent import RpcAgent
from farcall.rpc._arrivals import wait_for_workers
from farcall.rpc._backends import LocalRpcBackendOptions
from farcall.rpc._client import connect
from farcall.rpc._entering import get_rpc_timeout, init_rpc, is_available
from farcall.rpc._executor import Executor
from farcall.rpc._group import (
    MembershipEvent,
    all_gather,
    barrier,
    evict,
    get_worker_info,
    get_worker_infos,
    on_membership_change,
)
from farcall.rpc._launch import launch
from farcall.rpc._leaving import leave, shutdown
from farcall.rpc._link import LinkInfo, get_link_info
from farcall.rpc._options import RpcBackendOptions, TensorPipeRpcBackendOptions
from farcall.rpc._shared_memory import SharedMemoryPickler
from farcall.rpc.backend_registry import (
    BackendType,
    backend_registered,
    construct_rpc_backend_options,
    init_backend,
    register_backend,
)
from farcall.rpc.functions import expose
from farcall.serialization import use_pickler

__all__ = [
    "ActorRef",
    "BackendType",
    "CallCancelledError",
    "CallFailedError",
    "CallInfo",
    "CallTimeoutError",
    "Executor",
    "Future",
    "LinkInfo",
    "LocalRpcBackendOptions",
    "MembershipEvent",
    "PyRRef",
    "RRef",
    "RpcAgent",
    "RpcBackendOptions",
    "RpcError",
    "SharedMemoryPickler",
    "Stream",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLostError",
    "actor",
    "all_gather",
    "as_completed",
    "backend_registered",
    "backend_registry",
    "barrier",
    "collect_all",
    "connect",
    "construct_rpc_backend_options",
    "current_call",
    "evict",
    "expose",
    "functions",
    "get_link_info",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_backend",
    "init_rpc",
    "is_available",
    "launch",
    "leave",
    "lookup",
    "on_membership_change",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_stream",
    "rpc_sync",
    "share",
    "shutdown",
    "use_pickler",
    "wait_all",
    "wait_for_workers",
]
