"""Views of one tensor that travel in one message, and share memory on arrival.

There they become views of one tensor again, so that autograd follows a change in place of one into the others. Until
such a change, each one's gradient goes back as its own.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from farcall._torch.autograd import base_of_view

__all__ = ["find_aliases", "join_aliases"]

_Layout = tuple[torch.Size, tuple[int, ...], int]


def find_aliases(tensors: list[Tensor]) -> list[list[int]]:
    """On the sender: the indices of each group of `tensors` whose gradients all flow into one base."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        base = base_of_view(tensor)
        if base is None or not tensor.is_leaf:
            groups[id(tensor if base is None else base)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def join_aliases(tensors: list[Tensor]) -> list[Tensor]:
    """On the receiver: what is to take the place of each tensor of such a group."""
    sharing = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel() and not _overlaps_itself(tensor):
            sharing[tensor.untyped_storage().data_ptr(), tensor.dtype].append(index)
    joined = list(tensors)
    with torch.inference_mode(False):
        for group in (group for group in sharing.values() if len(group) > 1):
            for index, view in zip(group, _as_views([tensors[index] for index in group]), strict=True):
                joined[index] = view
    return joined


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _as_views(tensors: list[Tensor]) -> list[Tensor]:
    layouts = [(tensor.shape, tensor.stride(), int(tensor.storage_offset())) for tensor in tensors]
    own: dict[int, Tensor | None] = {}
    whole = _Whole.apply(layouts, own, *tensors)
    views = [whole.as_strided(*layout) for layout in layouts]
    for index, view in enumerate(views):
        # A change in place gives every view a new node, so only the uses before it come by this one.
        view.grad_fn.register_prehook(partial(_set_aside, own, index))
    return views


def _set_aside(own: dict[int, Tensor | None], index: int, gradients: tuple[Tensor | None]) -> tuple[None]:
    own[index] = gradients[0]
    return (None,)


class _Whole(Function):
    """The whole storage of its inputs. The gradient of each element goes to the first input that has the element."""

    @staticmethod
    def forward(ctx: Any, layouts: list[_Layout], own: dict[int, Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.layouts, ctx.own = layouts, own
        ctx.set_materialize_grads(False)
        first = tensors[0]
        storage = first.untyped_storage()
        return first.new_empty(0).set_(storage, 0, (storage.nbytes() // first.element_size(),), (1,))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = [ctx.own.pop(index, None) for index in range(len(ctx.layouts))]
        if gradients[0] is not None:
            rest = gradients[0].clone(memory_format=torch.contiguous_format)
            for index, layout in enumerate(ctx.layouts):
                part = rest.as_strided(*layout)
                parts[index] = part.clone() if parts[index] is None else parts[index] + part
                part.zero_()
        return None, None, *parts
