"""Sends tensors that are in shared memory by handle."""

import os
from typing import Any

import torch
from torch import Tensor

from farcall import _native
from farcall._base.errors import RpcError
from farcall._calling.references import PyRRef, RRef
from farcall._torch.tensors import open_shared_descriptor, open_shared_file, share_by_descriptor, share_by_file
from farcall.serialization import Pickler
from farcall.serialization._tensors import reduce_tensor

__all__ = ["SharedMemoryPickler"]


class SharedMemoryPickler(Pickler):
    """For `use_pickler`: a callee on the same host gets the very memory of each tensor that `share_memory_()` has
    moved to shared memory, so the caller sees what it writes there. Other tensors are copied as usual.

    A callee on another host raises an error that says so.
    """

    def reduce(self, value: object) -> Any:
        if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided and value.is_shared()):
            return super().reduce(value)
        if value.is_quantized or value.is_nested or value.numel() == 0:
            return NotImplemented
        if type(value) is not Tensor or value.requires_grad or value.__dict__ or value.is_conj() or value.is_neg():
            return reduce_tensor(value, None)
        storage = value.untyped_storage()
        handle: tuple[Any, ...]
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            handle = share_by_file(storage)
        else:
            descriptor, size = share_by_descriptor(storage)
            handle = (f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, size)
        layout = (value.storage_offset(), value.shape, value.stride())
        # The reference keeps the memory here until the callee has opened it.
        return _open, (RRef(storage), _native.host_id(), handle, value.dtype, layout)


def _open(keeper: PyRRef[Any], host: str, handle: tuple[Any, ...], dtype: torch.dtype, layout: Any) -> Tensor:
    if host != _native.host_id():
        raise RpcError(
            f"SharedMemoryPickler cannot share memory with another host, and {keeper.owner_name()} is not on the same "
            "host as the callee. Make this call outside the use_pickler block"
        )
    if isinstance(handle[0], bytes):
        storage = open_shared_file(*handle)
    else:
        path, inode, size = handle
        with open(path, "r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino != inode:
                raise RpcError(f"the shared memory of {keeper.owner_name()} cannot be opened from this container")
            storage = open_shared_descriptor(file.fileno(), size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
