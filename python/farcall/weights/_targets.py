"""What a module or a dict offers to be written."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from farcall._torch.tensors import storage_identity
from farcall.serialization._shards import local_of

__all__ = ["Entries", "Replaceable", "Unwritable", "entries_of", "items_of", "tensors_in"]


class Replaceable(NamedTuple):
    """An entry that holds no tensor, and is replaced whole."""

    assign: Callable[[Any], object]


class Unwritable(NamedTuple):
    """`reason` follows the entry's name in an error."""

    reason: str


Entries = dict[Any, "Tensor | Replaceable | Unwritable | Entries"]


def items_of(value: object) -> list[tuple[Any, Any]] | None:
    """The keys and values of a dict, list or tuple, or None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else None


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for _, item in items_of(value) or []:
        yield from tensors_in(item)


def entries_of(target: object) -> Entries:
    if isinstance(target, Module):
        return _of_module(target)
    if isinstance(target, Mapping):
        return _of_container(target)
    raise TypeError(f"the target must be a module or a dict of tensors, not a {type(target).__name__}")


def _of_container(container: Any) -> Entries:
    entries: Entries = {}
    for key, value in items_of(container) or []:
        if isinstance(value, Tensor):
            entries[key] = value
        elif isinstance(value, Mapping) or next(tensors_in(value), None) is not None:
            entries[key] = _of_container(value)
        elif hasattr(value, "__array_interface__") and getattr(value, "shape", ()) != ():
            entries[key] = Unwritable("is an array in the target. Give torch.from_numpy(array) in its place")
        elif isinstance(container, MutableMapping | MutableSequence):
            entries[key] = Replaceable(partial(container.__setitem__, key))
        else:
            entries[key] = Unwritable(f"is no tensor, and lies in a {type(container).__name__}, which cannot change")
    return entries


def _of_module(module: Module) -> Entries:
    # This comes first, since FSDP2 puts its shards back in place for it.
    state = module.state_dict(keep_vars=True)
    own = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    storages = None
    entries: Entries = {}
    for name, value in state.items():
        path, _, last = name.rpartition(".")
        if last == "_extra_state":
            value = _extra_state_of(module.get_submodule(path))
        elif id(value) not in own:
            # A hook may have put a view there, which serves, or a copy, which does not.
            storages = storages or {_storage_of(tensor) for tensor in own.values()}
            if not isinstance(value, Tensor) or _storage_of(value) not in storages:
                value = Unwritable("is no parameter or buffer of the module. Use load_state_dict(version.to_here())")
        entries[name] = value
    return entries


def _extra_state_of(module: Module) -> Replaceable | Unwritable:
    # A wrapper, as for activation checkpointing, shows the state of its only child as its own.
    while type(module).get_extra_state is Module.get_extra_state and len(children := list(module.children())) == 1:
        module = children[0]
    if type(module).set_extra_state is Module.set_extra_state:
        return Unwritable(f"cannot be set, since {type(module).__name__} has no set_extra_state")
    return Replaceable(module.set_extra_state)


def _storage_of(tensor: Tensor) -> object:
    if is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    return storage_identity(local_of(tensor).untyped_storage())
