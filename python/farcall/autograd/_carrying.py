"""Takes the autograd context along to work that runs later, on a thread that is not farcall's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from farcall import _native

__all__ = ["carried", "carry_into_stock_callbacks"]


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to run in the context and grad mode that are current now. Outside a context, `function` itself."""
    context = _native.current_context()
    if context is None or not callable(function):
        return function
    grad = torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        outer = _native.current_context()
        _native.set_current_context(context)
        try:
            with torch.set_grad_enabled(grad):
                return function(*args)
        finally:
            _native.set_current_context(outer)

    return run


def carry_into_stock_callbacks() -> None:
    """torch runs a future's callbacks on the thread that completes it, which is in another context or in none."""

    def carrying(add: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(add)
        def method(future: object, callback: Callable[..., Any], /) -> Any:
            return add(future, carried(callback))

        return method

    # The base class, since that is what torch's `then`, its `collect_all` and its collectives return.
    for name in ("then", "add_done_callback"):
        setattr(torch.Future, name, carrying(getattr(torch.Future, name)))
