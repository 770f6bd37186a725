"""An accelerator that runs anywhere: the device type `toy`, set up in Python as torch's PrivateUse1 backend.

Its memory is the host's under another label, and its operators are the CPU's. It is as strict as a real device where
that matters to a channel. Operators refuse tensors from several devices. A non-blocking copy to or from the host is
only queued on the thread's stream, and happens when that stream is synchronized, so a missing wait gives wrong bytes.

`set_up` cannot be undone: call it in a worker, never in pytest's own process.
"""

import ctypes
import threading
from collections import defaultdict
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

__all__ = ["COUNT", "TYPE", "Stream", "current_stream", "set_up"]

TYPE = "toy"
COUNT = 2

# DLPack's number for the device type, and the offset of the device in its tensor.
_DL_EXTENSION, _DL_DEVICE_OFFSET = 12, 8
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_aten = torch.ops.aten
_libraries = []


class Stream:
    """Work that has been queued and not done."""

    def __init__(self):
        self.queued = []

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class _Streams(threading.local):
    def __init__(self):
        self.by_device = defaultdict(Stream)


_streams = _Streams()


def current_stream(device):
    """Each thread has its own, so nothing that one queues is ordered for another."""
    return _streams.by_device[torch.device(device)]


def _on_device(tensor, device):
    """The memory of a CPU tensor, labelled as that of `device`."""
    if (device.index or 0) >= COUNT:
        raise RuntimeError(f"there is no device {device}")
    capsule = torch._C._to_dlpack(tensor)
    label = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DL_DEVICE_OFFSET)
    label[:] = _DL_EXTENSION, device.index or 0
    return torch._C._from_dlpack(capsule)


def _on_host(tensor):
    """The memory of any tensor as a CPU tensor, which does not keep it alive."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _empty_strided(size, stride, *, dtype=None, device=None, **_):
    tensor = torch.empty_strided(size, stride, dtype=dtype, device="cpu")
    tensor.untyped_storage().fill_(0xA5)
    return _on_device(tensor, device)


def _empty(size, *, dtype=None, device=None, memory_format=None, **_):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, like.stride(), dtype=dtype, device=device)


def _copy_from(source, target, non_blocking=False):
    stream = current_stream((target if source.is_cpu else source).device)
    stream.queued.append(lambda: _on_host(target).copy_(_on_host(source)))
    if not (non_blocking and (source.is_cpu or target.is_cpu)):
        stream.synchronize()
    return target


def _run_on_host(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if kwargs.get("device") is not None:
        devices, kwargs = {kwargs["device"]}, kwargs | {"device": torch.device("cpu")}
    if len(devices) != 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {devices}")
    (device,) = devices
    current_stream(device).synchronize()
    aliases = {id(tensor): _on_host(tensor) for tensor in tensors}
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs))

    def label(result):
        return originals[id(result)] if id(result) in originals else _on_device(result, device)

    return tree_map_only(torch.Tensor, label, operator(*args, **kwargs))


def _as_on_cpu(operator):
    """For operators that only rearrange a tensor's description, the CPU's kernel serves as it is."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: operator.redispatch(keys, *args, **kwargs)


def set_up():
    """Give this process the devices toy:0 and toy:1, as its accelerator."""
    module = SimpleNamespace(
        device_count=lambda: COUNT,
        current_device=lambda: 0,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
    )
    _setup_privateuseone_for_python_backend(TYPE, module)
    # A backend written in Python cannot give torch streams of its own.
    torch.accelerator.current_stream = current_stream
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallback])
    kernels = {_aten.empty.memory_format: _empty, _aten.empty_strided.default: _empty_strided}
    kernels[_aten._copy_from.default] = _copy_from
    views = (_aten.view.default, _aten.as_strided.default, _aten._reshape_alias.default)
    for operator in (*views, _aten.set_.source_Storage_storage_offset):
        kernels[operator] = _as_on_cpu(operator)
    for operator, kernel in kernels.items():
        library.impl(operator, kernel, "PrivateUse1")
    fallback.fallback(_run_on_host, "PrivateUse1")
