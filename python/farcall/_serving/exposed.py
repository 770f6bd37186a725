"""The functions that are offered to calls by name."""

from collections.abc import Callable
from typing import Any

__all__ = ["EXPOSED"]

EXPOSED: dict[str, Callable[..., Any]] = {}
