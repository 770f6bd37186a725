"""How an exception crosses to the caller. It keeps its type, fields and text, and gains the callee's traceback."""

import inspect
import logging
import reprlib
import traceback
from contextlib import suppress
from typing import Any, TypeVar

import torch

from farcall import _native
from farcall._base.errors import CallFailedError, RpcError, WorkerLostError
from farcall.serialization._by_value import ByValuePickler, dumps
from farcall.serialization._exception_fields import (
    arguments_of,
    copy_as,
    reduce_by_fields,
    reduce_exception,
    set_arguments,
)
from farcall.serialization._exception_text import added_text, original_kind, own_text, with_text
from farcall.serialization._importing import loads

__all__ = ["as_runtime_error", "describe", "duplicate", "explain_unpickling", "is_shortage", "rebuild"]

E = TypeVar("E", bound=BaseException)

_log = logging.getLogger("farcall")
# Of a longer description, the start and the end are kept.
_LONGEST_DESCRIPTION = 1 << 16
# torch raises a plain RuntimeError when host memory is refused, which only its text tells apart.
_HOST_ALLOCATORS = ("DefaultCPUAllocator: ", "std::bad_alloc")
# torch cannot rebuild such an exception, and programs look for the words with which it begins to say so.
_REBUILT = (
    "(Original exception on remote side was rebuilt from its fields, since its constructor takes other arguments)"
)


def is_shortage(error: BaseException) -> bool:
    """Whether Python, numpy or torch raised this because an allocation was refused."""
    if type(error) is RuntimeError:
        return any(name in str(error) for name in _HOST_ALLOCATORS)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _formatted(error: BaseException) -> str:
    try:
        text = "".join(traceback.format_exception(error)).rstrip()
    except Exception as problem:
        if is_shortage(problem):
            raise
        # Its class has a `__getattr__` that raises something other than AttributeError.
        frames = "".join(traceback.format_tb(error.__traceback__))
        text = f"{frames}{type(error).__qualname__}: {own_text(error)}{added_text(error)}"
    text = text.encode(errors="backslashreplace").decode()
    half = _LONGEST_DESCRIPTION // 2
    return text if len(text) <= _LONGEST_DESCRIPTION else f"{text[:half]}\n...\n{text[-half:]}"


def _can_be_raised(error: BaseException) -> bool:
    """SystemExit would end the caller, and StopIteration would silently end its loop."""
    return isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration)


def describe(error: BaseException, worker: str, function: str) -> tuple[str, bytes]:
    """Log what a function raised here. Returns its description, and its pickle if it has one.

    A lack of memory for either is raised.
    """
    description = f"On {worker}, in {function}:\n{_formatted(error)}"
    _log.error("%s", description)
    for kind in (ByValuePickler, _LenientPickler) if _can_be_raised(error) else ():
        try:
            # A class's own recipe may forget the notes, and have its constructor format the arguments again.
            notes = vars(error).get("__notes__")
            return description, dumps((error, _Arguments(arguments_of(error)), notes, own_text(error)), kind)
        except Exception as problem:
            if is_shortage(problem):
                raise
    return description, b""


class _Arguments(tuple[Any, ...]):
    """An exception's `args`, which `_LenientPickler` takes one by one."""


class _Unsent(str):
    """Stands in for a field that cannot be pickled, such as a socket or a lock. It is the field's `repr`."""

    def __repr__(self) -> str:
        return str(self)


class _LenientPickler(ByValuePickler):
    """Leaves behind the fields of exceptions that cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Arguments:
            return tuple, (list(map(_sendable, value)),)
        if isinstance(value, BaseException):
            return reduce_by_fields(copy_as(value, original_kind(value)), _sendable)
        return super().reducer_override(value)


def _sendable(field: Any, depth: int = 4) -> object:
    with suppress(Exception):
        dumps(field)
        return field
    if depth and type(field) in (list, tuple):
        return type(field)(_sendable(item, depth - 1) for item in field)
    if depth and type(field) is dict:
        return {_sendable(key, 0): _sendable(item, depth - 1) for key, item in field.items()}
    return _Unsent(reprlib.repr(field))


def rebuild(description: str, pickled: bytes) -> Exception:
    """A new exception from what `describe` returned. A lack of memory for it is raised."""
    if not pickled:
        return RuntimeError(description)
    try:
        error, arguments, notes, text = loads(pickled)
        if isinstance(error, CallFailedError) and error.code in _native.OWN_CODES:
            # Such a code tells of a call that the function has made.
            return RpcError(description)
        if notes is not None:
            vars(error)["__notes__"] = notes
        set_arguments(error, tuple(arguments))
        if _defies_its_constructor(error):
            description += f"\n{_REBUILT}"
        return _passed_on(with_text(error, text, description, keep=(ValueError, TypeError, RuntimeError)))
    except Exception as problem:
        if is_shortage(problem):
            raise
        return RuntimeError(f"Original exception on remote side was lost in pickling ({problem!r}). {description}")


def _passed_on(error: E) -> E:
    """A function that lets another call's refusal through has run, so its own call must not seem refused."""
    if isinstance(error, WorkerLostError):
        error.refused = False
    elif isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            _passed_on(member)
    return error


def _defies_its_constructor(error: BaseException) -> bool:
    constructor = vars(next(base for base in type(error).__mro__ if "__init__" in vars(base)))["__init__"]
    if not inspect.isfunction(constructor) or reduce_exception(error) is NotImplemented:
        return False
    try:
        inspect.signature(constructor).bind(error, *arguments_of(error))
    except TypeError:
        return True
    return False


def as_runtime_error(error: BaseException, heading: str) -> Exception:
    """A copy of a local exception that holds no frame, and whose text has the traceback."""
    description = f"{heading}:\n{_formatted(error)}"
    try:
        if _can_be_raised(error):
            return _passed_on(with_text(error, own_text(error), description, keep=(RuntimeError,)))
    except Exception as problem:
        description += f"\n(It cannot be copied: {problem!r})"
    return RuntimeError(description)


def duplicate(error: Exception) -> Exception:
    """A copy to raise. Raising a stored exception would tie the raiser's frames to whatever stores it."""
    try:
        twin = copy_as(error, type(error))
    except Exception:
        return error
    vars(BaseException)["__cause__"].__set__(twin, error.__cause__)
    return twin


def explain_unpickling(error: BaseException, worker: str) -> BaseException:
    if not isinstance(error, AttributeError | ImportError):
        return _passed_on(error)
    advice = "The RPC pickler does not serialize the code of importable functions and classes, only their names"
    explained = type(error) if type(error) in (AttributeError, ModuleNotFoundError) else ImportError
    return explained(f"{worker} cannot unpickle the message: {error}. {advice}, so each worker must have them")
