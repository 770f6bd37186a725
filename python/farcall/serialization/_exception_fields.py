"""Takes an exception apart and puts it together, without running its class's constructor or its guards."""

import copyreg
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple, cast

__all__ = ["arguments_of", "blank", "copy_as", "fill", "reduce_by_fields", "reduce_exception", "set_arguments"]

_ARGUMENTS: Any = vars(BaseException)["args"]
_RECIPES = {"__reduce__", "__reduce_ex__"}


class _Fields(NamedTuple):
    arguments: tuple[Any, ...]
    slots: dict[str, Any]
    attributes: dict[str, Any]


def arguments_of(error: BaseException) -> tuple[Any, ...]:
    """Its `args`, even if its class has given that name to something else."""
    return _ARGUMENTS.__get__(error)  # type: ignore[no-any-return]


def set_arguments(error: BaseException, arguments: tuple[Any, ...]) -> None:
    _ARGUMENTS.__set__(error, arguments)


def _slots(kind: type) -> Iterator[tuple[str, Any]]:
    """The fields that are kept outside `__dict__`, as OSError's `errno` is."""
    # A group's are fixed when it is made.
    for base in (base for base in kind.__mro__ if base is not BaseExceptionGroup):
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType) or (base is OSError and name == "characters_written"):
                yield name, slot


def _fields(error: BaseException) -> _Fields:
    slots = {}
    for name, slot in _slots(type(error)):
        with suppress(AttributeError):
            # A built-in slot that was never set reads as None, and must stay unset.
            if (value := slot.__get__(error)) is not None or slot.__objclass__.__module__ != "builtins":
                slots[name] = value
    return _Fields(arguments_of(error), slots, dict(vars(error)))


def fill(error: BaseException, fields: _Fields) -> None:
    set_arguments(error, fields.arguments)
    for name, slot in _slots(type(error)):
        if name in fields.slots:
            slot.__set__(error, fields.slots[name])
    vars(error).update(fields.attributes)


def _native_base(kind: Any) -> Any:
    """The nearest class that is not written in Python, and so lays out the instances."""
    while not isinstance(vars(kind).get("__new__"), BuiltinFunctionType):
        kind = kind.__base__
    return kind


def _fixed_fields(error: BaseException) -> tuple[Any, ...]:
    return (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()


def blank(kind: type, fixed: tuple[Any, ...]) -> Exception:
    return cast(Exception, _native_base(kind).__new__(kind, *fixed))


def copy_as(error: BaseException, kind: type) -> Exception:
    """The same exception as another class of its family."""
    if _native_base(kind).__module__ == "builtins":
        copy = blank(kind, _fixed_fields(error))
    elif kind is type(error):
        # Only an extension's own pickle knows the fields that it hides.
        recipe: Any = error.__reduce__()
        copy = cast(Exception, recipe[0](*recipe[1]))
    else:
        raise TypeError(f"{type(error).__qualname__} is an extension's, and may hide fields")
    fill(copy, _fields(error))
    return copy


def _has_own_recipe(kind: type) -> bool:
    """Whether a class says how it is pickled, and no subclass has changed the constructor that this may call."""
    for base in kind.__mro__:
        if base.__module__ != "builtins" and not _RECIPES.isdisjoint(vars(base)):
            return True
        if "__init__" in vars(base) or "__new__" in vars(base):
            break
    return False


def reduce_exception(error: BaseException) -> Any:
    """Python's own recipe calls the class with the exception's `args`, which few constructors take."""
    kind = type(error)
    return NotImplemented if kind in copyreg.dispatch_table or _has_own_recipe(kind) else reduce_by_fields(error)


def reduce_by_fields(error: BaseException, sendable: Callable[[Any], Any] = lambda value: value) -> Any:
    """`sendable` gives what is to travel in place of each field."""
    if _native_base(type(error)).__module__ != "builtins":
        recipe: Any = error.__reduce__()
        return recipe[0], tuple(map(sendable, recipe[1])), *recipe[2:]
    arguments, slots, attributes = _fields(error)
    if isinstance(error, AttributeError):
        # The object that lacks the attribute may be a whole model.
        slots.pop("obj", None)
    fields = _Fields(
        tuple(map(sendable, arguments)),
        {name: sendable(value) for name, value in slots.items()},
        {name: sendable(value) for name, value in attributes.items()},
    )
    return blank, (type(error), _fixed_fields(error)), fields, None, None, fill
