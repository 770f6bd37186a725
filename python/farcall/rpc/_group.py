"""The group as a whole: who is in it, and what all its members do together."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeVar

from farcall._base import this_worker
from farcall._base.defaults import UNSET_TIMEOUT
from farcall._base.errors import CallTimeoutError
from farcall._base.worker_info import Target, WorkerInfo

__all__ = [
    "MembershipEvent",
    "all_gather",
    "barrier",
    "evict",
    "get_worker_info",
    "get_worker_infos",
    "on_membership_change",
]

T = TypeVar("T")


class MembershipEvent(NamedTuple):
    """A worker has joined, has left by calling shutdown, or is lost. `cause` says more about the last two."""

    worker: WorkerInfo
    kind: Literal["joined", "left", "lost"]
    cause: str | None


def get_worker_info(worker_name: Target | None = None) -> WorkerInfo:
    """A worker by name or rank, or this one."""
    return WorkerInfo(*this_worker.native().worker(worker_name))


def get_worker_infos() -> list[WorkerInfo]:
    """The live members, by rank. From the first call on, this worker keeps a link to each."""
    return [WorkerInfo(*member) for member in this_worker.native().members(True)]


def on_membership_change(callback: Callable[[MembershipEvent], object]) -> None:
    """Call `callback` after each change in the group from now until shutdown.

    Callbacks run on one of farcall's threads, one at a time and in the order of the changes. They may make calls.
    """
    if not callable(callback):
        raise TypeError(f"the callback must be callable, not {callback!r}")
    this_worker.native().observe(
        lambda name, rank, kind, cause: callback(MembershipEvent(WorkerInfo(name, rank), kind, cause))
    )


def evict(worker: Target) -> None:
    """Have every member take a worker that hangs for lost, so that its calls fail and its actors restart.

    It waits up to 2 seconds for the members to confirm that. The worker's process is left as it is.
    """
    this_worker.native().evict(worker)


def all_gather(obj: T, worker_names: Iterable[str] | None = None, timeout: float = UNSET_TIMEOUT) -> dict[str, T]:
    """Give `obj` to every live worker, or to those named, and return what each of them gave, by name.

    All of them must call this, with the same names. One that dies meanwhile may be left out.

    Args:
        timeout: The most seconds to wait. By default there is no limit on waiting for the others to call, and
            `rpc_timeout` limits each delivery.
    """
    agent = this_worker.native()
    try:
        others = agent.gather(obj, list(worker_names or ()) or None, timeout)
    except CallTimeoutError as error:
        seconds = timeout if timeout > 0 else agent.timeout
        raise CallTimeoutError(
            f"{agent.worker(None)[0]} timed out in _all_gather after {seconds:.2f} seconds: {error}"
        ) from None
    return dict(sorted([*others, (agent.worker(None)[0], obj)], key=lambda pair: pair[0]))


def barrier(worker_names: Iterable[str] | None = None, timeout: float = UNSET_TIMEOUT) -> None:
    """Wait until every live worker, or each of those named, has called this. The arguments are `all_gather`'s."""
    all_gather(None, worker_names, timeout)
