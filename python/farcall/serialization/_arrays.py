"""numpy's arrays, whose data travels outside the pickle."""

import copyreg
import sys
from types import SimpleNamespace
from typing import Any

__all__ = ["OUT_OF_BAND", "reduce_array"]

# A smaller array is copied into the pickle, which costs less than a buffer of its own.
OUT_OF_BAND = 4096
# Bits of an array's flags. The top one marks what `broadcast_arrays` returns, which pickles as read-only, and for which
# `flags.writeable` would warn.
_WRITABLE = 0x400
_ACCESS = _WRITABLE | 1 << 31


def _identity(value: object) -> object:
    return value


def reduce_array(array: Any) -> Any:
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
    if flags.forc and array.nbytes >= OUT_OF_BAND:
        return _identity, (_as_writable(array),)
    packed = array.copy(order="K")
    return _identity, (packed if packed.flags.forc else array.copy(order="C"),)


def _as_writable(array: Any) -> Any:
    """A view of a contiguous array that claims to be writable. Only the pickler may have it, which never writes."""
    numpy, address = sys.modules["numpy"], array.__array_interface__["data"][0]
    interface = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": (address, False)}
    memory = numpy.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=array))
    return numpy.ndarray(array.shape, array.dtype, memory, strides=array.strides)
