"""The built-in functions that look at their caller's frame. Called straight from Rust, they would find none."""

from collections.abc import Callable
from typing import Any

__all__ = ["FRAME_READERS", "call_in_frame"]

FRAME_READERS = (eval, exec, dir, vars, globals, locals)


def call_in_frame(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
