"""Whether one tensor can be written from another."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from farcall.serialization._shards import local_of, shard_of
from farcall.serialization._tensors import bytes_needed
from farcall.weights._boxes import Copy, MismatchError, cover

__all__ = ["copies_for", "is_dense"]


def is_dense(tensor: Tensor) -> bool:
    """Whether it is nothing but elements at regular steps."""
    return not is_lazy(tensor) and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def copies_for(target: Tensor, offered: list[tuple[int, object]]) -> list[Copy]:
    """The copies that fill `target` from what the sources with these indices have under its name."""
    if is_lazy(target) or target.is_meta:
        raise MismatchError("has no memory in the target yet. Give it some, as to_empty or a first forward does")
    shard, sources = shard_of(target), []
    for index, source in offered:
        if not isinstance(source, Tensor):
            raise MismatchError(f"is a tensor in the target, but of type {type(source).__name__} in a source")
        if is_lazy(source) or source.is_meta:
            raise MismatchError("has no data in a source")
        if target.is_nested or source.is_nested:
            raise MismatchError("is a nested tensor, which cannot be loaded in place")
        theirs = shard_of(source)
        _check_shape(shard.shape if shard else target.shape, theirs.shape if theirs else source.shape)
        _check_kind(target, source)
        sources.append((index, source if type(source) is Tensor else local_of(source), theirs))
    if not is_dense(target):
        # A copy changes more than the memory of a sparse or quantized tensor, so no view of it will do.
        return cover(target, shard, sources)
    local = local_of(target)
    _check_writable(local)
    return cover(local, shard, sources)


def _check_shape(ours: tuple[int, ...], theirs: tuple[int, ...]) -> None:
    if ours != theirs:
        raise MismatchError(f"has the shape {list(ours)} in the target, but {list(theirs)} in a source")


def _check_kind(target: Tensor, source: Tensor) -> None:
    if source.layout != target.layout:
        raise MismatchError(f"has the layout {target.layout} in the target, but {source.layout} in a source")
    if source.dtype.is_complex and not target.dtype.is_complex:
        raise MismatchError(f"is {target.dtype} in the target, to which a source's {source.dtype} does not convert")
    try:
        if not (is_dense(target) and is_dense(source)):
            target.detach().clone().copy_(source)
        elif source.dtype != target.dtype:
            torch.empty(1, dtype=target.dtype, device="cpu").copy_(torch.empty(1, dtype=source.dtype, device="cpu"))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise MismatchError(f"cannot be copied from a source's {source.dtype} tensor: {reason}") from None


def _check_writable(local: Tensor) -> None:
    if not local.numel():
        return
    reach = 1
    for stride, size in sorted(zip(local.stride(), local.shape, strict=True)):
        if size > 1 and stride < reach:
            raise MismatchError("overlaps itself in the target, as an expanded tensor does")
        reach += (size - 1) * stride
    if type(local) is Tensor and bytes_needed(local) > local.untyped_storage().nbytes():
        raise MismatchError("has lost its memory in the target, whose storage has been resized")
