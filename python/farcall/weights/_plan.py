"""Matches a target's entries with its sources', and finds every fault before anything is written."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from farcall._base.errors import RpcError
from farcall._base.text import some_of
from farcall.serialization._shards import local_of, shard_of
from farcall.weights._boxes import Copy, MismatchError
from farcall.weights._checks import copies_for, is_dense
from farcall.weights._targets import Entries, Replaceable, Unwritable, items_of, tensors_in

__all__ = ["Plan"]

# Names or faults in an error.
_MOST_LISTED = 10

# What the sources have under one name, each with its index.
_Offered = list[tuple[int, Any]]


class _Assignment(NamedTuple):
    name: str
    assign: Callable[[Any], object]
    origin: int
    value: Any


class Plan:
    def __init__(self, entries: Entries, sources: list[Any], strict: bool) -> None:
        """Raises unless `sources` can be loaded into `entries`."""
        # By the memory that they write. Of tied names the last counts, as it would for load_state_dict.
        self.writes: dict[Hashable, tuple[str, list[Copy]]] = {}
        # The tensors that change. Tied ones may count their changes apart.
        self.changed: list[Tensor] = []
        self.assignments: list[_Assignment] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._absent: list[tuple[str, object]] = []
        self._faults: list[str] = []

        for source in sources:
            if not isinstance(source, Mapping):
                raise TypeError(f"a source must refer to a state dict, but one refers to a {type(source).__name__}")
        self._match(entries, list(enumerate(sources)), "")
        for name, entry in self._absent:
            if isinstance(entry, Tensor) and _memory_of(entry) in self.writes:
                self.changed.append(entry)
            else:
                self.missing.append(name)

        faults = []
        if strict and self.missing:
            faults.append(f"names are missing from the sources: {_quoted(self.missing)}")
        if strict and self.unexpected:
            faults.append(f"the target lacks these unexpected names: {_quoted(self.unexpected)}")
        if faults := faults + self._faults:
            raise RpcError(
                f"cannot load the weights, so the target is unchanged: {some_of(faults, _MOST_LISTED, '; ')}"
            )

    def reads(self) -> Iterator[tuple[int, Tensor]]:
        """Each tensor of a source that is needed, with the source's index."""
        for _, copies in self.writes.values():
            yield from ((copy.origin, copy.source) for copy in copies)
        for assignment in self.assignments:
            yield from ((assignment.origin, tensor) for tensor in tensors_in(assignment.value))

    def _match(self, entries: Entries, sources: _Offered, prefix: str) -> None:
        offered: dict[Any, _Offered] = {}
        for index, source in sources:
            if (items := items_of(source)) is None:
                raise MismatchError(f"has entries in the target, but is of type {type(source).__name__} in a source")
            for key, value in items:
                offered.setdefault(key, []).append((index, value))
        self.unexpected += [f"{prefix}{key}" for key in offered if key not in entries]
        for key, entry in entries.items():
            name = f"{prefix}{key}"
            try:
                if key in offered:
                    self._match_entry(name, entry, offered[key])
                else:
                    self._absent.append((name, entry))
            except MismatchError as fault:
                self._faults.append(f"{name!r} {fault}")

    def _match_entry(self, name: str, entry: Tensor | Replaceable | Unwritable | Entries, offered: _Offered) -> None:
        if isinstance(entry, Tensor):
            self.writes[_memory_of(entry)] = name, copies_for(entry, offered)
            self.changed.append(entry)
        elif isinstance(entry, Replaceable):
            origin, value = offered[0]
            if any(map(_is_part, tensors_in(value))):
                raise MismatchError("is sharded in a source, so the target must have a tensor there")
            self.assignments.append(_Assignment(name, entry.assign, origin, value))
        elif isinstance(entry, Unwritable):
            raise MismatchError(entry.reason)
        else:
            self._match(entry, offered, f"{name}.")


def _is_part(tensor: Tensor) -> bool:
    shard = shard_of(tensor)
    return shard is not None and shard.shape != local_of(tensor).shape


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for tied tensors."""
    if not is_dense(tensor) or not (local := local_of(tensor)).data_ptr():
        return id(tensor)
    return local.data_ptr(), local.device, local.dtype, local.shape, local.stride()


def _quoted(names: list[Any]) -> str:
    return some_of(list(map(repr, names)), _MOST_LISTED)
