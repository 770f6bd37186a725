"""The pickler for what Python's own refuses: code that the recipient cannot import, and torch's modules."""

import functools
import io
import pkgutil
import sys
from contextlib import suppress
from types import AsyncGeneratorType, FunctionType, GeneratorType, ModuleType
from typing import Any, ForwardRef

import cloudpickle
from cloudpickle.cloudpickle import _PICKLE_BY_VALUE_MODULES, _dynamic_class_reduce

from farcall import _native
from farcall._torch.compiled import is_operator, reduce_compiled
from farcall.serialization._annotations import ARE_LAZY, with_readable_annotations
from farcall.serialization._classes import made_once
from farcall.serialization._exception_fields import reduce_exception
from farcall.serialization._importing import import_in_turn
from farcall.serialization._main import DEFINITION, CachedFunction, is_named_in_main, is_of_main, unless_defined
from farcall.serialization._scripts import reduce_script
from farcall.serialization._standard import TYPE_NAMES, reduce_decorated, reduce_type_name

__all__ = ["BY_VALUE_MODULES", "PROTOCOL", "ByValuePickler", "dumps"]

PROTOCOL = 5
# The names that `cloudpickle.register_pickle_by_value` has been given.
BY_VALUE_MODULES: set[str] = _PICKLE_BY_VALUE_MODULES


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the functions and classes that the recipient cannot find by name."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, DEFINITION):
            return self._reduce_in_main(value) if is_of_main(value) else self._reduce_elsewhere(value)
        if issubclass(kind, ModuleType):
            return _reduce_module(value)
        if issubclass(kind, BaseException):
            return reduce_exception(value)
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind in TYPE_NAMES and (is_of_main(value) or _is_registered(value.__module__)):
            return reduce_type_name(value)
        if kind is ForwardRef and ARE_LAZY:
            # It may hold all the globals of its module.
            return kind, (value.__forward_arg__,)
        if kind in (GeneratorType, AsyncGeneratorType):
            raise TypeError(f"cannot pickle {kind.__name__!r} object. To get a generator's items, use rpc_stream")
        if is_operator(value):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        return reduce_script(value)

    def _reduce_in_main(self, definition: Any) -> Any:
        if is_named_in_main(definition) and _native.goes_by_name(definition):
            return NotImplemented
        return unless_defined(definition, self.by_value(definition))

    def _reduce_elsewhere(self, definition: Any) -> Any:
        if type(definition) is CachedFunction:
            has_name = "<" not in definition.__qualname__ and not _is_registered(definition.__module__)
            return NotImplemented if has_name else self.by_value(definition)
        reduced = super().reducer_override(definition)
        # A shorter recipe is for one of Python's own types.
        return reduced if reduced is NotImplemented or len(reduced) == 2 else self.by_value(definition, reduced)

    def by_value(self, definition: Any, reduced: Any = None) -> Any:
        """The recipe for a function or class. `reduced` is cloudpickle's, if that is at hand."""
        if isinstance(definition, type):
            return made_once(definition, reduced or _dynamic_class_reduce(definition))
        for reduce in (reduce_decorated, reduce_compiled):
            if (special := reduce(definition)) is not NotImplemented:
                return special
        return reduced or self._dynamic_function_reduce(definition)

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        return super()._dynamic_function_reduce(with_readable_annotations(function) if ARE_LAZY else function)


def _is_registered(module: str) -> bool:
    return any(f"{module}.".startswith(f"{registered}.") for registered in BY_VALUE_MODULES)


def _reduce_module(module: ModuleType) -> Any:
    """torch has modules of classes of their own, and some that are only an attribute of another."""
    name = module.__name__
    if _is_registered(name):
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
