"""Two import loaders for the switch. Neither leaves a trace of itself on the module that it loads."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["alias_spec", "wrap_loading"]


class _AliasLoader:
    def __init__(self, target: str) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import yields whatever it finds in sys.modules afterwards. Returning the target from create_module
        # instead would overwrite the target's own __spec__.
        sys.modules[module.__name__] = import_module(self._target)


class _WrappedLoader:
    def __init__(self, spec: ModuleSpec, around: Callable[[], AbstractContextManager[None]]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._around = around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        with self._around():
            self._loader.exec_module(module)


def alias_spec(name: str, target: str) -> ModuleSpec:
    """A spec under which importing `name` gives the very module `target`."""
    loader: Any = _AliasLoader(target)
    return ModuleSpec(name, loader)


def wrap_loading(spec: ModuleSpec, around: Callable[[], AbstractContextManager[None]]) -> None:
    """Make the body of `spec`'s module run inside the context `around()`."""
    loader: Any = _WrappedLoader(spec, around)
    spec.loader = loader
