"""Recipes for what the standard library makes of a program's definitions, and pickles only by name."""

import functools
from typing import Any, NewType, ParamSpec, TypeVar, TypeVarTuple

from farcall.serialization._main import CachedFunction

__all__ = ["TYPE_NAMES", "reduce_decorated", "reduce_type_name"]

TYPE_NAMES = (NewType, ParamSpec, TypeVar, TypeVarTuple)
_DISPATCHER: Any = functools.singledispatch(abs)


def reduce_decorated(function: Any) -> Any:
    """For what `lru_cache` and `singledispatch` return. Any other function gives NotImplemented."""
    if type(function) is CachedFunction:
        return _cached, (function.__wrapped__, function.cache_parameters())
    if function.__code__ is _DISPATCHER.__code__:
        return functools.singledispatch, (function.__wrapped__,), dict(function.registry), None, None, _register
    return NotImplemented


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def reduce_type_name(name: Any) -> Any:
    kind = type(name)
    if kind is NewType:
        return _type_name, (kind, (name.__name__, name.__supertype__), {})
    options = (
        {}
        if kind is TypeVarTuple
        else {key: getattr(name, f"__{key}__") for key in ("bound", "covariant", "contravariant")}
    )
    return _type_name, (kind, (name.__name__, *getattr(name, "__constraints__", ())), options)


def _type_name(kind: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = kind(*arguments, **options)
    # It would otherwise be taken for one of this module's, and travel on by name.
    name.__module__ = "__main__"
    return name
