"""The memory behind tensors, where it takes torch to reach it: on accelerators, and where views share it."""

import torch
from torch import Tensor

from farcall._base.cuda_streams import current_address
from farcall._torch.tensors import is_zero_tensor, storage_identity

__all__ = ["copy_block", "device_block", "locate_tensor", "view_block"]

# A block, and on CUDA its address and that of the current stream.
_Located = tuple[Tensor, int, int]


def locate_tensor(tensor: Tensor) -> tuple[str, Tensor, int, int, torch.Size, tuple[int, ...]] | None:
    """Where a tensor lies on its accelerator, or None if it is not plain strided memory.

    Gives the device, a CPU tensor of the same dtype, the storage's identity, the offset in bytes, shape and strides.
    """
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or is_zero_tensor(tensor):
        return None
    like = torch.empty(0, dtype=tensor.dtype, device="cpu")
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return str(tensor.device), like, storage_identity(tensor.untyped_storage()), offset, tensor.shape, tensor.stride()


def device_block(tensor: Tensor, start: int, length: int, steps: list[tuple[int, int]]) -> _Located:
    """Runs of `length` bytes of a tensor's storage, as one flat uint8 tensor.

    The first begins at `start`. `steps` gives the count and the distance of the runs in each dimension, fastest first.
    """
    shape = [count for count, _ in reversed(steps)] + [length]
    strides = [step for _, step in reversed(steps)] + [1]
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return _locate(empty.set_(tensor.untyped_storage(), start, shape, strides).contiguous().view(-1))


def copy_block(block: Tensor) -> _Located:
    return _locate(block.clone())


def _locate(block: Tensor) -> _Located:
    return (block, block.data_ptr(), current_address(block.get_device())) if block.is_cuda else (block, 0, 0)


def view_block(block: Tensor, like: Tensor, shape: list[int], strides: list[int], offset: int) -> Tensor:
    """A tensor of `like`'s dtype that begins `offset` bytes into `block`, and is no view of it to autograd."""
    first = (int(block.storage_offset()) + offset) // like.element_size()
    return torch.empty(0, dtype=like.dtype, device=block.device).set_(block.untyped_storage(), first, shape, strides)
