"""What layers under `fully_shard` need in an autograd context."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from farcall._torch.lookup import field, find

__all__ = ["is_flat_parameter", "sharded_parameters"]

_FEATURE = "fully_shard in an autograd context"
_PACKAGE = "torch.distributed.fsdp._fully_shard"
_only_group = field(f"{_PACKAGE}.FSDPState._fsdp_param_group", _FEATURE)


def _parameters() -> Iterator[Any]:
    states = find("torch.distributed._composable_state._module_state_mapping", _FEATURE)
    for reference in list(states.values()):
        state = reference()
        if type(state).__module__.startswith(_PACKAGE):
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [_only_group(state)]
            yield from (parameter for group in groups if group for parameter in group.fsdp_params)


def sharded_parameters() -> dict[Tensor, Tensor]:
    """For each whole parameter that a forward has computed with, this worker's shard of it."""
    if _PACKAGE not in sys.modules:
        return {}
    # The whole one is made by the first forward.
    return {one._unsharded_param: one.sharded_param for one in _parameters() if hasattr(one, "_unsharded_param")}


def is_flat_parameter(leaf: Tensor) -> bool:
    """Whether it is one of the older FullyShardedDataParallel's."""
    return getattr(leaf, "_is_flat_param", False)
