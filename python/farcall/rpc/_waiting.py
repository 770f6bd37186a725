"""Waiting for several futures, which may be farcall's or torch's."""

import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from farcall import _current, _native
from farcall.rpc._futures import Future, StockFuture, completed, watch

__all__ = ["as_completed", "collect_all", "wait_all"]

T = TypeVar("T")


def _promises(futures: list[StockFuture[Any]]) -> list[_native.Promise] | None:
    """A promise for each future, or None if they are all torch's and there is no agent to wait in."""
    known = next((future._promise for future in futures if isinstance(future, Future)), None)
    if known is None and not _current.is_active():
        return None
    template = known or _current.native().promise()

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


def wait_all(futures: Iterable[StockFuture[Any]]) -> list[Any]:
    """Wait for every future and return their results. Raise as soon as one of them fails."""
    futures = list(futures)
    if (promises := _promises(futures)) is None:
        torch._C._collect_all(futures).wait()  # type: ignore[arg-type]
    elif (failed := _native.wait_all(promises, None)) is not None and failed < len(futures):
        futures[failed].wait()
    return [future.wait() for future in futures]


def collect_all(futures: Iterable[StockFuture[Any]]) -> StockFuture[list[StockFuture[Any]]]:
    """A future of the list of `futures`. It is done when they all are, and fails as soon as one of them does."""
    futures = list(futures)
    known = next((future._promise for future in futures if isinstance(future, Future)), None)
    if not futures and _current.is_active():
        return completed(_current.native().promise(), futures)
    if known is None:
        return torch._C._collect_all(futures)  # type: ignore[arg-type,return-value]
    collected: Future[list[StockFuture[Any]]] = Future()
    collected._promise = known.sibling()
    left = set(range(len(futures)))
    lock = threading.RLock()

    def count(index: int) -> None:
        failure = _failure(futures[index])
        with lock:
            last = index in left and (len(left) == 1 or failure is not None)
            left.difference_update(list(left) if last else [index])
        if last:
            collected._set_result(futures, None) if failure is None else collected.set_exception(failure)

    for index, future in enumerate(futures):
        watch(future, partial(count, index))
    return collected


def as_completed(futures: Iterable[StockFuture[T]], timeout: float | None = None) -> Iterator[StockFuture[T]]:
    """Give each future as soon as it is done.

    Raises:
        TimeoutError: They were not all done within `timeout` seconds of this call. The calls go on.
    """
    futures = list(futures)
    end = None if timeout is None else time.monotonic() + timeout
    known = next((future._promise for future in futures if isinstance(future, Future)), None)
    # The future that is done nth completes the nth of these.
    places = [known.sibling() if known else _current.native().promise() for _ in futures]
    order: list[int] = []
    place_of: dict[int, int] = {}
    lock = threading.RLock()

    def arrive(index: int) -> None:
        with lock:
            if place_of.setdefault(index, len(order)) == len(order):
                order.append(index)
            places[place_of[index]].complete(True)

    for index, future in enumerate(futures):
        watch(future, partial(arrive, index))

    def give() -> Iterator[StockFuture[T]]:
        for index, place in enumerate(places):
            if _native.wait_all([place], None if end is None else end - time.monotonic()) is None:
                raise TimeoutError(
                    f"{len(places) - index} of {len(places)} futures were not done within {timeout} seconds"
                )
            yield futures[order[index]]

    return give()
