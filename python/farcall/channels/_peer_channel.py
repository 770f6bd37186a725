"""The contract of a channel that keeps state for each peer, and learns what became of each block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from farcall.channels._channel import Described

__all__ = ["Pair", "Parcel", "PeerChannel", "Receiver", "Sender"]


@dataclass(frozen=True)
class Pair:
    """One device on a sending worker, and one on a receiving worker.

    Attributes:
        peer: The other worker's name, which is this one's own for calls to itself.
        same_host: Whether it is on this host.
        source: The sender's device, such as `"cuda:1"`.
        target: The receiver's device.
    """

    peer: str
    same_host: bool
    source: str
    target: str


@dataclass(frozen=True)
class Parcel:
    """What a sender makes of a block.

    Attributes:
        data: For the receiver: the block, or where to find it. At most 64 KiB more than the block holds.
        settle: Called exactly once, on one of farcall's threads. `"consumed"` says that `receive` has returned, and
            `"discarded"` that it has raised or will never be called. After `"peer_gone"` the workers have parted, but
            the peer may be alive, and still reading.
    """

    data: bytes
    settle: Callable[[Literal["consumed", "discarded", "peer_gone"]], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"a parcel's data must be bytes, not a {type(self.data).__name__}")
        if not (self.settle is None or callable(self.settle)):
            raise TypeError(f"a parcel's settle must be None or callable, not a {type(self.settle).__name__}")


class Sender(ABC):
    """The sending end of a pair. Many threads use it at once.

    Attributes:
        greeting: At most 64 KiB for `open_receiver`.
    """

    greeting: bytes = b""

    @abstractmethod
    def send(self, block: Tensor) -> Parcel | None:
        """Capture `block`, a flat `uint8` tensor, or give None to leave this one to the next channel.

        This runs on the thread that sends the message, with that thread's current stream. A block on the CPU is a copy
        that may be kept. One on an accelerator may be the caller's own memory, which can change once this returns.
        """

    def close(self) -> None:  # noqa: B027
        """Called once: when the pair was declined or the workers have parted, after every parcel has been settled."""


class Receiver(ABC):
    """The receiving end of a pair. Many threads use it at once, and parcels come in any order."""

    @abstractmethod
    def receive(self, data: bytes, size: int) -> Tensor:
        """Give a new block of `size` bytes on the target device, which is complete and owes nothing to the sender."""

    def close(self) -> None:  # noqa: B027
        """Called once: when the workers have parted, and no message from the sender is left."""


class PeerChannel(Described, ABC):
    """A channel with a sender and a receiver for each pair. It suits memory that the receiver fetches, as with RDMA.

    The first block for a pair opens both ends, and waits for that for at most 10 seconds. If either method gives None
    or raises, the channel has declined the pair, and the next channel serves it. Only after a lack of memory is it
    asked again. What `send` or `receive` raises fails that one call.

    A subclass sets `name`, and may set `priority`, `device_pairs` and `same_host_only`.
    """

    @abstractmethod
    def open_sender(self, pair: Pair) -> Sender | None:
        """Called on the thread that sends the first block."""

    @abstractmethod
    def open_receiver(self, pair: Pair, greeting: bytes) -> Receiver | None:
        """Called on one of farcall's threads. This is the place to try whether the peer can be reached."""
