"""Shared values."""

from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from farcall._base import this_worker
from farcall._calling.references import PyRRef, wrap
from farcall.serialization._shards import is_distributed, local_of

__all__ = ["share"]

T = TypeVar("T")

_SIMPLE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEEPEST = 8


def share(value: T) -> PyRRef[T]:
    """Take a snapshot of `value`, which each host holds once however many of its workers read it.

    Its tensors are copied into host memory, from any device, so the caller may then change its own. Every way to read
    the reference, on this worker too, gives CPU tensors that need no gradient, and that the reader may change without
    changing the snapshot. A DTensor gives its local shard, whose place `farcall.weights.load` knows.
    """
    return wrap(this_worker.native().share(value, _is_divisible(value, _DEEPEST)))


def _is_divisible(value: Any, depth: int) -> bool:
    """Whether it can be unpickled before its tensors' bytes have come, as a state dict can."""
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not value.is_quantized and not value.is_nested
        return is_dense and type(local_of(value) if is_distributed(value) else value) in (Tensor, Parameter)
    if type(value) in (dict, OrderedDict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple):
        return depth > 0 and all(_is_divisible(item, depth - 1) for item in value)
    return type(value) in _SIMPLE
