"""What sending tensors needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from farcall._torch.lookup import field, find, flag, method, optional

__all__ = [
    "IS_WITHOUT_TANGENTS",
    "from_dlpack",
    "is_transformed",
    "is_zero_tensor",
    "jagged_options",
    "make_subclass",
    "map_only",
    "negative_view",
    "open_shared_descriptor",
    "open_shared_file",
    "quantized_per_channel",
    "quantized_per_tensor",
    "share_by_descriptor",
    "share_by_file",
    "sparse_indices",
    "sparse_values",
    "storage_identity",
    "without_subclass_functions",
    "wrap_moves_to_shared_memory",
]

from_dlpack = optional("torch._C._from_dlpack", "receiving tensors at full speed", torch.from_dlpack)
is_zero_tensor = optional("torch.Tensor._is_zerotensor", "sending zeros that have no storage", lambda tensor: False)
is_transformed = optional(
    "torch._C._functorch.is_functorch_wrapped_tensor", "naming torch.func in errors", lambda tensor: False
)
negative_view = find("torch._neg_view", "sending negated views")
storage_identity = field("torch.UntypedStorage._cdata", "sending tensors of an accelerator")
map_only = find("torch.utils._pytree.tree_map_only", "RemoteModule on an accelerator")

_SUBCLASSES = "sending parameters, and tensors with a subclass or attributes"
make_subclass = find("torch.Tensor._make_subclass", _SUBCLASSES)
without_subclass_functions = find("torch._C.DisableTorchFunctionSubclass", _SUBCLASSES)

_SPARSE = "sending sparse tensors"
sparse_indices = method("torch.Tensor._indices", _SPARSE)
sparse_values = method("torch.Tensor._values", _SPARSE)

_QUANTIZED = "sending quantized tensors"
quantized_per_tensor = find("torch._make_per_tensor_quantized_tensor", _QUANTIZED)
quantized_per_channel = find("torch._make_per_channel_quantized_tensor", _QUANTIZED)

_SHARED = "SharedMemoryPickler"
share_by_file = method("torch.UntypedStorage._share_filename_cpu_", _SHARED)
share_by_descriptor = method("torch.UntypedStorage._share_fd_cpu_", _SHARED)
open_shared_file = find("torch.UntypedStorage._new_shared_filename_cpu", _SHARED)
open_shared_descriptor = find("torch.UntypedStorage._new_shared_fd_cpu", _SHARED)

# The level of forward-mode differentiation: -1 outside `dual_level`, and 0 within.
IS_WITHOUT_TANGENTS = flag(forward_ad, "_current_level", "sending tensors at full speed", default=False)

_JAGGED = {
    option: field(f"torch.nested._internal.nested_tensor.NestedTensor.{name}", "gradients of jagged tensors")
    for option, name in [
        ("jagged_dim", "_ragged_idx"),
        ("min_seqlen", "_maybe_min_seqlen"),
        ("max_seqlen", "_maybe_max_seqlen"),
    ]
}


def jagged_options(tensor: torch.Tensor) -> dict[str, Any]:
    """What `nested_tensor_from_jagged` needs besides the values, offsets and lengths."""
    return {option: read(tensor) for option, read in _JAGGED.items()}


def wrap_moves_to_shared_memory(wrap: Callable[[Callable[..., Any]], Any]) -> None:
    """Replace the methods through which `share_memory_()` and `torch.multiprocessing` move a storage."""
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        if move := optional(f"torch.UntypedStorage.{name}", "making share_memory_() wait for sends", None):
            setattr(torch.UntypedStorage, name, wrap(move))
