"""Keeps CUDA's streams in order around the values that farcall hands over. Nothing here starts CUDA by itself.

A *side* stream is any but its device's default one. Functions start on the default streams, so a program that uses no
side stream needs no ordering, and is given none.
"""

import functools
import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Stream

from farcall import _native
from farcall._torch import cuda

__all__ = [
    "Arrived",
    "Made",
    "allocate_block",
    "carry",
    "completed",
    "current_address",
    "hand_to_default_streams",
    "has_strayed",
    "on_own_stream",
    "return_to_defaults",
    "take_from_default_streams",
    "wait_for",
]

# How many objects of a value are looked at in search of its tensors.
_SEARCH_LIMIT = 100_000
# These lead to the whole program.
_NOT_SEARCHED = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType)


def current_address(device: int) -> int:
    """The `cudaStream_t` of a device's current stream, which is 0 for the default one."""
    return cuda.current_raw_stream(device)  # type: ignore[no-any-return]


def _side_streams() -> list[Stream]:
    """Those of this thread's current streams that are side streams."""
    if not torch.cuda.is_initialized():
        return []
    devices = range(cuda.device_count())
    return [torch.cuda.current_stream(device) for device in devices if current_address(device)]


@functools.cache
def _default_stream(device: int) -> Stream:
    return torch.cuda.default_stream(device)


def has_strayed() -> bool:
    """Whether this thread's device or streams are not those of a new thread."""
    return torch.cuda.is_initialized() and bool(cuda.current_device() or _side_streams())


def _make_current(device: int, streams: Iterable[Stream]) -> None:
    for stream in streams:
        torch.cuda.set_stream(stream)
    if device:
        torch.cuda.set_device(device)
    else:
        cuda.exchange_device(0)


def carry() -> Callable[[], None]:
    """A function that gives a thread which has not strayed the device and the streams that this one has now."""
    return functools.partial(_make_current, torch.cuda.current_device(), _side_streams())


def return_to_defaults() -> None:
    _make_current(0, [_default_stream(stream.device_index) for stream in _side_streams()])


@functools.cache
def _own_stream(device: int) -> Stream:
    address = _native.own_stream(device)
    return Stream(device, priority=-1) if address is None else torch.cuda.ExternalStream(address, device)


@contextmanager
def on_own_stream(device: int) -> Iterator[None]:
    """Work in the block waits for none of the program's, and what it allocates may be written at once."""
    with torch.cuda.device(device):
        outer = torch.cuda.current_stream(device) if current_address(device) else _default_stream(device)
        torch.cuda.set_stream(_own_stream(device))
        try:
            yield
        finally:
            torch.cuda.set_stream(outer)


def allocate_block(device: int, size: int) -> tuple[Tensor, int]:
    with on_own_stream(device):
        block = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
    return block, block.data_ptr()


def wait_for(device: torch.device) -> None:
    """Wait for the work on an accelerator's current stream. On CUDA that honours the call's timeout, and Ctrl-C."""
    if device.type != "cuda":
        torch.accelerator.current_stream(device).synchronize()
        return
    with torch.cuda.device(device):
        _native.wait_until(torch.cuda.current_stream(device).record_event().query)


def completed(tensor: Tensor) -> Tensor:
    """`tensor`, which this thread has just computed, once any stream may use it."""
    if tensor.is_cuda:
        wait_for(tensor.device)
    return tensor


class Arrived:
    """The blocks of a message. They are complete, but their memory belongs to the stream that received them."""

    def __init__(self, blocks: list[Tensor]) -> None:
        self._blocks = [block for block in blocks if block.is_cuda]
        for block in self._blocks:
            block.record_stream(_default_stream(block.get_device()))
        self.take(None)

    def take(self, value: object) -> None:
        """Let this thread's current streams use the message's value."""
        _record(self._blocks, _side_streams())


class Made:
    """Where this thread's streams stand, as it hands over a value that it has made."""

    def __init__(self) -> None:
        self._points = {stream.device_index: stream.record_event() for stream in _side_streams()}
        self._recorded_on: set[Stream] = set()

    def take(self, value: object) -> None:
        """Let this thread's current streams use `value`.

        They follow the streams that made it, and the default streams, where it may have been changed since.
        """
        streams = _follow_default_streams()
        for device, point in self._points.items():
            stream = torch.cuda.current_stream(device)
            stream.wait_event(point)
            streams.append(stream)
        if unrecorded := list(set(streams) - self._recorded_on):
            _record(_tensors_in(value), unrecorded)
            self._recorded_on.update(unrecorded)


def hand_to_default_streams(value: object) -> None:
    """Let the default streams use `value`, after the work on this thread's current ones."""
    if streams := _side_streams():
        for stream in streams:
            _default_stream(stream.device_index).wait_stream(stream)
        _record(_tensors_in(value), [_default_stream(stream.device_index) for stream in streams])


def take_from_default_streams(value: object) -> None:
    """Let this thread's current streams use `value`, after the work on the default ones."""
    if streams := _follow_default_streams():
        _record(_tensors_in(value), streams)


def _follow_default_streams() -> list[Stream]:
    """Has this thread's side streams do so, and gives them."""
    streams = _side_streams()
    for stream in streams:
        stream.wait_stream(_default_stream(stream.device_index))
    return streams


def _record(tensors: Iterable[Tensor], streams: list[Stream]) -> None:
    """Keep the allocator from reusing the tensors' memory while these streams may still use it."""
    for tensor in tensors:
        for stream in streams:
            if tensor.get_device() == stream.device_index:
                tensor.record_stream(stream)


def _tensors_in(value: object) -> Iterator[Tensor]:
    """The dense CUDA tensors that `value` holds, nearest first."""
    seen, waiting = {id(value)}, deque[Any]([value])
    while waiting:
        item = waiting.popleft()
        if issubclass(type(item), _NOT_SEARCHED):
            continue
        if issubclass(type(item), Tensor) and _has_own_cuda_memory(item):
            yield item
        for inner in gc.get_referents(item):
            if len(seen) < _SEARCH_LIMIT and id(inner) not in seen and _may_hold_tensors(inner):
                seen.add(id(inner))
                waiting.append(inner)


def _may_hold_tensors(item: object) -> bool:
    return gc.is_tracked(item) or issubclass(type(item), Tensor)


def _has_own_cuda_memory(tensor: Any) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    return bool(tensor.is_cuda and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized))
