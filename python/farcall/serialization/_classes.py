"""Makes a class that travels by value once in each process. cloudpickle would fill it again at each arrival."""

import os
import threading
import uuid
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

__all__ = ["forget_classes", "made_once"]

_MOST_KEPT = 1024

_keys: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_filled: WeakSet[type] = WeakSet()
# The latest class of each name that has arrived, so that its state lasts from one call to the next.
_kept: dict[str, type] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def made_once(kind: type, reduced: tuple[Any, ...]) -> Any:
    """Wrap what cloudpickle gives for `kind`: a way to make it empty, and a way to fill it."""
    make, arguments, state, _, _, fill = reduced
    with _lock:
        key = _keys.setdefault(kind, uuid.uuid4().hex)
        _classes[key] = kind
        _filled.add(kind)
    return _make, (key, kind.__qualname__, make, arguments), (fill, state), None, None, _fill


def _make(key: str, name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    with _lock:
        if (kind := _classes.get(key)) is None:
            kind = _classes[key] = make(*arguments)
            _keys[kind] = key
            type.__setattr__(kind, "__qualname__", name)
            _kept[f"{kind.__module__}.{name}"] = kind
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
        return kind


def _fill(kind: type, recipe: tuple[Callable[[type, Any], object], Any]) -> None:
    fill, state = recipe
    with _lock:
        if kind not in _filled:
            fill(kind, state)
            _filled.add(kind)


def forget_classes() -> None:
    """Called as a worker leaves."""
    with _lock:
        _kept.clear()
