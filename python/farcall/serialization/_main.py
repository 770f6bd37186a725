"""What the program's `__main__` defines. The native module decides by this what can be sent by name."""

import sys
from functools import lru_cache
from operator import attrgetter
from types import FunctionType
from typing import Any

__all__ = [
    "DEFINITION",
    "FIRST_DEFINITIONS",
    "CachedFunction",
    "is_named_in_main",
    "is_of_main",
    "note_definitions",
    "unless_defined",
]

CachedFunction: Any = type(lru_cache(abs))
# What a pickle refers to by name.
DEFINITION = (type, FunctionType, CachedFunction)

# What each name meant when this worker joined, or else when it was first sent. None stands for any other value.
FIRST_DEFINITIONS: dict[str, object] = {}


def is_of_main(definition: Any) -> bool:
    """multiprocessing gives the script the second name in the processes that it spawns."""
    return definition.__module__ in ("__main__", "__mp_main__")


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(sys.modules["__main__"])
    except AttributeError:
        return None


def is_named_in_main(definition: Any) -> bool:
    """Whether a function or class is what its own name gives in `__main__`."""
    return _find(definition.__qualname__) is definition


def unless_defined(definition: Any, reduced: tuple[Any, ...]) -> Any:
    """Wrap the recipe of what the recipient lacked, so that it uses its own definition if it has one by now."""
    path = definition.__qualname__
    outermost = path.partition(".")[0]
    if not is_named_in_main(definition) or FIRST_DEFINITIONS.get(outermost) is not _find(outermost):
        return reduced
    make, arguments, *rest = reduced
    # Both steps get the same list, in which the first tells the second that it has made something.
    made: list[object] = []
    if not rest:
        return _find_or_make, (path, made, make, arguments)
    return _find_or_make, (path, made, make, arguments), (made, rest[-1], rest[0]), None, None, _fill_if_made


def _find_or_make(path: str, made: list[object], make: Any, arguments: tuple[Any, ...]) -> Any:
    if callable(own := _find(path)):
        return own
    made.append(True)
    return make(*arguments)


def _fill_if_made(definition: object, recipe: tuple[list[object], Any, Any]) -> None:
    made, fill, state = recipe
    if made:
        fill(definition, state)


def note_definitions() -> list[str]:
    """Called as a worker joins. Gives the names of the functions and classes that its `__main__` has defined."""
    FIRST_DEFINITIONS.clear()
    for name, value in dict(vars(sys.modules["__main__"])).items():
        FIRST_DEFINITIONS[name] = value if issubclass(type(value), DEFINITION) else None
    return [name for name, value in FIRST_DEFINITIONS.items() if value is not None and is_of_main(value)]
