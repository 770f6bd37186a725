"""Stands in for `torch.distributed.rpc.api`."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from farcall import rpc
from farcall._base import this_worker
from farcall._calling.calls import collecting as _thread_local_var
from farcall.compat.assignable import give_properties, pickler_setting
from farcall.compat.futures import wait_all
from farcall.compat.rpc import constants, internal
from farcall.compat.rpc.native import *  # noqa: F403
from farcall.rpc import (
    PyRRef,
    RRef,
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from farcall.serialization._override import overriding_pickler

__all__ = [
    "AllGatherStates",
    "PyRRef",
    "RRef",
    "WorkerInfo",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")

UNSET_RPC_TIMEOUT = constants.UNSET_RPC_TIMEOUT
DEFAULT_SHUTDOWN_TIMEOUT = constants.DEFAULT_SHUTDOWN_TIMEOUT
# Programs set this. Shutdown frees every value, so there is no leak to report either way.
_ignore_rref_leak = True
_all_gather = rpc.all_gather
_barrier = rpc.barrier
_to_worker_info = rpc.get_worker_info
_use_rpc_pickler = rpc.use_pickler
_internal_rpc_pickler = internal._internal_rpc_pickler
give_properties(__name__, _default_pickler=pickler_setting("serializer", _internal_rpc_pickler, overriding_pickler))


def __getattr__(name: str) -> Any:
    if name == "_ALL_WORKER_NAMES":
        return {worker.name for worker in this_worker.agent().get_worker_infos()} if this_worker.is_active() else set()
    raise AttributeError(f"module 'torch.distributed.rpc.api' has no attribute {name!r}")


class AllGatherStates:
    """The state of one gather, for libraries that build gathers of their own from calls."""

    def __init__(self) -> None:
        self.gathered_objects: dict[str, Any] = {}
        self.proceed_signal = threading.Event()


def _require_initialized(func: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(func)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        this_worker.agent()
        return func(*args, **kwargs)

    return checked


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    rpc.barrier(timeout=timeout)


@contextmanager
def _wait_all() -> Iterator[None]:
    """At its end, wait for every asynchronous call that this thread made in the block."""
    _thread_local_var.future_list = []
    try:
        yield
    finally:
        wait_all(vars(_thread_local_var).pop("future_list"))
