"""Tells whether a class's attribute has changed, without keeping it alive."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

__all__ = ["fingerprint"]

_SCALARS = (type(None), bool, int, float, complex, str, bytes)


def fingerprint(attribute: object, owner: type) -> int:
    """It changes when `attribute` is replaced, or any name is that its code mentions. A change in place is not seen."""
    marks: list[object] = []
    seen, waiting = {id(owner)}, [attribute]
    while waiting:
        value = waiting.pop()
        if type(value) in _SCALARS:
            marks.append(value if isinstance(value, str | bytes) else str(value))
        elif id(value) not in seen:
            seen.add(id(value))
            marks.append((id(value), value.__code__ if type(value) is FunctionType else type(value).__name__))
            waiting += _mentioned(value, owner.__module__)
    return hash(tuple(marks))


def _mentioned(value: Any, module: str) -> Iterator[object]:
    kind = type(value)
    if kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind is cached_property:
        yield value.func
    elif kind is FunctionType and value.__module__ == module:
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It may be empty.
                yield cell.cell_contents


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
