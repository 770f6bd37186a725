"""What two workers have chosen to talk by."""

from dataclasses import dataclass

from farcall import _native
from farcall._base import this_worker
from farcall._base.worker_info import Target

__all__ = ["LinkInfo", "get_link_info"]


@dataclass(frozen=True)
class LinkInfo:
    """How this worker reaches another.

    Attributes:
        transport: What carries messages. It is None while there is no link: one opens with the first message, and a
            worker needs none to itself.
        channels: The channels that both workers have, best first.
        routes: For each (device here, device there) that a request or a reply can take, such as `("cuda:0", "cpu")`,
            the channel that serves it, or None if none does.
    """

    transport: str | None
    channels: tuple[str, ...]
    routes: dict[tuple[str, str], str | None]


def get_link_info(worker: Target) -> LinkInfo:
    """The transport and channels between this worker and `worker`: a name, a rank or a `WorkerInfo`."""
    core = this_worker.native()
    transport, channels, routes = _native.link_to(core, core.worker(worker)[0])
    by_pair = {(source, target): channel for source, target, channel in routes}
    return LinkInfo(transport, tuple(channels), by_pair)
