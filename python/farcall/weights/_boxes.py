"""Finds, for each element of a target's shard, one source's shard that has it."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from farcall.serialization._shards import Box, Shard

__all__ = ["Copy", "MismatchError", "cover"]

_Indices = tuple[range, ...]


class Copy(NamedTuple):
    """Two views of one shape, and the index of the source."""

    target: Tensor
    source: Tensor
    origin: int


class MismatchError(Exception):
    """An entry cannot be loaded. The text follows its name."""


def cover(target: Tensor, shard: Shard | None, sources: list[tuple[int, Tensor, Shard | None]]) -> list[Copy]:
    """The copies that fill a local tensor. Where sources overlap, the first counts. A shard of None is the whole."""
    first, whole, theirs = sources[0]
    if shard is None and theirs is None:
        return [Copy(target, whole, first)]
    copies = []
    for wanted in _boxes(target, shard):
        left = [wanted.indices] if all(wanted.indices) else []
        for origin, source, theirs in sources:
            for offered in _boxes(source, theirs):
                for part in (_intersect(indices, offered.indices) for indices in left):
                    if all(part):
                        copies.append(Copy(_view(target, wanted, part), _view(source, offered, part), origin))
                left = [rest for indices in left for rest in _subtract(indices, offered.indices)]
        if left:
            gap = ", ".join(f"{run.start}:{run.stop}" for run in left[0])
            raise MismatchError(f"has a gap: no source's shard covers [{gap}]. Give one source for each rank")
    return copies


def _boxes(tensor: Tensor, shard: Shard | None) -> list[Box]:
    return shard.boxes if shard else [Box(tuple(map(range, tensor.shape)), (0,) * tensor.dim())]


def _intersect(one: _Indices, other: _Indices) -> _Indices:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def _subtract(indices: _Indices, taken: _Indices) -> Iterator[_Indices]:
    """Boxes that hold what is left of `indices`."""
    common = _intersect(indices, taken)
    if not all(common):
        yield indices
        return
    for dim, (run, gone) in enumerate(zip(indices, common, strict=True)):
        for rest in (range(run.start, gone.start), range(gone.stop, run.stop)):
            if rest:
                yield (*common[:dim], rest, *indices[dim + 1 :])


def _view(local: Tensor, box: Box, part: _Indices) -> Tensor:
    for dim, (run, held, corner) in enumerate(zip(part, box.indices, box.corner, strict=True)):
        if len(run) != local.shape[dim]:
            local = local.narrow(dim, corner + run.start - held.start, len(run))
    return local
