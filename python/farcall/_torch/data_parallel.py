"""What DistributedDataParallel needs in an autograd context."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from farcall._torch.lookup import field, find

__all__ = [
    "FEATURE",
    "disable_dynamo",
    "find_tensors",
    "parameters_of",
    "rebuild_buckets",
    "uses_python_reducer",
    "wrap_ends_of_forward",
]

FEATURE = "DistributedDataParallel in an autograd context"
_CLASS = "torch.nn.parallel.DistributedDataParallel"

disable_dynamo = find("torch._disable_dynamo", FEATURE)
find_tensors = find("torch.nn.parallel.distributed._find_tensors", FEATURE)
parameters_of = field(f"{_CLASS}._module_parameters", FEATURE)
rebuild_buckets = find("torch.distributed.Reducer._rebuild_buckets", FEATURE)

find(f"{_CLASS}._pre_forward", FEATURE)
find(f"{_CLASS}._post_forward", FEATURE)


def uses_python_reducer(module: DistributedDataParallel) -> bool:
    """`torch.compile` traces this. Watching a module that needs none does no harm."""
    return getattr(module, "_use_python_reducer", False)


def wrap_ends_of_forward(wrap_start: Callable[[Any], Any], wrap_end: Callable[[Any], Any]) -> None:
    kind: Any = DistributedDataParallel
    kind._pre_forward = wrap_start(kind._pre_forward)
    kind._post_forward = wrap_end(kind._post_forward)
