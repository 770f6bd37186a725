"""Calls inside a checkpoint that is not reentrant.

Made again during the pass, a call might give another result, as dropout would. So the checkpoints around it keep what
is saved from then on, and their recomputing stops before the call.
"""

from functools import partial

from torch import Tensor

from farcall._base.errors import RpcError
from farcall._torch.autograd import base_of_view, version_of
from farcall._torch.checkpoints import (
    innermost_saving_hooks,
    pop_saving_hooks,
    push_saving_hooks,
    stop_recomputing_early,
)

__all__ = ["end_checkpoints_here"]


def end_checkpoints_here() -> None:
    """Each checkpoint takes its hooks' replacement off the stack when it ends."""
    stack = []
    while (hooks := innermost_saving_hooks(False)) is not None:
        stack.append(hooks)
        pop_saving_hooks()
    for pack, unpack in reversed(stack):
        if stop_recomputing_early(pack):
            # torch tells a checkpoint's hook from a program's by its attributes.
            keep = partial(_keep)
            vars(keep).update(vars(pack))
            pack, unpack = keep, _take
        push_saving_hooks(pack, unpack)


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    """A checkpoint's function may change what its last steps have saved, so all but a parameter is copied."""
    base = tensor if (base := base_of_view(tensor)) is None else base
    kept = tensor.detach() if base.is_leaf and base.requires_grad else tensor.detach().clone()
    return kept, version_of(kept)


def _take(kept: tuple[Tensor, int]) -> Tensor:
    tensor, version = kept
    if version_of(tensor) != version:
        raise RpcError(
            f"a parameter of shape {list(tensor.shape)} that is needed for gradient computation has been modified by "
            "an inplace operation. Step it only after the backward pass"
        )
    return tensor
