"""Which workers an executor may use, and which of them have room for a task."""

import time
from collections import Counter
from collections.abc import Iterable

from farcall import _native
from farcall._base.worker_info import Target, WorkerInfo

__all__ = ["Places"]

# A lost worker may still be listed for a moment, and one that is leaving for long. Its place, always free, would take
# task after task. It is tried again after this, since a successor may have its name.
_PASSED_OVER_SECONDS = 0.25


class Places:
    """A place holds one task. A worker has one, or as many as the times that it is named. The caller locks."""

    def __init__(self, agent: _native.Agent, workers: Iterable[Target] | None) -> None:
        self._agent = agent
        self._named = None if workers is None else _count_mentions(workers)
        self._taken: Counter[str] = Counter()
        self._passed_over_until: dict[str, float] = {}

    def __str__(self) -> str:
        if self._named is None:
            return "another Python worker"
        return " or ".join(worker if isinstance(worker, str) else f"rank {worker}" for worker in self._named)

    def live(self) -> dict[str, int]:
        """How many places each live worker has, free or not."""
        if self._named is None:
            own_name = self._agent.worker(None)[0]
            return {name: 1 for name in self._agent.python_members() if name != own_name}
        counts = {name: self._named[name] + self._named[rank] for name, rank in self._agent.members(False)}
        return {name: count for name, count in counts.items() if count}

    def find_free(self, live: dict[str, int]) -> str | None:
        """Of the workers with a free place, the one that has the fewest tasks."""
        now = time.monotonic()
        self._passed_over_until = {name: end for name, end in self._passed_over_until.items() if end > now}
        free = [name for name in live if self._taken[name] < live[name] and name not in self._passed_over_until]
        return min(free, key=self._taken.__getitem__, default=None)

    def take(self, worker: str) -> None:
        self._taken[worker] += 1

    def release(self, worker: str) -> None:
        self._taken[worker] -= 1
        if not self._taken[worker]:
            del self._taken[worker]

    def pass_over(self, worker: str) -> None:
        self._passed_over_until[worker] = time.monotonic() + _PASSED_OVER_SECONDS


def _count_mentions(workers: Iterable[Target]) -> Counter[str | int]:
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of names, ranks or WorkerInfos, or None for all, not {workers!r}")
    mentions = Counter(_name_or_rank(worker) for worker in workers)
    if not mentions:
        raise ValueError("workers is empty. Name at least one, or pass None for all")
    return mentions


def _name_or_rank(worker: Target) -> str | int:
    if isinstance(worker, WorkerInfo):
        return worker.name
    if isinstance(worker, str):
        _native.check_name(worker)
    elif isinstance(worker, int):
        _native.check_rank(worker, None)
    else:
        raise TypeError(f"workers holds {worker!r}, which is no name, rank or WorkerInfo")
    return worker
