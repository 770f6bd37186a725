"""Gives a copy of an exception a longer text, which says where it was raised.

Programs written for torch catch RuntimeError for all but ValueError and TypeError, so any other becomes a subclass that
is a RuntimeError too. A class that can have no subclass gets a note instead.
"""

from functools import lru_cache
from typing import Any

from farcall.serialization._exception_fields import arguments_of, copy_as, set_arguments

__all__ = ["added_text", "original_kind", "own_text", "with_text"]

_TEXT = "_farcall_text"
_ORIGINAL = "_farcall_original"
_SEAM = "\n\nOn "


class _DescribedArgument(str):
    """The sole argument of a built-in exception: equal to the original, and shown with where it was raised."""

    full_text: str

    def __str__(self) -> str:
        return self.full_text


class _Unannounced:
    """As a first base, this keeps the others from hearing of their subclass, which they may refuse or register."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def original_kind(error: BaseException) -> type:
    return vars(type(error)).get(_ORIGINAL, type(error))  # type: ignore[no-any-return]


def own_text(error: BaseException) -> str:
    """What the exception said where it was first raised."""
    try:
        return str(error).partition(_SEAM)[0]
    except Exception:
        return f"({type(error).__qualname__} cannot be shown)"


def added_text(error: BaseException) -> str:
    """What the workers that it has passed have added to that."""
    return "".join(vars(error).get(_TEXT, "").partition(_SEAM)[1:])


def with_text(error: BaseException, text: str, description: str, keep: tuple[type, ...]) -> Exception:
    """A copy of `error` that shows `text` and `description`. It is a RuntimeError too, unless its type is in `keep`."""
    kind, arguments = original_kind(error), arguments_of(error)
    full_text = f"{text}\n\n{description}"
    if kind in keep and len(arguments) == 1 and isinstance(arguments[0], str):
        argument = _DescribedArgument(str.__str__(arguments[0]))
        argument.full_text = full_text
        copy = copy_as(error, kind)
        set_arguments(copy, (argument,))
        return copy
    try:
        return _showing(error, full_text, True)
    except TypeError:
        copy = copy_as(error, kind)
        vars(copy)["__notes__"] = [*vars(error).get("__notes__", ()), description]
        return copy


def _showing(error: BaseException, full_text: str, is_runtime_error: bool) -> Exception:
    copy = copy_as(error, _subclass(original_kind(error), is_runtime_error))
    vars(copy)[_TEXT] = full_text
    return copy


@lru_cache(maxsize=1024)
def _subclass(kind: Any, is_runtime_error: bool) -> type:
    def reduce(self: BaseException, protocol: int = 0) -> Any:
        return _showing, (copy_as(self, kind), vars(self)[_TEXT], is_runtime_error)

    def derive(self: BaseException, members: Any) -> Exception:
        """What `except*` leaves. As a RuntimeError, all of it would match `except* RuntimeError`."""
        rest = kind.derive(copy_as(self, kind), members)
        return _showing(rest, own_text(rest) + added_text(self), False)

    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: vars(self).get(_TEXT) or kind.__str__(self),
        "__reduce__": reduce,
        "__reduce_ex__": reduce,
        _ORIGINAL: kind,
    }
    if issubclass(kind, BaseExceptionGroup):
        namespace["derive"] = derive
    bases: tuple[type, ...] = (kind,)
    if is_runtime_error and not issubclass(kind, RuntimeError):
        bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    if any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
        bases = (_Unannounced, *bases)
    try:
        return type(kind.__name__, bases, namespace)
    except Exception:
        # Its metaclass has refused.
        return type.__new__(type(kind), kind.__name__, bases, namespace)  # type: ignore[no-any-return]
