"""Tensors that arrive in the same memory, but that autograd takes for unrelated, since `_aliases` cannot join them.

A change in place of one alters the others behind its back. A pass that reaches those raises.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from farcall._base.errors import RpcError
from farcall._torch.autograd import version_of

__all__ = ["Neighbours", "neighbours_of", "note_shared_memory", "refuse_if_changed"]

# The tensors that have arrived in one storage, and the version of each then.
Neighbours = list[tuple[Tensor, int]]


def note_shared_memory(state: Any, tensors: list[Tensor]) -> None:
    """`tensors` are all of one message's, of which some share a storage."""
    sharing: dict[int, Neighbours] = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            sharing[tensor.untyped_storage().data_ptr()].append((tensor.detach(), version_of(tensor)))
    state.neighbours.update((address, group) for address, group in sharing.items() if len(group) > 1)


def neighbours_of(state: Any, data: Tensor) -> tuple[Tensor, Neighbours] | None:
    is_plain = type(data) is Tensor and data.layout == torch.strided and not data.is_nested
    group = state.neighbours.get(data.untyped_storage().data_ptr()) if is_plain else None
    return None if group is None else (data.detach(), group)


def _bytes_of(tensor: Tensor, marks: Tensor) -> Tensor:
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def refuse_if_changed(own: Tensor, neighbours: Neighbours) -> None:
    changed = [tensor for tensor, version in neighbours if version_of(tensor) != version]
    if version_of(own) != neighbours[0][1]:
        # One of those is the tensor itself, whose own changes autograd has followed.
        place = next((index for index, tensor in enumerate(changed) if _is_same_view(tensor, own)), None)
        changed = [tensor for index, tensor in enumerate(changed) if index != place]
    if not changed:
        return
    marks = torch.zeros(own.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    for tensor in changed:
        _bytes_of(tensor, marks).fill_(True)
    if _bytes_of(own, marks).any():
        raise RpcError(
            f"a tensor of shape {list(own.shape)} shares memory with another of its message, which has been changed in "
            "place, and autograd cannot follow that between these two. Clone the one that you change"
        )


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return (one.data_ptr(), one.shape, one.stride()) == (other.data_ptr(), other.shape, other.stride())
