"""Waiting for workers to join."""

import math
import operator
import time
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import SupportsIndex

from farcall import _native
from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import CallTimeoutError, RpcError
from farcall._base.text import some_of

__all__ = ["wait_for_workers"]

# An observer would not do: it hears nothing of a shutdown, nor anything while a user's observer is the one that waits.
_POLL_SECONDS = 0.02
_MOST_NAMES_SHOWN = 32


def wait_for_workers(names_or_count: str | Iterable[str] | int, timeout: float = UNSET_TIMEOUT) -> None:
    """Wait until the workers named, or at least that many, are live at the same time. They need not call this.

    Args:
        names_or_count: A count is of what `get_worker_infos` lists, so a member counts itself.
        timeout: Seconds, or 0 for no limit. By default, the `rpc_timeout` of the options.

    Raises:
        CallTimeoutError: They have not come. Its text says who is missing.
    """
    find_missing = _condition(names_or_count)
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, or 0 for no limit, not {timeout!r}")
    if not (timeout >= 0 or timeout == UNSET_TIMEOUT):
        raise ValueError(f"timeout must not be negative, and is {timeout}")
    agent = this_worker.native()
    seconds = agent.timeout if timeout == UNSET_TIMEOUT else float(timeout)
    end = time.monotonic() + (seconds or math.inf)
    # Without a link to it, a member's death would go unseen.
    members = agent.members(True)
    while missing := find_missing([name for name, _ in members]):
        left = end - time.monotonic()
        if left <= 0:
            raise CallTimeoutError(f"waited {seconds:g} s for {missing}")
        # Unlike a sleep, this gives up a function's place among the `num_worker_threads`.
        _native.wait_all([agent.promise()], min(left, _POLL_SECONDS))
        if agent.is_stopped:
            raise RpcError(f"RPC was shut down during a wait for {missing}")
        members = agent.members(False)


def _condition(wanted: str | Iterable[str] | int) -> Callable[[list[str]], str | None]:
    """A function from the names of the live workers to a description of those that are missing, if any are."""
    if isinstance(wanted, str):
        wanted = [wanted]
    if isinstance(wanted, Iterable):
        names = list(wanted)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"a worker's name must be a string, not {name!r}")
            _native.check_name(name)
        return partial(_missing_by_name, names)
    if not isinstance(wanted, SupportsIndex):
        raise TypeError(f"names_or_count must be workers' names or an int, not {wanted!r}")
    if wanted < 0:
        raise ValueError(f"a count of workers must not be negative, and is {wanted}")
    return partial(_missing_by_count, operator.index(wanted))


def _missing_by_name(names: list[str], live: list[str]) -> str | None:
    absent = sorted(set(names).difference(live))
    return f"{_named(absent)} to join. Live: {_named(live)}" if absent else None


def _missing_by_count(count: int, live: list[str]) -> str | None:
    absent = count - len(live)
    return f"{absent} more of {count} workers to join. Live: {_named(live)}" if absent > 0 else None


def _named(names: list[str]) -> str:
    return some_of(names, _MOST_NAMES_SHOWN) or "none"
