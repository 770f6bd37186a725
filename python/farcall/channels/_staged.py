"""The channel for any accelerator that torch supports: through buffers in host memory.

1. Copies go on the calling thread's current stream, so they follow the work that made the tensor, and the work that
   last used the memory that the allocator hands out.
2. Two buffers take turns. While the device copies one, the host fills or sends the other.
3. At most one copy is in flight, and none when a method ends, however it ends. So a block that has arrived is ready
   for every stream, and a buffer in the pool is idle.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import torch
from torch import Tensor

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
    def _staging(self, device: torch.device) -> Iterator[tuple[torch.Stream, Iterator[Tensor]]]:
        """The current stream of `device`, and two buffers in turn."""
        stream = torch.accelerator.current_stream(device)
        try:
            buffers = self._pool.pop()
        except IndexError:
            buffers = _new_buffer(), _new_buffer()
        try:
            yield stream, cycle(buffers)
        finally:
            stream.synchronize()
            self._pool.append(buffers)

    def send(self, block: Tensor, target: str) -> Iterator[Tensor]:
        if block.is_cpu:
            yield from block.split(_CHUNK)
            return
        with self._staging(block.device) as (stream, buffers):
            ready = None
            for piece in block.split(_CHUNK):
                filling = next(buffers)[: len(piece)].copy_(piece, non_blocking=True)
                if ready is not None:
                    yield ready
                stream.synchronize()
                ready = filling
            if ready is not None:
                yield ready

    def receive(self, chunks: Iterator[Tensor], size: int, source: str, target: torch.device) -> Tensor:
        block = torch.empty(size, dtype=torch.uint8, device=target)
        if block.is_cpu:
            for piece, place in _places(chunks, block):
                place.copy_(piece)
            return block
        with self._staging(target) as (stream, buffers):
            for piece, place in _places(chunks, block):
                staged = next(buffers)[: len(piece)].copy_(piece)
                stream.synchronize()
                place.copy_(staged, non_blocking=True)
        return block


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
