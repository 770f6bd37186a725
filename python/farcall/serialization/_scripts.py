"""TorchScript, which travels as torch's archive."""

import functools
import io
from typing import Any

import torch

from farcall import _native
from farcall._torch.compiled import load_script

__all__ = ["reduce_script_function", "reduce_script_module"]


def reduce_script_module(module: Any) -> Any:
    """Its parameters travel inside the archive, so they are recorded here for their gradients to come back."""
    origins = {}
    if torch.is_grad_enabled() and (context := _native.current_context()):
        trained = ((name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad)
        origins = {name: context.state.record_alone(context, parameter) for name, parameter in trained}
    return _load_module, (module.save_to_buffer(), origins)


def _load_module(archive: bytes, origins: dict[str, Any]) -> object:
    module = load_script(io.BytesIO(archive))
    for name, parameter in module.named_parameters():
        if name in origins:
            origins[name].adopt(parameter)
    return module


def reduce_script_function(function: Any) -> Any:
    """It arrives as a module without parameters, whose `forward` is the function."""
    return _load_function, (function.save_to_buffer(),)


@functools.lru_cache(maxsize=128)
def _load_function(archive: bytes) -> object:
    """Kept, since TorchScript optimizes a function over its first few calls."""
    return load_script(io.BytesIO(archive))
