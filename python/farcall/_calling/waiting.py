"""Waiting for several futures, which may be farcall's or torch's."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from farcall import _native
from farcall._base import this_worker
from farcall._calling.futures import Future, StockFuture, completed, unwatch, watch
from farcall._torch.futures import collect_stock

__all__ = ["as_completed", "collect", "collect_all", "wait_all"]

T = TypeVar("T")

_mirrors: "weakref.WeakKeyDictionary[StockFuture[Any], Future[None]]" = weakref.WeakKeyDictionary()


def _check_futures(futures: list[Any]) -> None:
    for future in futures:
        # torch has an error of its own for None.
        if future is not None and not hasattr(future, "wait"):
            raise TypeError(
                f"only the futures of farcall and of torch can be waited for here, not a {type(future).__name__}. "
                "For references use as_completed, and for an Executor's futures concurrent.futures.wait"
            )


def _any_promise(futures: list[StockFuture[Any]]) -> _native.Promise | None:
    return next((future._promise for future in futures if isinstance(future, Future)), None)


def _promises(futures: list[StockFuture[Any]]) -> list[_native.Promise] | None:
    """A promise for each future, or None if they are all torch's and there is no agent to wait in."""
    known = _any_promise(futures)
    if known is None and not this_worker.is_active():
        return None
    template = known or this_worker.native().promise()

    def mirror(stock: StockFuture[Any]) -> _native.Promise:
        promise = template.sibling()
        stock.add_done_callback(lambda done: promise.complete(_failure(done) is None))
        return promise

    return [future._promise if isinstance(future, Future) else mirror(future) for future in futures]


def _failure(future: StockFuture[Any]) -> Exception | None:
    if isinstance(future, Future):
        return future._error
    try:
        future.wait()
    except Exception as error:
        return error.with_traceback(None)
    return None


def wait_all(futures: Iterable[StockFuture[T]]) -> list[T]:
    """Wait for every future and return their results. Raise as soon as one of them fails."""
    futures = list(futures)
    _check_futures(futures)
    if (promises := _promises(futures)) is None:
        collect_stock(futures).wait()
    elif (failed := _native.wait_all(promises, None)) is not None and failed < len(futures):
        futures[failed].wait()
    return [future.wait() for future in futures]


def collect_all(futures: Iterable[StockFuture[T]]) -> StockFuture[list[StockFuture[T]]]:
    """A future of the list of `futures`. It is done when they all are, and fails as soon as one of them does."""
    futures = list(futures)
    return collect(futures, futures)


def collect(futures: list[StockFuture[Any]], value: list[StockFuture[Any]]) -> StockFuture[list[StockFuture[Any]]]:
    """`collect_all`, with `value` as its result. That must be `futures` if they are all torch's."""
    _check_futures(futures)
    known = _any_promise(futures)
    if not futures and this_worker.is_active():
        return completed(this_worker.native().promise(), value)
    if known is None:
        return collect_stock(futures)  # type: ignore[no-any-return]
    collected: Future[list[StockFuture[Any]]] = Future()
    collected._promise = known.sibling()
    left = set(range(len(futures)))
    lock = threading.RLock()

    def count(index: int) -> None:
        failure = _failure(futures[index])
        with lock:
            last = index in left and (len(left) == 1 or failure is not None)
            left.difference_update(list(left) if last else [index])
        if last and failure is None:
            collected._set_result(value, None)
        elif last:
            collected.set_exception(failure)
            for future, notice in zip(futures, notices, strict=True):
                if isinstance(future, Future):
                    unwatch(future, notice)
        if last:
            notices.clear()

    notices = [partial(count, index) for index in range(len(futures))]
    for future, notice in zip(futures, list(notices), strict=True):
        watch(future, notice)
    return collected


def _mirror(stock: StockFuture[Any], template: _native.Promise) -> Future[None]:
    """A future that is done when one of torch's is. There is only one, since torch's callbacks cannot be taken back."""
    if (mirror := _mirrors.get(stock)) is None:
        mirror = _mirrors[stock] = Future()
        mirror._promise = template.sibling()
        stock.add_done_callback(lambda _: mirror._set_result(None, None))
    return mirror


class _Arrivals(Generic[T]):
    """Futures in the order in which they are done. It holds each only until that has been taken."""

    def __init__(self, futures: list[StockFuture[T]], template: _native.Promise) -> None:
        self._template = template
        self._lock = threading.RLock()
        self._done: deque[StockFuture[T]] = deque()
        self._awaited: _native.Promise | None = None
        # For each index, the future, the one that is watched for it, and the notice there.
        self._pending: dict[int, tuple[StockFuture[T], Future[Any], partial[None]]] = {}
        for index, future in enumerate(futures):
            watched = future if isinstance(future, Future) else _mirror(future, template)
            notice = partial(self._arrive, index)
            self._pending[index] = future, watched, notice
            watch(watched, notice)

    def _arrive(self, index: int) -> None:
        with self._lock:
            if entry := self._pending.pop(index, None):
                self._done.append(entry[0])
            if self._done and self._awaited is not None:
                self._awaited.complete(True)

    def take(self, timeout: float | None) -> StockFuture[T] | None:
        """The next future, or None if none is done within `timeout`."""
        with self._lock:
            self._awaited = awaited = None if self._done else self._template.sibling()
        if awaited is not None and _native.wait_all([awaited], timeout) is None:
            return None
        return self._done.popleft()

    def close(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, {}
        for _, watched, notice in pending.values():
            unwatch(watched, notice)


def as_completed(futures: Iterable[StockFuture[T]], timeout: float | None = None) -> Iterator[StockFuture[T]]:
    """Give each future as soon as it is done, and let go of it.

    Raises:
        TimeoutError: They were not all done within `timeout` seconds of this call. The calls go on.
    """
    futures = list(futures)
    if not futures:
        return iter(())
    end = None if timeout is None else time.monotonic() + timeout
    count, template = len(futures), (_any_promise(futures) or this_worker.native().promise()).sibling()
    arrivals = _Arrivals(futures, template)

    def take(left: int) -> StockFuture[T]:
        if (future := arrivals.take(None if end is None else end - time.monotonic())) is None:
            arrivals.close()
            raise TimeoutError(f"{left} of {count} futures were not done within {timeout} seconds")
        return future

    given = (take(left) for left in range(count, 0, -1))
    weakref.finalize(given, arrivals.close).atexit = False
    return given
