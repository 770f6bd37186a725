"""Decorators for the functions that workers call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from farcall._serving.exposed import EXPOSED

__all__ = ["async_execution", "expose"]

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that returns a `torch.futures.Future`, whose outcome is then the call's.

    The call holds no thread until the future is done. Put `@staticmethod` or `@classmethod` above this.
    """

    @functools.wraps(fn)
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    marked._wrapped_async_rpc_function = fn  # type: ignore[attr-defined]
    return marked


@overload
def expose(name: str, /) -> Callable[[F], F]: ...
@overload
def expose(function: F, /) -> F: ...
def expose(target: Any, /) -> Any:
    """Offer a function to calls by name, which is how Rust workers call: `@expose`, or `@expose("name")`.

    Arguments and results travel as MessagePack, and may hold dense tensors and references. A name that is exposed
    again means the newer function.
    """

    def offer(name: str, function: F) -> F:
        EXPOSED[name] = function
        return function

    return functools.partial(offer, target) if isinstance(target, str) else offer(target.__name__, target)
