"""TorchScript, which travels as torch's archive."""

import functools
import io
from dataclasses import dataclass, field
from typing import Any

import torch

from farcall import _native
from farcall._torch.compiled import ScriptFunction, ScriptMethod, ScriptModule, load_script, wrap_script_module

__all__ = ["reduce_script", "reduce_script_module"]


def reduce_script(value: Any) -> Any:
    """NotImplemented unless `value` is a scripted or traced function, module or method."""
    kind = type(value)
    if kind is ScriptFunction:
        defaults = {given.name: given.default_value for given in value.schema.arguments if given.has_default_value()}
        names = [given.name for given in value.schema.arguments]
        return _Function, (value.name, value.save_to_buffer(), names, defaults)
    if kind is ScriptMethod:
        return getattr, (wrap_script_module(value.owner), value.name)
    return reduce_script_module(value) if ScriptModule in kind.__mro__ else NotImplemented


def reduce_script_module(module: Any) -> Any:
    """Its parameters travel inside the archive, so they are recorded here for their gradients to come back."""
    origins = {}
    if torch.is_grad_enabled() and (context := _native.current_context()):
        trained = ((name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad)
        origins = {name: context.record_alone(parameter) for name, parameter in trained}
    return _load_module, (module.save_to_buffer(), origins)


def _load_module(archive: bytes, origins: dict[str, Any]) -> object:
    module = load_script(io.BytesIO(archive))
    for name, parameter in module.named_parameters():
        if name in origins:
            origins[name].adopt(parameter)
    return module


@dataclass(eq=False)
class _Function:
    """A TorchScript function that has arrived. Its archive loads as a module, and has lost the defaults."""

    name: str
    _archive: bytes = field(repr=False)
    _parameters: list[str]
    _defaults: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        left = {name: self._defaults[name] for name in self._parameters[len(args) :] if name in self._defaults}
        return _load_function(self._archive)(*args, **left | kwargs)


@functools.lru_cache(maxsize=128)
def _load_function(archive: bytes) -> Any:
    """Kept, since TorchScript optimizes a function over its first few calls."""
    return load_script(io.BytesIO(archive))
