"""How an exception crosses to the caller.

It keeps its type, fields and text, and gains the callee's name and traceback. Programs written for torch catch
RuntimeError for all but ValueError and TypeError, so any other arrives as a subclass that is a RuntimeError too.
"""

import logging
import pickle
import traceback
from functools import lru_cache
from typing import Any

import torch

from farcall.serialization._pickling import dumps

__all__ = ["as_runtime_error", "describe", "duplicate", "explain_unpickling", "is_shortage", "rebuild"]

_log = logging.getLogger("farcall")
# Of a longer description, the start and the end are kept.
_LONGEST_DESCRIPTION = 1 << 16
# torch raises a plain RuntimeError when host memory is refused, which only its text tells apart.
_HOST_ALLOCATORS = ("DefaultCPUAllocator: ", "std::bad_alloc")


def is_shortage(error: BaseException) -> bool:
    """Whether Python, numpy or torch raised this because an allocation was refused."""
    if type(error) is RuntimeError:
        return any(name in str(error) for name in _HOST_ALLOCATORS)
    return isinstance(error, MemoryError | torch.OutOfMemoryError)


def _formatted(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, SyntaxError):
        # It is formatted from its fields, which leaves out what earlier workers have added.
        text += "".join(getattr(error, "_farcall_text", "").partition("\n\nOn ")[1:])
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
    try:
        return description, dumps((error, error.args, _own_text(error))) if _can_be_raised(error) else b""
    except Exception as problem:
        if is_shortage(problem):
            raise
        return description, b""


def _own_text(error: BaseException) -> str:
    """What the exception said where it was first raised."""
    return str(getattr(error, "_farcall_text", error)).partition("\n\nOn ")[0]


def rebuild(description: str, pickled: bytes) -> Exception:
    """A new exception from what `describe` returned. A lack of memory for it is raised."""
    if not pickled:
        return RuntimeError(description)
    try:
        error, args, text = pickle.loads(pickled)
        # A constructor that formats its argument has just done so for the second time.
        BaseException.__setattr__(error, "args", args)
        return _with_text(error, f"{text}\n\n{description}", keep=(ValueError, TypeError, RuntimeError))
    except Exception as problem:
        if is_shortage(problem):
            raise
        return RuntimeError(f"Original exception on remote side was lost in pickling ({problem!r}). {description}")


def as_runtime_error(error: BaseException, heading: str) -> Exception:
    """A copy of a local exception that holds no frame, and whose text has the traceback."""
    description = f"{heading}:\n{_formatted(error)}"
    try:
        if _can_be_raised(error):
            return _with_text(error, f"{_own_text(error)}\n\n{description}", keep=(RuntimeError,))
    except Exception as problem:
        description += f"\n(It cannot be copied: {problem!r})"
    return RuntimeError(description)


def duplicate(error: Exception) -> Exception:
    """A copy to raise. Raising a stored exception would tie the raiser's frames to whatever stores it."""
    try:
        twin: Exception = _copy_as(error, type(error))
    except Exception:
        return error
    BaseException.__setattr__(twin, "__cause__", error.__cause__)
    return twin


def explain_unpickling(error: BaseException, worker: str) -> BaseException:
    if not isinstance(error, AttributeError | ImportError):
        return error
    advice = "The RPC pickler does not serialize the code of importable functions and classes, only their names"
    explained = type(error) if type(error) in (AttributeError, ModuleNotFoundError) else ImportError
    return explained(f"{worker} cannot unpickle the message: {error}. {advice}, so each worker must have them")


class _DescribedArgument(str):
    """The sole argument of a built-in exception: equal to the original, and shown with where it was raised."""

    full_text: str

    def __str__(self) -> str:
        return self.full_text


@lru_cache(maxsize=1024)
def _runtime_error_subclass(kind: type[BaseException]) -> type[Exception]:
    def reduce(self: Any) -> Any:
        return _with_text, (_copy_as(self, kind), self._farcall_text, ())

    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: self._farcall_text,
        "__reduce__": reduce,
        "_farcall_original": kind,
    }
    bases = (
        (kind,) if issubclass(kind, RuntimeError) else (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    )
    return type(kind.__name__, bases, namespace)


def _copy_as(error: Any, kind: type[BaseException]) -> Any:
    """The same exception as another class of its family, made without running a constructor written in Python."""
    built_in = next(
        base for base in kind.__mro__ if base.__module__ == "builtins" and "_farcall_original" not in vars(base)
    )
    # A group's fields are fixed when it is made.
    fixed = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    copy: BaseException = built_in.__new__(kind, *fixed)
    for base in type(error).__mro__:
        if base is BaseExceptionGroup:
            continue
        for name, field in vars(base).items():
            # Fields such as errno live in slots. One that was never set must stay unset, not become None.
            if type(field).__name__ == "member_descriptor" and (value := getattr(error, name, None)) is not None:
                field.__set__(copy, value)
    vars(copy).update(vars(error))
    BaseException.__setattr__(copy, "args", error.args)
    return copy


def _with_text(error: Any, full_text: str, keep: tuple[type[Exception], ...]) -> Exception:
    """A copy of `error` that shows `full_text`. It is a RuntimeError too, unless its type is one to `keep`."""
    kind: Any = getattr(type(error), "_farcall_original", type(error))
    if kind in keep and len(error.args) == 1 and isinstance(error.args[0], str):
        argument = _DescribedArgument(str.__str__(error.args[0]))
        argument.full_text = full_text
        copy = _copy_as(error, kind)
        copy.args = (argument,)
    else:
        copy = _copy_as(error, _runtime_error_subclass(kind))
        vars(copy)["_farcall_text"] = full_text
    assert isinstance(copy, Exception)
    return copy
