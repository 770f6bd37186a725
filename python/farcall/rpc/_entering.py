"""Joining a group."""

import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from torch.distributed import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from farcall import _native
from farcall._base import this_worker
from farcall._base.arguments import whole_number
from farcall._base.errors import RpcError
from farcall._joining.rank import find_rank_and_world_size
from farcall._joining.store import GroupStore, find_store
from farcall.rpc._leaving import await_departure
from farcall.rpc._options import RpcBackendOptions, check_option_types
from farcall.rpc.backend_registry import BackendType, construct_rpc_backend_options, init_backend

__all__ = ["get_rpc_timeout", "init_rpc", "is_available", "joining", "start_agent"]

# Keeps the keys of one process's successive groups apart, for backends that are handed the store itself.
_groups = itertools.count()
_starting = threading.Lock()
_ALREADY_INITIALIZED = "RPC is already initialized in this process; call shutdown first"


def is_available() -> bool:
    """Always true. Programs written for torch ask, since its RPC can be compiled out."""
    return True


def _infer_backend(options: RpcBackendOptions) -> BackendType:
    kinds: dict[type, BackendType] = {}
    for backend in BackendType:
        # A backend whose options need more arguments cannot be inferred, but must not keep the others from it.
        with suppress(TypeError):
            kinds.setdefault(type(construct_rpc_backend_options(backend)), backend)
    for kind in type(options).__mro__:
        if kind in kinds:
            return kinds[kind]
    raise TypeError(
        f"Could not infer backend for options of type {type(options).__name__}. The default backend's options are "
        "TensorPipeRpcBackendOptions. For another's, give init_rpc that backend too"
    )


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Make this process a worker of a group. In a group of fixed size, wait until every rank has come.

    Args:
        name: Unique among the live workers: up to 127 letters, digits, and `_`, `-` or `:`.
        backend: By default, the one that the type of the options belongs to.
        rank: Unique among the live workers. Left out, it and the world size are the launcher's RANK and WORLD_SIZE.
        world_size: The number of workers. With a rank and no size the group is dynamic: workers come and go.
        rpc_backend_options: By default, the backend's defaults, which meet at MASTER_ADDR and MASTER_PORT.
    """
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"Argument backend must be a member of BackendType, not {backend!r}")
    if rpc_backend_options is not None and not isinstance(rpc_backend_options, RpcBackendOptions):
        raise TypeError(
            f"Argument rpc_backend_options must be an instance of RpcBackendOptions, not {rpc_backend_options!r}"
        )
    if backend is None:
        backend = BackendType.FARCALL if rpc_backend_options is None else _infer_backend(rpc_backend_options)
    options = construct_rpc_backend_options(backend) if rpc_backend_options is None else rpc_backend_options
    if backend in (BackendType.FARCALL, BackendType.LOCAL):
        check_option_types(options)
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    _native.check_name(name)
    rank = whole_number("rank", rank)
    world_size = None if world_size in (None, 0, -1) else whole_number("world_size", world_size)
    store = None
    with joining() as on_failure:
        if backend is not BackendType.LOCAL:
            rank, world_size = find_rank_and_world_size(options.init_method, rank, world_size)
            store = find_store(options.init_method, rank, world_size, options)
            # The traceback would keep the store, and with it the port.
            on_failure.callback(store.close)
        if store is None or backend is BackendType.FARCALL:
            start_agent(backend, store, name, rank, world_size, options)
        else:
            start_agent(backend, _store_for_other_backend(store, options), name, rank, world_size, options)


@contextmanager
def joining() -> Iterator[ExitStack]:
    """Lets one thread start the process's agent. What the block puts on the stack is undone if it raises."""
    await_departure()
    if not _starting.acquire(blocking=False):
        raise RpcError(_ALREADY_INITIALIZED)
    try:
        if this_worker.is_active():
            raise RpcError(_ALREADY_INITIALIZED)
        with ExitStack() as on_failure:
            yield on_failure
            on_failure.pop_all()
    finally:
        _starting.release()
        _native.flush_log()


def _store_for_other_backend(shared: GroupStore, options: RpcBackendOptions) -> Store:
    limit = timedelta(seconds=options.rpc_timeout) or default_pg_timeout
    store = PrefixStore(f"rpc_prefix_{next(_groups)}", shared.wait_until_open(limit))
    store.set_timeout(limit)
    return store


def start_agent(
    backend: BackendType, store: object, name: str, rank: int, world_size: int | None, options: RpcBackendOptions
) -> None:
    agent = init_backend(backend, store=store, name=name, rank=rank, world_size=world_size, rpc_backend_options=options)
    this_worker.activate(agent)


def get_rpc_timeout() -> float:
    """The seconds that a call may take unless it says otherwise, or 0 if there is no limit."""
    return this_worker.native().timeout


def _forget_in_child() -> None:
    global _starting
    _starting = threading.Lock()
    if this_worker.is_active():
        # Dropping it, even at exit, would shut down a store that the parent still uses.
        _native.leak(this_worker.agent())
        this_worker.deactivate(this_worker.agent())


os.register_at_fork(after_in_child=_forget_in_child)
