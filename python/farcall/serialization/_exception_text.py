"""Gives a copy of an exception a longer text, which says where it was raised.

Programs written for torch catch RuntimeError for all but ValueError and TypeError, so any other becomes a subclass that
is a RuntimeError too. A class that can have no subclass gets a note instead.
"""

from functools import lru_cache
from typing import Any

from farcall.serialization._exception_fields import arguments_of, blank, copy_as, fill, reduce_exception, set_arguments

__all__ = ["Unannounced", "added_text", "original_kind", "own_text", "with_text"]

# The attribute that holds an exception's own text, and what has been added to it.
_TEXT = "_farcall_text"
_ORIGINAL = "_farcall_original"


class _DescribedArgument(str):
    """The sole argument of a built-in exception: equal to the original, and shown with where it was raised."""

    full_text: str

    def __str__(self) -> str:
        return self.full_text


class Unannounced:
    """As a first base, this keeps the others from hearing of their subclass, which they may refuse or register."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def original_kind(error: BaseException) -> type:
    return vars(type(error)).get(_ORIGINAL, type(error))  # type: ignore[no-any-return]


def own_text(error: BaseException) -> str:
    """What the exception said where it was first raised."""
    if _TEXT in vars(error):
        return str(vars(error)[_TEXT][0])
    try:
        text = str(error)
        first = arguments_of(error)[:1]
        is_described = first and type(first[0]) is _DescribedArgument and text == str(first[0])
        return str.__str__(first[0]) if is_described else text
    except Exception:
        return f"({type(error).__qualname__} cannot be shown)"


def added_text(error: BaseException) -> str:
    """What the workers that it has passed have added to that."""
    return str(vars(error).get(_TEXT, ("", ""))[1])


def with_text(error: BaseException, text: str, description: str, keep: tuple[type, ...]) -> Exception:
    """A copy of `error` that shows `text` and `description`. It is a RuntimeError too, unless its type is in `keep`."""
    kind, arguments = original_kind(error), arguments_of(error)
    added = f"\n\n{description}"
    if kind in keep and len(arguments) == 1 and isinstance(arguments[0], str):
        argument = _DescribedArgument(str.__str__(arguments[0]))
        argument.full_text = text + added
        copy = copy_as(error, kind)
        set_arguments(copy, (argument,))
        return copy
    try:
        copy = _showing(error, (text, added), True)
    except TypeError:
        copy = copy_as(error, kind)
    # A SyntaxError is printed from its fields.
    if type(copy) is kind or isinstance(copy, SyntaxError):
        vars(copy)["__notes__"] = [*vars(error).get("__notes__", ()), description]
    return copy


def _showing(error: BaseException, texts: tuple[str, str], is_runtime_error: bool) -> Exception:
    copy = copy_as(error, _subclass(original_kind(error), is_runtime_error))
    vars(copy)[_TEXT] = texts
    return copy


def _blank_subclass(kind: type, fixed: tuple[Any, ...], is_runtime_error: bool) -> Exception:
    return blank(_subclass(kind, is_runtime_error), fixed)


@lru_cache(maxsize=1024)
def _subclass(kind: Any, is_runtime_error: bool) -> type:
    def reduce(self: BaseException, protocol: int = 0) -> Any:
        """It serves any pickler, and `copy`."""
        original = copy_as(self, kind)
        if (recipe := reduce_exception(original)) is NotImplemented:
            return _showing, (original, vars(original).pop(_TEXT, (own_text(original), "")), is_runtime_error)
        return _blank_subclass, (*recipe[1], is_runtime_error), recipe[2]

    def derive(self: BaseException, members: Any) -> Exception:
        """What `except*` leaves. As a RuntimeError, all of it would match `except* RuntimeError`."""
        rest = kind.derive(copy_as(self, kind), members)
        return _showing(rest, (own_text(rest), added_text(self)), False)

    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: "".join(vars(self).get(_TEXT, ())) or kind.__str__(self),
        "__reduce__": reduce,
        "__reduce_ex__": reduce,
        "__setstate__": fill,
        _ORIGINAL: kind,
    }
    if issubclass(kind, BaseExceptionGroup):
        namespace["derive"] = derive
    bases: tuple[type, ...] = (kind,)
    if is_runtime_error and not issubclass(kind, RuntimeError):
        bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    if any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
        bases = (Unannounced, *bases)
    try:
        return type(kind.__name__, bases, namespace)
    except Exception:
        # Its metaclass has refused.
        return type.__new__(type(kind), kind.__name__, bases, namespace)  # type: ignore[no-any-return]
