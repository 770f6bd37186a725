"""Gives the stand-in runtime its operators, computed on the CPU. Import it before the first CUDA tensor is made.

An operator reads its inputs after the work queued on the current stream, and its results are stored by that stream,
late. Allocation, views, plain copies, pinning, streams, events and sharing between processes stay torch's own.
"""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_runtime = ctypes.CDLL(None)
_runtime.cudasim_bytes.restype = ctypes.c_void_p
_runtime.cudasim_counter.restype = ctypes.c_size_t
_COUNTERS = ("bytes_to_device", "bytes_to_host", "bytes_on_device", "synchronizations", "opened", "closed", "allocated")
_NEED_NO_KERNEL = {
    *("empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_", "resize_", "is_set_to", "record_stream", "_local_scalar_dense", "_efficientzerotensor"),
}


def counters() -> dict[str, int]:
    """What this process has asked of the runtime. `opened` and `closed` count other processes' memory handles."""
    return {name: _runtime.cudasim_counter(index) for index, name in enumerate(_COUNTERS)}


def hold(stream: torch.cuda.Stream, held: bool = True) -> None:
    """Whoever polls `stream` sees it make no progress, and freeing memory waits, until this is called with False."""
    with torch.cuda.device(stream.device):
        _runtime.cudasim_hold(ctypes.c_void_p(stream.cuda_stream), held)


def limit_memory(size: int) -> None:
    """Refuse allocations that would give this process more than `size` bytes, on all devices together."""
    _runtime.cudasim_limit(ctypes.c_size_t(size))


def break_handles(how: str) -> None:
    """From now on other processes' handles "work", "fail" to open, or open "wrong" memory."""
    _runtime.cudasim_break_handles(("work", "fail", "wrong").index(how))


def _stream(device: torch.device) -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _span(tensor: Tensor) -> int:
    return tensor.numel() and 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _read(tensor: Tensor) -> Tensor:
    with torch.cuda.device(tensor.device):
        _runtime.cudasim_drain(_stream(tensor.device))
    copy = torch.empty(_span(tensor), dtype=tensor.dtype, device="cpu")
    if copy.nbytes:
        ctypes.memmove(copy.data_ptr(), _runtime.cudasim_bytes(ctypes.c_void_p(tensor.data_ptr())), copy.nbytes)
    return copy.as_strided(tensor.shape, tensor.stride())


def _write(tensor: Tensor, value: Tensor) -> Tensor:
    if tensor.shape != value.shape:
        tensor.resize_(value.shape)
    if tensor.stride() != value.stride() or tensor.dtype != value.dtype:
        value = _read(tensor).copy_(value)
    pointers = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(value.data_ptr())
    with torch.cuda.device(tensor.device):
        _runtime.cudasim_store(*pointers, ctypes.c_size_t(_span(tensor) * tensor.itemsize), _stream(tensor.device))
    return tensor


def _compute(operator: Any, *args: Any, **kwargs: Any) -> Any:
    devices: list[torch.device] = []
    sources: dict[int, Tensor] = {}

    def down(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "cuda":
            devices.append(value if value.index is not None else torch.device("cuda", torch.cuda.current_device()))
            return torch.device("cpu")
        if isinstance(value, Tensor) and value.is_cuda:
            devices.append(value.device)
            sources[id(copy := _read(value))] = value
            return copy
        if isinstance(value, Tensor) and value.dim() and "index" not in operator.__name__:
            devices.append(value.device)
        return value

    def up(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in sources:
            return sources[id(value)]
        return _write(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=devices[0]), value)

    def store(value: Any) -> None:
        if id(value) in sources:
            _write(sources[id(value)], value)

    args, kwargs = tree_map(down, (args, kwargs))
    if len(set(devices)) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found at least two devices: {devices}")
    result = operator(*args, **kwargs)
    for index, argument in enumerate(operator._schema.arguments):
        if argument.is_write:
            tree_map(store, args[index] if index < len(args) else kwargs.get(argument.name))
    return tree_map(up, result)


def _copy(real: Any, keys: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    alike = (target.dtype, target.shape, target.is_conj()) == (source.dtype, source.shape, source.is_conj())
    if target.is_cuda and source.is_cuda and not (alike and target.is_contiguous() and source.is_contiguous()):
        return _write(target, _read(target).copy_(_read(source)))
    return real.call_boxed(keys, target, source, non_blocking)


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    kernel: Callable[..., Any] = partial(_copy, torch.library.get_kernel("aten::copy_", "CUDA"))
    library.impl("copy_", kernel, "CUDA", with_keyset=True)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        space, _, full = name.partition("::")
        base, _, overload = full.partition(".")
        if space == "aten" and base not in _NEED_NO_KERNEL and base != "copy_":
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            library.impl(full, partial(_compute, operator), "CUDA")
    torch.cuda._sleep = lambda cycles: None  # all work is late already
    torch.backends.cudnn.enabled = False
    # torch's own count would forbid CUDA in forked children, and tests fork their workers.
    torch._C._cuda_getDeviceCount = lambda: int(os.environ.get("CUDASIM_DEVICES", 4))
    return library


with warnings.catch_warnings(action="ignore"):
    _library = _install()
