"""Stands between a channel and native code, which trusts the addresses and blocks that it is given."""

from collections.abc import Iterator

import torch
from torch import Tensor

from farcall._base.cuda_streams import completed
from farcall._torch.tensors import is_zero_tensor
from farcall.channels._channel import Channel, Described
from farcall.channels._peer_channel import Pair, Parcel, PeerChannel, Receiver, Sender

__all__ = ["Adapter", "PeerAdapter", "PlainAdapter"]

# The size of the widest element, which a block's offset in its storage must be a multiple of.
_ALIGNMENT = 16

_PairFields = tuple[str, bool, str, str]


class Adapter:
    def __init__(self, channel: Described) -> None:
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


class PlainAdapter(Adapter):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._channel = channel

    def send(self, block: Tensor, target: str) -> Iterator[tuple[Tensor, int, int]]:
        return map(_locate, self._channel.send(block, target))

    def receive(self, chunks: Iterator[Tensor], size: int, source: str, target: str) -> Tensor:
        device = torch.device(target)
        return _checked(self._channel.receive(chunks, size, source, device), size, device)


class PeerAdapter(Adapter):
    def __init__(self, channel: PeerChannel) -> None:
        super().__init__(channel)
        self._channel = channel

    def open_sender(self, fields: _PairFields) -> "tuple[_SenderAdapter, bytes] | None":
        sender = self._channel.open_sender(Pair(*fields))
        if sender is None:
            return None
        if not isinstance(sender, Sender) or not isinstance(sender.greeting, bytes):
            raise TypeError(f"open_sender must give None, or a Sender whose greeting is bytes, not {sender!r}")
        return _SenderAdapter(sender), sender.greeting

    def open_receiver(self, fields: _PairFields, greeting: bytes) -> "_ReceiverAdapter | None":
        pair = Pair(*fields)
        receiver = self._channel.open_receiver(pair, greeting)
        if receiver is None:
            return None
        if not isinstance(receiver, Receiver):
            raise TypeError(f"open_receiver must give None or a Receiver, not {_describe(receiver)}")
        return _ReceiverAdapter(receiver, torch.device(pair.target))


class _SenderAdapter:
    def __init__(self, sender: Sender) -> None:
        self._sender, self.close = sender, sender.close

    def send(self, block: Tensor) -> tuple[bytes, object] | None:
        parcel = self._sender.send(block)
        if parcel is None:
            return None
        if not isinstance(parcel, Parcel):
            raise TypeError(f"send must give None or a Parcel, not {_describe(parcel)}")
        return parcel.data, parcel.settle


class _ReceiverAdapter:
    def __init__(self, receiver: Receiver, target: torch.device) -> None:
        self._receiver, self._target, self.close = receiver, target, receiver.close

    def receive(self, data: bytes, size: int) -> Tensor:
        return _checked(self._receiver.receive(data, size), size, self._target)


def _checked(block: Tensor, size: int, device: torch.device) -> Tensor:
    if not (_is_contiguous(block) and (block.dtype, block.shape, block.device) == (torch.uint8, (size,), device)):
        raise TypeError(f"receive must give {size} contiguous uint8 on {device}, not {_describe(block)}")
    return completed(block.clone()) if block.storage_offset() % _ALIGNMENT else block


def _is_pair_of_types(pair: object) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(end, str) and ":" not in end for end in pair)


def _is_contiguous(value: object) -> bool:
    """Whether `value` is a tensor whose elements are one run of bytes, as they stand in memory."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return False
    return value.is_contiguous() and not (value.is_conj() or value.is_neg() or is_zero_tensor(value))


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    kind = "tensor" if _is_contiguous(value) else "non-contiguous tensor"
    return f"a {kind} of {value.numel()} {value.dtype} on {value.device}"


def _locate(chunk: Tensor | bytes) -> tuple[Tensor, int, int]:
    if isinstance(chunk, bytes | bytearray | memoryview):
        data = bytearray(chunk)
        chunk = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, device="cpu")
    if not (_is_contiguous(chunk) and chunk.is_cpu):
        raise TypeError(f"send must give bytes or contiguous CPU tensors, not {_describe(chunk)}")
    return chunk, chunk.data_ptr(), chunk.nbytes
