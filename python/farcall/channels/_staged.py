"""The channel for any accelerator that torch supports: through buffers in host memory.

1. A tensor leaves on the calling thread's current stream, so it follows the work that made it. On CUDA it arrives on
   farcall's own stream, and elsewhere on the current one.
2. Two buffers take turns. While the device copies one, the host fills or sends the other.
3. At most one copy is in flight, and none when a method has succeeded. So a block that has arrived is ready for every
   stream, and a buffer in the pool is idle.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import cycle

import torch
from torch import Tensor

from farcall._base.cuda_streams import on_own_stream, wait_for
from farcall.channels._channel import ACCELERATOR, Channel

__all__ = ["StagedChannel"]

# Bytes in a buffer. Not tuned on an accelerator.
_CHUNK = 2 << 20
# Pairs of buffers kept for reuse. Transfers beyond that many at once make their own.
_KEPT = 8


def _new_buffer() -> Tensor:
    # One made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        try:
            return torch.empty(_CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:
            # torch has no way to ask whether an accelerator can pin memory.
            return torch.empty(_CHUNK, dtype=torch.uint8, device="cpu")


class StagedChannel(Channel):
    name = "cuda_basic"
    priority = 0
    device_pairs = ((ACCELERATOR, ACCELERATOR), (ACCELERATOR, "cpu"), ("cpu", ACCELERATOR))

    def __init__(self) -> None:
        self._pool: deque[tuple[Tensor, Tensor]] = deque(maxlen=_KEPT)

    @contextmanager
    def _staging(self, device: torch.device) -> Iterator[Iterator[Tensor]]:
        """Two buffers in turn, for copies on the current stream of `device`."""
        try:
            buffers = self._pool.pop()
        except IndexError:
            buffers = _new_buffer(), _new_buffer()
        try:
            yield cycle(buffers)
        except BaseException:
            # On CUDA it may be this wait that has timed out, and torch keeps the buffers until their copies are done.
            if device.type != "cuda":
                wait_for(device)
            raise
        self._pool.append(buffers)

    def send(self, block: Tensor, target: str) -> Iterator[Tensor]:
        if block.is_cpu:
            yield from block.split(_CHUNK)
            return
        with self._staging(block.device) as buffers:
            ready = None
            for piece in block.split(_CHUNK):
                filling = next(buffers)[: len(piece)].copy_(piece, non_blocking=True)
                if ready is not None:
                    yield ready
                wait_for(block.device)
                ready = filling
            if ready is not None:
                yield ready

    def receive(self, chunks: Iterator[Tensor], size: int, source: str, target: torch.device) -> Tensor:
        with on_own_stream(target.index) if target.type == "cuda" else nullcontext():
            block = torch.empty(size, dtype=torch.uint8, device=target)
            if block.is_cpu:
                for piece, place in _places(chunks, block):
                    place.copy_(piece)
            else:
                self._upload(chunks, block)
        return block

    def _upload(self, chunks: Iterator[Tensor], block: Tensor) -> None:
        with self._staging(block.device) as buffers:
            for piece, place in _places(chunks, block):
                staged = next(buffers)[: len(piece)].copy_(piece)
                wait_for(block.device)
                place.copy_(staged, non_blocking=True)
            wait_for(block.device)


def _places(chunks: Iterator[Tensor], block: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The chunks in pieces that fit a buffer, each with its part of `block`."""
    end = 0
    for piece in (piece for chunk in chunks for piece in chunk.split(_CHUNK)):
        start, end = end, end + len(piece)
        if end > len(block):
            break
        yield piece, block[start:end]
    if end != len(block):
        raise ValueError(f"{end} bytes came for a block of {len(block)}")
