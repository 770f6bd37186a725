"""What a module or a dict offers to be written."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from farcall._torch.tensors import storage_identity
from farcall.serialization._shards import local_of

__all__ = ["Entries", "Replaceable", "Unwritable", "entries_of"]


class Replaceable(NamedTuple):
    """An entry that is no tensor, and is replaced whole."""

    assign: Callable[[Any], object]


class Unwritable(NamedTuple):
    """`reason` follows the entry's name in an error."""

    reason: str


Entries = dict[Any, "Tensor | Replaceable | Unwritable | Entries"]


def entries_of(target: object) -> Entries:
    if isinstance(target, Module):
        return _of_module(target)
    if isinstance(target, Mapping):
        return _of_mapping(target)
    raise TypeError(f"the target must be a module or a dict of tensors, not a {type(target).__name__}")


def _of_mapping(mapping: Mapping[Any, Any]) -> Entries:
    entries: Entries = {}
    for key, value in mapping.items():
        if isinstance(value, Tensor):
            entries[key] = value
        elif isinstance(value, Mapping):
            entries[key] = _of_mapping(value)
        elif isinstance(mapping, MutableMapping):
            entries[key] = Replaceable(partial(mapping.__setitem__, key))
        else:
            entries[key] = Unwritable("is no tensor, and the target is a mapping that cannot be changed")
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
            entries[name] = Replaceable(module.get_submodule(path).set_extra_state)
            continue
        # A hook may have put a view there, which serves, or a copy, which does not.
        if id(value) not in own:
            storages = storages or {_storage_of(tensor) for tensor in own.values()}
            if not isinstance(value, Tensor) or _storage_of(value) not in storages:
                value = Unwritable("is no parameter or buffer of the module. Use load_state_dict(version.to_here())")
        entries[name] = value
    return entries


def _storage_of(tensor: Tensor) -> object:
    if is_lazy(tensor) or tensor.is_sparse or tensor.is_sparse_csr:
        return id(tensor)
    return storage_identity(local_of(tensor).untyped_storage())
