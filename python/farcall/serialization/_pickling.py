"""The default picklers. The native module drives them, and takes tensors and references out through `reduce`."""

import copyreg
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from farcall import _native

__all__ = ["REDUCERS", "ByValuePickler", "Reducer", "dumps", "is_named_in_main", "new_pickler"]

Reducer = Callable[[Any], Any]

# Reducers that apply to messages only, by exact type. They come before every other rule.
REDUCERS: dict[type, Reducer] = {}

_PROTOCOL = 5
# A smaller array is copied into the pickle, which costs less than a buffer of its own.
_OUT_OF_BAND = 4096
# Bits of an array's flags. The top one marks what `broadcast_arrays` returns, which pickles as read-only, and for which
# `flags.writeable` would warn.
_WRITABLE = 0x400
_ACCESS = _WRITABLE | 1 << 31


def is_named_in_main(value: Any) -> bool:
    """Whether a function or class is what its own name gives in `__main__`."""
    found: Any = sys.modules.get("__main__")
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the functions and classes that cannot be imported by value. Those of `__main__` can be."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType) and is_named_in_main(value):
            return NotImplemented
        return super().reducer_override(value)


class _MessagePickler(pickle.Pickler):
    reducer_override = staticmethod(_native.reduce)


class _ByValueMessagePickler(ByValuePickler):
    def reducer_override(self, value: object) -> Any:
        reduced = _native.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def new_pickler(by_value: bool) -> tuple[pickle.Pickler, list[bytes], list[pickle.PickleBuffer]]:
    """A pickler, and the lists to which it appends its output and its out-of-band buffers."""
    chunks: list[bytes] = []
    buffers: list[pickle.PickleBuffer] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        small = memoryview(buffer).nbytes < _OUT_OF_BAND
        if not small:
            buffers.append(buffer)
        return small

    kind = _ByValueMessagePickler if by_value else _MessagePickler
    return kind(SimpleNamespace(write=chunks.append), _PROTOCOL, buffer_callback=keep_in_band), chunks, buffers


def dumps(value: object) -> bytes:
    """A self-contained pickle."""
    file = io.BytesIO()
    ByValuePickler(file, _PROTOCOL).dump(value)
    return file.getvalue()


def _identity(value: object) -> object:
    return value


def _reduce_array(array: Any) -> Any:
    """numpy keeps only a contiguous array out of band, so any other is packed first, in its own dimension order.

    A pickle would also keep an array read-only, although the receiver's copy is its own to write.
    """
    flags = array.flags
    if (
        (flags.forc and flags.num & _ACCESS == _WRITABLE)
        or array.dtype.hasobject
        or type(array) in copyreg.dispatch_table
    ):
        return NotImplemented
    if flags.forc and array.nbytes >= _OUT_OF_BAND:
        return _identity, (_as_writable(array),)
    packed = array.copy(order="K")
    return _identity, (packed if packed.flags.forc else array.copy(order="C"),)


def _as_writable(array: Any) -> Any:
    """A view of a contiguous array that claims to be writable. Only the pickler may have it, which never writes."""
    numpy, address = sys.modules["numpy"], array.__array_interface__["data"][0]
    interface = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": (address, False)}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=array))
    return numpy.ndarray(array.shape, array.dtype, memory, strides=array.strides)


def _load_script_module(data: bytes, origins: dict[str, Any]) -> object:
    module = sys.modules["torch.jit._serialization"].load(io.BytesIO(data))
    for name, parameter in module.named_parameters():
        if name in origins:
            origins[name].adopt(parameter)
    return module


def _reduce_script_module(module: Any) -> Any:
    """Its parameters travel inside torch's archive, so they are recorded here for their gradients to come back."""
    origins = {}
    if torch.is_grad_enabled() and (context := _native.current_context()):
        trained = ((name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad)
        origins = {name: context.state.record_alone(context, parameter) for name, parameter in trained}
    return _load_script_module, (module.save_to_buffer(), origins)


# torch has imported numpy, if it is installed.
if _numpy := sys.modules.get("numpy"):
    REDUCERS[_numpy.ndarray] = _reduce_array
if _script_module := getattr(torch.jit, "RecursiveScriptModule", None):
    REDUCERS[_script_module] = _reduce_script_module
