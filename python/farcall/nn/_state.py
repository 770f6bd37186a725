"""Saves and loads a model that has RemoteModules in it, as the local model would be."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from farcall._base.defaults import UNSET_TIMEOUT
from farcall._torch.modules import versions_in
from farcall.nn._remote_module import GATHERING, RemoteModule

__all__ = ["load_state_dict", "state_dict"]


def state_dict(model: nn.Module) -> dict[str, Any]:
    """What `model.state_dict()` would give if each RemoteModule's module stood in its place.

    The entries of those are copies, on the CPU.
    """
    outer = GATHERING.set(_gather)
    try:
        return model.state_dict()
    finally:
        GATHERING.reset(outer)


def _gather(module: RemoteModule, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
    destination = OrderedDict() if destination is None else destination
    state = module.module_rref._call(UNSET_TIMEOUT, _state_on_cpu)
    destination.update((prefix + key, value) for key, value in state.items())
    versions_in(destination).update(
        ((prefix + name).removesuffix("."), entry) for name, entry in versions_in(state).items()
    )
    return destination


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _state_on_cpu(module: nn.Module) -> dict[str, Any]:
    state = state_dict(module)
    state.update({key: _on_cpu(value) for key, value in state.items()})
    return state


def load_state_dict(model: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """What `model.load_state_dict` would do and return if each RemoteModule's module stood in its place."""
    layers = [model] if isinstance(model, RemoteModule) else model.modules()
    with ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, RemoteModule):
                hooks.enter_context(layer.register_load_state_dict_pre_hook(partial(_scatter, versions_in(state))))
        load = nn.Module.load_state_dict if isinstance(model, RemoteModule) else type(model).load_state_dict
        return load(model, state, strict)


def _scatter(
    versions: dict[str, Any],
    module: RemoteModule,
    state: dict[str, Any],
    prefix: str,
    own_version: object,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Takes a RemoteModule's entries out of what torch has for it, and loads them on its owner."""
    part = OrderedDict(
        (key.removeprefix(prefix), _on_cpu(state.pop(key))) for key in list(state) if key.startswith(prefix)
    )
    below = ((f"{name}." if name else "", entry) for name, entry in versions.items())
    versions_in(part).update(
        (name.removeprefix(prefix)[:-1], entry) for name, entry in below if name.startswith(prefix)
    )
    lacked, surplus, error = module.module_rref._call(UNSET_TIMEOUT, _load_part, part)
    missing += [prefix + key for key in lacked]
    unexpected += [prefix + key for key in surplus]
    if error:
        errors.append(f"In {prefix.removesuffix('.') or 'the model'}, on {module.module_rref.owner_name()}: {error}")


def _load_part(module: nn.Module, part: dict[str, Any]) -> tuple[list[str], list[str], str | None]:
    try:
        outcome = load_state_dict(module, part, strict=False)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        return [], [], str(error)
    return outcome.missing_keys, outcome.unexpected_keys, None
