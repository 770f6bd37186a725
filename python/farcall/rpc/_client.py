"""Using a group without being one of its members."""

from contextlib import AbstractContextManager

from farcall._base import this_worker
from farcall._joining.store import find_store
from farcall.rpc._backends import FarcallAgent
from farcall.rpc._entering import joining
from farcall.rpc._leaving import shutdown
from farcall.rpc._options import TensorPipeRpcBackendOptions, check_option_types

__all__ = ["connect"]


class _Connection:
    def __init__(self, agent: FarcallAgent) -> None:
        self._agent = agent

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if this_worker.is_active() and this_worker.agent() is self._agent:
            shutdown(graceful=error is None)


def connect(
    init_method: str | None = None, *, rpc_backend_options: TensorPipeRpcBackendOptions | None = None
) -> AbstractContextManager[None]:
    """Make this process a client of a group, and wait for that as `init_rpc` would.

    A client makes calls, but owns no values and serves none. It stays one until `shutdown()`, or until the end of the
    `with` block if this is used in one. That waits for its calls, unless the block has raised.

    Args:
        init_method: That of the group. By default the options', which is `env://`.
        rpc_backend_options: For timeouts, transports and device maps.
    """
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(f"rpc_backend_options must be a TensorPipeRpcBackendOptions, not {options!r}")
    check_option_types(options)
    with joining() as on_failure:
        store = find_store(options.init_method if init_method is None else init_method, None, None, options)
        on_failure.callback(store.close)
        agent = FarcallAgent(store, "this client", None, None, options)
        this_worker.activate(agent)
    return _Connection(agent)
