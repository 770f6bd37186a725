"""Which elements of a whole tensor a DTensor's local one holds. In a snapshot, that stands in for its mesh."""

import sys
from itertools import accumulate, product, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from farcall._base.errors import RpcError

__all__ = ["Box", "Shard", "is_distributed", "local_of", "reduce_distributed", "shard_of"]

# The attribute in which a local tensor that has come out of a snapshot keeps its Shard. It holds only lists,
# tuples and integers, so that `torch.load` takes a file with such a tensor.
_ATTRIBUTE = "_farcall_shard"


class Box(NamedTuple):
    """Some indices of each dimension of the whole tensor, and where the first of each lies in the local one."""

    indices: tuple[range, ...]
    corner: tuple[int, ...]


class Shard(NamedTuple):
    """The whole tensor's shape, and the parts of it that a local tensor holds."""

    shape: tuple[int, ...]
    boxes: list[Box]


def is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_of(tensor: Any) -> Tensor:
    """The tensor that holds this worker's elements, apart from autograd."""
    with torch.no_grad():
        return (tensor.to_local() if is_distributed(tensor) else tensor).detach()  # type: ignore[no-any-return]


def shard_of(tensor: Tensor) -> Shard | None:
    """None for a tensor that is whole."""
    if is_distributed(tensor):
        return _find_shard(tensor)
    if (place := vars(tensor).get(_ATTRIBUTE)) is None:
        return None
    shape, boxes = place
    return Shard(shape, [Box(tuple(starmap(range, bounds)), corner) for bounds, corner in boxes])


def reduce_distributed(tensor: Tensor) -> Any:
    shape, boxes = _find_shard(tensor)
    place = shape, [([(run.start, run.stop) for run in box.indices], box.corner) for box in boxes]
    return _rebuild_local, (local_of(tensor), place)


def _rebuild_local(local: Tensor, place: object) -> Tensor:
    setattr(local, _ATTRIBUTE, place)
    return local


def _find_shard(tensor: Any) -> Shard:
    shape, mesh = tuple(tensor.shape), tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return Shard(shape, [])
    # For each dimension, the runs of indices that are left.
    held = [[range(size)] for size in shape]
    for placement, count, which in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise RpcError(f"a DTensor that is placed as {placement} holds no shard. Redistribute it first")
        # FSDP2 over tensor parallelism takes its share of each of several stretches.
        stretches = getattr(placement, "split_factor", 1)
        shares = (_chunk(_chunk(held[placement.dim], stretches, n), count, which) for n in range(stretches))
        held[placement.dim] = [run for share in shares for run in share]

    expected, found = [sum(map(len, runs)) for runs in held], list(local_of(tensor).shape)
    if expected != found and not (0 in expected and 0 in found):
        raise RpcError(
            f"a DTensor of shape {list(shape)} that is placed as {tensor.placements} should have a local shape of "
            f"{expected} here, but has {found}"
        )
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in held]
    return Shard(shape, [Box(tuple(run for run, _ in box), tuple(at for _, at in box)) for box in product(*placed)])


def _chunk(runs: list[range], count: int, which: int) -> list[range]:
    """One of `count` chunks of the indices in `runs`, cut as `torch.chunk` does."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = which * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in chunk if run]
