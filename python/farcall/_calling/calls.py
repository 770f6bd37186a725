"""The three ways to call a function on a worker.

A future cannot be sent, so to a type checker a function that returns one is marked with `async_execution`.
"""

import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar, overload

from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.worker_info import Target
from farcall._calling.futures import Future, StockFuture
from farcall._calling.references import PyRRef, wrap

__all__ = ["collecting", "remote", "rpc_async", "rpc_sync"]

T = TypeVar("T")
Args = Iterable[Any] | None
Kwargs = Mapping[str, Any] | None

# While a thread has a `future_list` here, each of its asynchronous calls adds its future to that.
collecting = threading.local()


@overload
def rpc_sync(
    to: Target,
    func: Callable[..., Coroutine[Any, Any, T]],
    args: Args = ...,
    kwargs: Kwargs = ...,
    timeout: float = ...,
) -> T: ...
@overload
def rpc_sync(
    to: Target, func: Callable[..., StockFuture[T]], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...
) -> T: ...
@overload
def rpc_sync(to: Target, func: Callable[..., T], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...) -> T: ...
@overload
def rpc_sync(to: Target, func: str, args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...) -> Any: ...
def rpc_sync(
    to: Target,
    func: Callable[..., Any] | str,
    args: Args = None,
    kwargs: Kwargs = None,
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
    return this_worker.native().call(to, func, args, kwargs, timeout)


@overload
def rpc_async(
    to: Target,
    func: Callable[..., Coroutine[Any, Any, T]],
    args: Args = ...,
    kwargs: Kwargs = ...,
    timeout: float = ...,
) -> Future[T]: ...
@overload
def rpc_async(
    to: Target, func: Callable[..., StockFuture[T]], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...
) -> Future[T]: ...
@overload
def rpc_async(
    to: Target, func: Callable[..., T], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...
) -> Future[T]: ...
@overload
def rpc_async(to: Target, func: str, args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...) -> Future[Any]: ...
def rpc_async(
    to: Target,
    func: Callable[..., Any] | str,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future[Any]:
    """Start what `rpc_sync` does, and return a future of its outcome. The arguments may then be changed."""
    future: Future[Any] = Future()
    future._promise = this_worker.native().start(future, to, func, args, kwargs, timeout)
    if state := collecting.__dict__:
        state["future_list"].append(future)
    return future


@overload
def remote(
    to: Target,
    func: Callable[..., Coroutine[Any, Any, T]],
    args: Args = ...,
    kwargs: Kwargs = ...,
    timeout: float = ...,
) -> PyRRef[T]: ...
@overload
def remote(
    to: Target, func: Callable[..., StockFuture[T]], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...
) -> PyRRef[T]: ...
@overload
def remote(
    to: Target, func: Callable[..., T], args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...
) -> PyRRef[T]: ...
@overload
def remote(to: Target, func: str, args: Args = ..., kwargs: Kwargs = ..., timeout: float = ...) -> PyRRef[Any]: ...
def remote(
    to: Target,
    func: Callable[..., Any] | str,
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET_TIMEOUT,
) -> PyRRef[Any]:
    """Start a function as `rpc_async` does, but leave its result on that worker, and return a reference to it.

    The reference can be used and sent at once. If the function raises, so does each use. `timeout` bounds the making
    of the value.
    """
    return wrap(this_worker.native().remote(to, func, args, kwargs, timeout))
