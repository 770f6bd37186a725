"""Lets a stand-in hear when a program assigns one of its globals, as programs do to configure torch's RPC."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from farcall.serialization._override import assign, assigned

__all__ = ["give_properties", "pickler_setting"]


def pickler_setting(field: str, default: object, read: Callable[[], object] | None = None) -> property:
    """A global that stands for a field of `assigned`. Assigning `default`, or deleting it, unsets that."""
    return property(
        lambda _: (getattr(assigned, field) if read is None else read()) or default,
        lambda _, value: assign(field, None if value is default else value),
        lambda _: assign(field, None),
    )


def give_properties(module: str, **properties: Any) -> None:
    methods = {
        "__dir__": lambda self: [*vars(self), *properties],
        # cloudpickle takes only a plain module for one.
        "__reduce__": lambda self: (import_module, (module,)),
    }
    sys.modules[module].__class__ = type("module", (ModuleType,), properties | methods)
