"""The Python channels of this process, in the form in which the native agent takes them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farcall.channels._channel import Channel

__all__ = ["Adapter", "register_channel", "registered"]

_NATIVE = "basic"
# The size of the widest element, which a block's offset in its storage must be a multiple of.
_ALIGNMENT = 16


class Adapter:
    """Stands between a channel and native code, which trusts the addresses and blocks that it is given."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.name = getattr(channel, "name", "")
        self.priority = channel.priority
        self.same_host_only = bool(channel.same_host_only)
        self.device_pairs = list(channel.device_pairs)
        kind = type(channel).__name__
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"{kind}.name must be a string that is not empty, not {self.name!r}")
        if not isinstance(self.priority, int) or not -(2**31) <= self.priority < 2**31:
            raise ValueError(f"{kind}.priority must be an integer of 32 bits, not {self.priority!r}")
        if not self.device_pairs or not all(map(_is_pair_of_types, self.device_pairs)):
            raise ValueError(
                f"{kind}.device_pairs must hold tuples of two device types, as [('cuda', 'cpu')] does, "
                f"not {channel.device_pairs!r}"
            )

    def send(self, block: Tensor, target: str) -> Iterator[tuple[Tensor, int, int]]:
        return map(_locate, self._channel.send(block, target))

    def receive(self, chunks: Iterator[Tensor], size: int, source: str, target: str) -> Tensor:
        device = torch.device(target)
        block = self._channel.receive(chunks, size, source, device)
        if not (_is_dense(block) and (block.dtype, block.shape, block.device) == (torch.uint8, (size,), device)):
            raise TypeError(f"receive must give {size} contiguous uint8 on {target}, not {_describe(block)}")
        return block.clone() if block.storage_offset() % _ALIGNMENT else block


def _is_pair_of_types(pair: object) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(end, str) and ":" not in end for end in pair)


def _is_dense(value: object) -> bool:
    """Whether `value` is a tensor whose elements are one run of bytes, as they stand in memory."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    return value.is_contiguous() and not (value.is_conj() or value.is_neg() or value._is_zerotensor())


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"a {'' if _is_dense(value) else 'non-contiguous '}tensor of {value.numel()} {value.dtype} on {value.device}"


def _locate(chunk: Tensor | bytes) -> tuple[Tensor, int, int]:
    if isinstance(chunk, bytes | bytearray | memoryview):
        data = bytearray(chunk)
        chunk = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, device="cpu")
    if not (_is_dense(chunk) and chunk.is_cpu):
        raise TypeError(f"send must give bytes or contiguous CPU tensors, not {_describe(chunk)}")
    return chunk, chunk.data_ptr(), chunk.nbytes


_adapters: dict[str, Adapter] = {}


def register_channel(channel: Channel) -> None:
    """Offer `channel` in every group that this process joins from now on. Call it before `init_rpc`, on each worker."""
    if not isinstance(channel, Channel):
        raise TypeError(f"register_channel takes an instance of a subclass of Channel, not {channel!r}")
    adapter = Adapter(channel)
    if adapter.name == _NATIVE or _adapters.setdefault(adapter.name, adapter) is not adapter:
        raise ValueError(f"a channel named {adapter.name!r} is already registered")


def registered() -> list[Adapter]:
    return list(_adapters.values())
