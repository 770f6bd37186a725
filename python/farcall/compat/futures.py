"""Stands in for two functions of `torch.futures`.

torch runs a future's callbacks in the order in which they were added, and these functions are such callbacks there. So
programs count on the earlier ones having run.
"""

from collections.abc import Iterable
from typing import Any

from farcall._calling import waiting
from farcall._calling.futures import StockFuture, after_callbacks

__all__ = ["collect_all", "wait_all"]


def _with_callbacks(futures: list[StockFuture[Any]]) -> list[StockFuture[Any]]:
    return [*futures, *filter(None, map(after_callbacks, futures))]


def wait_all(futures: Iterable[StockFuture[Any]]) -> list[Any]:
    """Wait for every future and the callbacks that it has, and return their results. Raise as soon as one fails."""
    futures = list(futures)
    return waiting.wait_all(_with_callbacks(futures))[: len(futures)]


def collect_all(futures: Iterable[StockFuture[Any]]) -> StockFuture[list[StockFuture[Any]]]:
    """A future of the list of `futures`, once they and the callbacks that they have are done, or one has failed."""
    futures = list(futures)
    return waiting.collect(_with_callbacks(futures), futures)
