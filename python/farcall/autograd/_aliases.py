"""Views of one tensor that travel in one message, and share memory on arrival.

There they become views of one tensor again, so that autograd follows a change in place of one into the others. If
that tensor has come along, and the others are plain views of it, they are so again. Otherwise each one's gradient goes
back as its own until there is such a change.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from farcall._torch.autograd import PythonNode, base_of_view, tensor_hooks

__all__ = ["find_aliases", "join_aliases"]

_Layout = tuple[torch.Size, tuple[int, ...], int]


def find_aliases(tensors: list[Tensor]) -> list[tuple[list[int], bool]]:
    """On the sender: the indices of each group of `tensors` that has one base, and whether the first is that base."""
    groups: dict[int, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if (base := base_of_view(tensor)) is None:
            groups[id(tensor)].insert(0, index)
        elif tensor.requires_grad == base.requires_grad and not (tensor.requires_grad and tensor.is_leaf):
            groups[id(base)].append(index)
    several = (group for group in groups.values() if len(group) > 1)
    return [(group, all(_is_plain_view(tensors[index], tensors[group[0]]) for index in group[1:])) for group in several]


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    """Whether nothing would be missed if the gradient of `view` went back as part of that of `base`."""
    if base_of_view(view) is not base or tensor_hooks(view) or view.retains_grad:
        return False
    node: Any = view.grad_fn
    while node is not base.grad_fn and getattr(node, "variable", None) is not base:
        if node is None or isinstance(node, PythonNode) or len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return True


def _memory_of(tensor: Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def _layout_of(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def join_aliases(tensors: list[Tensor], has_base: bool) -> list[Tensor]:
    """On the receiver: what is to take the place of each tensor of such a group."""
    joined = list(tensors)
    sharing = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            sharing[_memory_of(tensor)].append(index)
    with torch.inference_mode(False):
        for group in (group for group in sharing.values() if len(group) > 1):
            if has_base and group[0] == 0:
                for index in group[1:]:
                    joined[index] = tensors[0].as_strided(*_layout_of(tensors[index]))
            elif len(group := _overlapping(tensors, group)) > 1:
                for index, view in zip(group, _as_views([tensors[index] for index in group]), strict=True):
                    joined[index] = view
    return joined


def _overlapping(tensors: list[Tensor], group: list[int]) -> list[int]:
    """Those of `group`, which share a storage, that have an element in common with another."""
    group = [index for index in group if not _overlaps_itself(tensors[index])]
    if len(group) < 2:
        return group
    size = tensors[group[0]].untyped_storage().nbytes() // tensors[group[0]].element_size()
    once, twice = (torch.zeros(size, dtype=torch.bool, device="cpu") for _ in range(2))
    for index in group:
        layout = _layout_of(tensors[index])
        twice.as_strided(*layout).logical_or_(once.as_strided(*layout))
        once.as_strided(*layout).fill_(True)
    return [index for index in group if twice.as_strided(*_layout_of(tensors[index])).any()]


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _as_views(tensors: list[Tensor]) -> list[Tensor]:
    layouts = list(map(_layout_of, tensors))
    own: dict[int, Tensor | None] = {}
    whole = _Whole.apply(layouts, own, *tensors)
    views = [whole.as_strided(*layout) for layout in layouts]
    for index, view in enumerate(views) if whole.requires_grad else ():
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
