"""The three ways to call a function on a worker."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from farcall import _current
from farcall.rpc._futures import Future
from farcall.rpc._options import UNSET_TIMEOUT
from farcall.rpc._rref import PyRRef, wrap
from farcall.rpc._worker_info import Target

__all__ = ["collecting", "remote", "rpc_async", "rpc_sync"]

# While a thread has a `future_list` here, each of its asynchronous calls adds its future to that.
collecting = threading.local()


def rpc_sync(
    to: Target,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and return its result or raise its exception.

    Args:
        to: A name, rank or `WorkerInfo`. It may be this worker's own.
        func: A callable, or the name of a function that the worker exposes.
        timeout: Seconds, or 0 for no limit. By default, the `rpc_timeout` of the options. A function that has timed
            out still runs.

    Raises:
        WorkerLostError: The worker died before it answered. The function ran at most once.
    """
    return _current.native().call(to, func, args, kwargs, timeout)


def rpc_async(
    to: Target,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future[Any]:
    """Start what `rpc_sync` does, and return a future of its outcome. The arguments may then be changed."""
    future: Future[Any] = Future()
    future._promise = _current.native().start(future, to, func, args, kwargs, timeout)
    if state := collecting.__dict__:
        state["future_list"].append(future)
    return future


def remote(
    to: Target,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_TIMEOUT,
) -> PyRRef[Any]:
    """Start a function as `rpc_async` does, but leave its result on that worker, and return a reference to it.

    The reference can be used and sent at once. If the function raises, so does each use. `timeout` bounds the making
    of the value.
    """
    return wrap(_current.native().remote(to, func, args, kwargs, timeout))
