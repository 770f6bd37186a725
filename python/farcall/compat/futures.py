"""Stands in for two functions of `torch.futures`.

torch runs a future's callbacks in the order in which they were added, and these functions are such callbacks there. So
programs count on the earlier ones having run.
"""

import threading
from collections.abc import Iterable
from typing import Any

from farcall._calling import waiting
from farcall._calling.futures import Future, StockFuture, after_callbacks, watch

__all__ = ["collect_all", "wait_all"]

# Seconds to wait for the callbacks of futures that are done already. torch waits for none of those, so one may in turn
# be waiting for the caller.
_PATIENCE = 10


def _with_callbacks(futures: list[StockFuture[Any]]) -> list[StockFuture[Any]]:
    ends = [(future.done(), end) for future in futures if (end := after_callbacks(future)) is not None]
    of_pending = [end for is_done, end in ends if not is_done]
    of_done = [end for is_done, end in ends if is_done]
    return [*futures, *of_pending, *([_bounded(of_done)] if of_done else [])]


def _bounded(ends: list[Future[None]]) -> Future[None]:
    """A future that is done when `ends` are, or else once `_PATIENCE` has passed."""
    bounded: Future[None] = Future()
    bounded._promise = ends[0]._promise.sibling()
    once = threading.Lock()

    def end() -> None:
        timer.cancel()
        if once.acquire(blocking=False):
            bounded._set_result(None, None)

    timer = threading.Timer(_PATIENCE, end)
    timer.daemon = True
    watch(waiting.collect_all(ends), end)
    if not bounded.done():
        timer.start()
    return bounded


def wait_all(futures: Iterable[StockFuture[Any]]) -> list[Any]:
    """Wait for every future and the callbacks that it has, and return their results. Raise as soon as one fails."""
    futures = list(futures)
    return waiting.wait_all(_with_callbacks(futures))[: len(futures)]


def collect_all(futures: Iterable[StockFuture[Any]]) -> StockFuture[list[StockFuture[Any]]]:
    """A future of the list of `futures`, once they and the callbacks that they have are done, or one has failed."""
    futures = list(futures)
    return waiting.collect(_with_callbacks(futures), futures)
