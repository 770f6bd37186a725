"""The entries of `param_groups` but `params`, which a DistributedOptimizer mirrors and pushes to the owners."""

import copy
from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch

__all__ = ["Settings", "assign", "changes", "mirrored"]

Settings = dict[str, Any]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad
    return value is None or isinstance(value, Number | str)


def _copied(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.copy(value) if isinstance(value, dict | set) else value


def mirrored(group: Mapping[str, Any]) -> Settings:
    """Copies of the numbers, flags and names in an owner's group. Whatever else it holds stays there."""
    return {
        key: _copied(value) for key, value in group.items() if key not in ("params", "param_names") and _is_plain(value)
    }


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, Number):
        return bool(one == other)
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return (
        torch.equal(one.cpu(), other.cpu()) if isinstance(one, torch.Tensor) else (one is other or one == other) is True
    )


def changes(group: Mapping[str, Any], pushed: Settings) -> Settings:
    """Copies of what `group` has that differs from what the owners were last given."""
    settings = ((key, value) for key, value in group.items() if key != "params")
    return {key: _copied(value) for key, value in settings if key not in pushed or not _is_same(value, pushed[key])}


def assign(group: dict[str, Any], settings: Settings) -> None:
    """A setting that is a tensor stays one, on its device. Groups may share one tensor, so it is replaced."""
    for key, value in settings.items():
        old = group.get(key)
        is_number = isinstance(value, Number | torch.Tensor)
        group[key] = torch.full_like(old, float(value)) if isinstance(old, torch.Tensor) and is_number else value
