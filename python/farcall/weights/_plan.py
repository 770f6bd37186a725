"""Matches a target's entries with its sources', and finds every fault before anything is written."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from farcall._base.errors import RpcError
from farcall._calling.sharing import SCALARS
from farcall.serialization._shards import local_of, shard_of
from farcall.serialization._tensors import bytes_needed
from farcall.weights._boxes import Copy, GapError, cover
from farcall.weights._targets import Entries, Replaceable, Unwritable

__all__ = ["Plan"]

# Names or faults in an error.
_MOST_LISTED = 10
_EVERY_BYTE = (0, 1 << 62)

# What the sources have under one name, each with its index.
_Offered = list[tuple[int, Any]]


class _Write(NamedTuple):
    tensor: Tensor
    copies: list[Copy]


class _MismatchError(Exception):
    """Its text follows the entry's name."""


class Plan:
    def __init__(self, entries: Entries, sources: list[Any], strict: bool) -> None:
        """Raises unless `sources` can be loaded into `entries`."""
        # By the memory that is written. Of tied tensors the last counts, as it would for load_state_dict.
        self.writes: dict[Hashable, _Write] = {}
        # Each with the index of its source, and the value.
        self.assignments: list[tuple[Callable[[Any], object], int, Any]] = []
        self.unexpected: list[str] = []
        self._absent: list[tuple[str, object]] = []
        self._faults: list[str] = []

        for source in sources:
            if not isinstance(source, Mapping):
                raise TypeError(f"a source must refer to a state dict, but one refers to a {type(source).__name__}")
        self._match(entries, list(enumerate(sources)), "")
        self.missing = [name for name, entry in self._absent if not self._is_written(entry)]

        faults = []
        if strict and self.missing:
            faults.append(f"names are missing from the sources: {_some(list(map(repr, self.missing)), ', ')}")
        if strict and self.unexpected:
            faults.append(f"the target lacks these unexpected names: {_some(list(map(repr, self.unexpected)), ', ')}")
        if faults := faults + self._faults:
            raise RpcError(f"cannot load the weights, so the target is unchanged: {_some(faults, '; ')}")

    def spans_of(self, index: int, start: int) -> list[tuple[int, int]]:
        """The bytes that are needed of one source, whose snapshot begins at the address `start`."""
        if any(origin == index and type(value) not in SCALARS for _, origin, value in self.assignments):
            return [_EVERY_BYTE]
        spans = []
        for _, copies in self.writes.values():
            for source in (copy.source for copy in copies if copy.origin == index):
                first = source.data_ptr() - start
                size = bytes_needed(source) - int(source.storage_offset()) * source.element_size()
                # One that is all zeros has no bytes in the snapshot.
                if 0 <= first < _EVERY_BYTE[1]:
                    spans.append((first, first + size))
        return spans

    def _is_written(self, entry: object) -> bool:
        """Whether another name is tied to it."""
        return isinstance(entry, Tensor) and _memory_of(entry) in self.writes

    def _match(self, entries: Entries, sources: _Offered, prefix: str) -> None:
        offered: dict[Any, _Offered] = {}
        for index, source in sources:
            for key, value in source.items():
                offered.setdefault(key, []).append((index, value))
        self.unexpected += [f"{prefix}{key}" for key in offered if key not in entries]
        for key, entry in entries.items():
            name = f"{prefix}{key}"
            try:
                if key not in offered:
                    self._absent.append((name, entry))
                elif isinstance(entry, Tensor):
                    self.writes[_memory_of(entry)] = _Write(entry, _copies_for(entry, offered[key]))
                elif isinstance(entry, Replaceable):
                    self.assignments.append((entry.assign, *offered[key][0]))
                elif isinstance(entry, Unwritable):
                    raise _MismatchError(entry.reason)
                else:
                    _check_kind(offered[key], Mapping, "dict")
                    self._match(entry, offered[key], f"{name}.")
            except (_MismatchError, GapError) as fault:
                self._faults.append(f"{name!r} {fault}")


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for tied tensors."""
    if is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    local = local_of(tensor)
    return (
        (local.data_ptr(), local.device, local.dtype, local.shape, local.stride()) if local.data_ptr() else id(tensor)
    )


def _check_kind(offered: _Offered, kind: type, word: str) -> None:
    for _, value in offered:
        if not isinstance(value, kind):
            raise _MismatchError(f"is a {word} in the target, but a {type(value).__name__} in a source")


def _copies_for(tensor: Tensor, offered: _Offered) -> list[Copy]:
    _check_kind(offered, Tensor, "tensor")
    if is_lazy(tensor) or tensor.is_meta:
        raise _MismatchError("has no memory in the target yet. Give it some, as to_empty or a first forward does")
    # A sparse tensor is given other memory, so only the tensor itself will do.
    local = local_of(tensor) if tensor.layout == torch.strided else tensor
    _check_writable(local)
    shard, sources = shard_of(tensor), []
    for index, source in offered:
        if is_lazy(source) or source.is_meta:
            raise _MismatchError("has no data in a source")
        theirs = shard_of(source)
        _check_fit(tensor, shard.shape if shard else tensor.shape, source, theirs.shape if theirs else source.shape)
        sources.append((index, source if type(source) is Tensor else local_of(source), theirs))
    return cover(local, shard, sources)


def _check_writable(local: Tensor) -> None:
    if local.layout != torch.strided or not local.numel():
        return
    if any(stride == 0 and size > 1 for size, stride in zip(local.shape, local.stride(), strict=True)):
        raise _MismatchError("is expanded in the target, so that several of its elements are one")
    if type(local) is Tensor and bytes_needed(local) > local.untyped_storage().nbytes():
        raise _MismatchError("has lost its memory in the target, whose storage has been resized")


def _check_fit(target: Tensor, shape: tuple[int, ...], source: Tensor, their_shape: tuple[int, ...]) -> None:
    if their_shape != shape:
        raise _MismatchError(f"has the shape {list(shape)} in the target, but {list(their_shape)} in a source")
    if source.layout != target.layout:
        raise _MismatchError(f"has the layout {target.layout} in the target, but {source.layout} in a source")
    if source.dtype != target.dtype and not _converts(source.dtype, target.dtype):
        raise _MismatchError(f"is {target.dtype} in the target, to which a source's {source.dtype} does not convert")


def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    if source.is_complex and not target.is_complex:
        return False
    try:
        torch.empty(1, dtype=target, device="cpu").copy_(torch.empty(1, dtype=source, device="cpu"))
    except RuntimeError:
        return False
    return True


def _some(items: list[str], separator: str) -> str:
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f"{separator}and {more} more" if more > 0 else "")
