"""The contract of a channel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from farcall import _native

__all__ = ["ACCELERATOR", "Channel", "Described", "wait_until"]

ACCELERATOR = "*"
"""In `Channel.device_pairs`, any device type but the CPU."""


class Described:
    """What a channel of either kind says of itself.

    Attributes:
        name: How both workers know it. It is used only between workers that have both registered it.
        priority: Of the channels that serve a pair of devices, two workers use the one whose priorities sum highest.
            The built-in ones have 0.
        device_pairs: The (source, target) device types that it serves, which must be the same on every worker.
        same_host_only: Whether it works only between workers on one host.
    """

    name: str
    priority: int = 1
    device_pairs: Sequence[tuple[str, str]] = (("cpu", "cpu"),)
    same_host_only: bool = False


class Channel(Described, ABC):
    """Turns a block of memory on one worker into chunks for the link, and those into a block on another.

    A block is a flat `uint8` tensor, and holds one tensor or several that overlap. One instance serves every peer, on
    many threads at once. What either method raises fails that one call, and the link stays up. The other
    worker's device is given by name, such as `"cuda:1"`, since this worker's torch need not know its type.

    A subclass sets `name`, and may set `priority`, `device_pairs` and `same_host_only`.
    """

    @abstractmethod
    def send(self, block: Tensor, target: str) -> Iterable[Tensor | bytes]:
        """Give the chunks for `block`, as contiguous CPU tensors or bytes: in all, at most 64 KiB more than it holds.

        This runs on the thread that sends the message, with that thread's current stream. Each chunk has been sent or
        copied before the next is asked for, so its memory may be used again. The block may be the caller's own memory,
        which is not to be changed or kept. The receiver may never collect the chunks.
        """

    @abstractmethod
    def receive(self, chunks: Iterator[Tensor], size: int, source: str, target: torch.device) -> Tensor:
        """Give a new block of `size` bytes on `target`, with every copy into it complete: any stream may use it next.

        `chunks` waits for each chunk that is not empty, and gives it as a flat `uint8` CPU tensor that may be kept. It
        raises if the sender dies or gives up, and gives nothing more once this method has returned.
        """


def wait_until(ready: Callable[[], object]) -> None:
    """Call `ready` until it gives a true value. This is how a channel waits for its hardware.

    While a channel sends or receives a block, this raises once the call has timed out or is interrupted, or either
    worker has gone. The channel should let that exception pass.
    """
    _native.wait_until(ready)
