"""The values that a packed message, which is that of a call by name, carries as simpler ones."""

import dataclasses
import sys
from typing import Any

import torch

__all__ = ["FLOAT8_CODES", "FLOAT8_DTYPES", "simplify"]

# By DLPack's type codes.
FLOAT8_DTYPES = {
    10: torch.float8_e4m3fn,
    11: torch.float8_e4m3fnuz,
    12: torch.float8_e5m2,
    13: torch.float8_e5m2fnuz,
    14: torch.float8_e8m0fnu,
}
FLOAT8_CODES = {dtype: code for code, dtype in FLOAT8_DTYPES.items()}
# By numpy's kinds of dtype.
_SCALARS = {"b": bool, "i": int, "u": int, "f": float}
_CARRIED = "None, bool, int, float, str, bytes, list, tuple, dict, dataclasses, numpy's arrays and numbers, tensors"


def simplify(value: Any) -> object:
    """What travels in place of `value`. A float8 tensor gives its bytes."""
    if isinstance(value, torch.Tensor):
        resolved = value.resolve_conj().resolve_neg()
        is_float8 = value.dtype in FLOAT8_CODES and value.layout is torch.strided
        return resolved.view(torch.uint8) if is_float8 else resolved
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # A program that has one of numpy's values has imported it.
    if numpy := sys.modules.get("numpy"):
        if isinstance(value, numpy.generic) and value.dtype.kind in _SCALARS:
            return _SCALARS[value.dtype.kind](value)
        # Another subclass may mean more than its elements, as a masked array does.
        if type(value) in (numpy.ndarray, numpy.memmap):
            return _as_tensor(value)
    raise TypeError(f"a call by name cannot carry a {type(value).__name__}: only {_CARRIED} and references")


def _as_tensor(array: Any) -> torch.Tensor:
    """It shares the array's memory, unless torch cannot describe that."""
    flags = array.flags
    has_odd_strides = any(stride < 0 or stride % max(array.itemsize, 1) for stride in array.strides)
    if has_odd_strides or not (flags.writeable and flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError:
        advice = "which no tensor holds. Send array.tolist()"
        raise TypeError(f"a call by name cannot carry an array of {array.dtype}, {advice}") from None
