"""What the program's `__main__` defines. The native module decides by this what can be sent by name."""

import sys
from functools import lru_cache
from types import FunctionType
from typing import Any

__all__ = ["DEFINITION", "FIRST_DEFINITIONS", "CachedFunction", "is_named_in_main", "is_of_main", "note_definitions"]

CachedFunction: Any = type(lru_cache(abs))
# What a pickle refers to by name.
DEFINITION = (type, FunctionType, CachedFunction)

# What each name meant when this worker joined, or else when it was first sent. None stands for any other value.
FIRST_DEFINITIONS: dict[str, object] = {}


def is_of_main(definition: Any) -> bool:
    """multiprocessing gives the script the second name in the processes that it spawns."""
    return definition.__module__ in ("__main__", "__mp_main__")


def is_named_in_main(definition: Any) -> bool:
    """Whether a function or class is what its own name gives in `__main__`."""
    found: Any = sys.modules.get("__main__")
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def note_definitions() -> list[str]:
    """Called as a worker joins. Gives the names of the functions and classes that its `__main__` has defined."""
    FIRST_DEFINITIONS.clear()
    for name, value in dict(vars(sys.modules["__main__"])).items():
        FIRST_DEFINITIONS[name] = value if issubclass(type(value), DEFINITION) else None
    return [name for name, value in FIRST_DEFINITIONS.items() if value is not None and is_of_main(value)]
