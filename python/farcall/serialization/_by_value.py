"""The pickler for what Python's own refuses: code that the recipient cannot import, and torch's modules."""

import functools
import io
import pkgutil
import sys
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from cloudpickle.cloudpickle import _PICKLE_BY_VALUE_MODULES, _dynamic_class_reduce

from farcall import _native
from farcall._torch.compiled import is_operator, reduce_compiled
from farcall.serialization._classes import made_once
from farcall.serialization._exception_fields import reduce_exception
from farcall.serialization._importing import import_in_turn
from farcall.serialization._main import DEFINITION, CachedFunction, is_named_in_main, is_of_main
from farcall.serialization._scripts import reduce_script_function, reduce_script_module

__all__ = ["BY_VALUE_MODULES", "PROTOCOL", "ByValuePickler", "dumps"]

PROTOCOL = 5
# The names that `cloudpickle.register_pickle_by_value` has been given.
BY_VALUE_MODULES: set[str] = _PICKLE_BY_VALUE_MODULES


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the functions and classes that the recipient cannot find by name."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, DEFINITION):
            return self._reduce_definition(value)
        if issubclass(kind, ModuleType):
            return _reduce_module(value)
        if issubclass(kind, BaseException):
            return reduce_exception(value)
        if issubclass(kind, torch.ScriptFunction):
            return reduce_script_function(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return reduce_script_module(value)
        if is_operator(value):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        return NotImplemented

    def shares_main(self, definition: Any) -> bool:
        """Whether the recipient finds this definition of `__main__` in its own."""
        return is_named_in_main(definition) and _native.goes_by_name(definition)

    def _reduce_definition(self, value: Any) -> Any:
        if is_of_main(value) and self.shares_main(value):
            return NotImplemented
        if type(value) is CachedFunction:
            is_importable = not is_of_main(value) and "<" not in value.__qualname__ and _native.goes_by_name(value)
            return NotImplemented if is_importable else (_cached, (value.__wrapped__, value.cache_parameters()))
        if not is_of_main(value):
            reduced = super().reducer_override(value)
        elif isinstance(value, FunctionType):
            reduced = self._dynamic_function_reduce(value)
        else:
            reduced = _dynamic_class_reduce(value)
        if reduced is NotImplemented or len(reduced) == 2:
            return reduced
        if not isinstance(value, FunctionType):
            return made_once(value, reduced)
        compiled = reduce_compiled(value)
        return reduced if compiled is NotImplemented else compiled


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_module(module: ModuleType) -> Any:
    """torch has modules of classes of their own, and some that are only an attribute of another."""
    name = module.__name__
    if any(f"{name}.".startswith(f"{registered}.") for registered in BY_VALUE_MODULES):
        return NotImplemented
    if name in sys.modules:
        return import_in_turn, (name,)
    outer, _, attribute = name.rpartition(".")
    with suppress(AttributeError, KeyError):
        if getattr(sys.modules[outer], attribute) is module:
            return getattr, (sys.modules[outer], attribute)
    return NotImplemented


def dumps(value: object, kind: type[ByValuePickler] = ByValuePickler) -> bytes:
    """A self-contained pickle."""
    file = io.BytesIO()
    kind(file, PROTOCOL).dump(value)
    return file.getvalue()
