"""Finds torch's private names. One that this torch lacks fails only the feature that needs it, and is named."""

import logging
import pkgutil
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NoReturn

import torch

from farcall._native import RpcError

__all__ = ["MISSING", "Missing", "field", "find", "flag", "method", "optional", "require"]

_log = logging.getLogger("farcall")
# For each feature, the names that were looked for in vain.
MISSING: dict[str, list[str]] = {}


def _complaint(path: str, feature: str) -> str:
    return f"torch {torch.__version__} has no {path}, which farcall needs for {feature}. Use a newer farcall"


class Missing:
    """Stands in for a name that torch lacks, and raises when it is called."""

    def __init__(self, path: str, feature: str) -> None:
        self._complaint = _complaint(path, feature)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RpcError(self._complaint)


def find(path: str, feature: str) -> Any:
    """What the dotted `path` names, or a `Missing`. `feature` completes "farcall needs this for"."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        MISSING.setdefault(feature, []).append(path)
        return Missing(path, feature)


def require(feature: str) -> None:
    """Raise if a name of `feature` is missing. It is for features that would go wrong in silence."""
    if feature in MISSING:
        raise RpcError(_complaint(" or ".join(MISSING[feature]), feature))


def optional(path: str, feature: str, default: Any) -> Any:
    """As `find`, for a feature that no program asks for. It is left out with a warning."""
    found = find(path, feature)
    if not isinstance(found, Missing):
        return found
    _log.warning("%s", _complaint(path, feature))
    return default


def flag(module: Any, name: str, feature: str, default: bool) -> tuple[dict[str, Any], str]:
    """A dict and a key, at which the native module reads a global of `module` without running Python code."""
    is_there = optional(f"{module.__name__}.{name}", feature, None) is not None
    return (vars(module) if is_there else {name: default}), name


def field(path: str, feature: str) -> Callable[[Any], Any]:
    """A function that reads the attribute at the end of `path` from an instance, where its class may not show it."""
    name = path.rpartition(".")[2]

    def read(instance: object) -> Any:
        try:
            return getattr(instance, name)
        except AttributeError:
            raise RpcError(_complaint(path, feature)) from None

    return read


def method(path: str, feature: str) -> Callable[[Any], Any]:
    """A function that calls the method at the end of `path` on its argument, which may be of a kindred class."""
    found = find(path, feature)
    return found if isinstance(found, Missing) else methodcaller(path.rpartition(".")[2])
