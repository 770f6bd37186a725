"""What a thread does as it makes a call within a context."""

from torch import Tensor

from farcall import _native
from farcall._base.errors import RpcError
from farcall._base.thread_state import Autocast
from farcall._torch.autograd import version_of
from farcall._torch.checkpoints import (
    innermost_saving_hooks,
    pop_saving_hooks,
    push_saving_hooks,
    stop_recomputing_early,
)
from farcall.autograd._carrying import autocast_to_carry

__all__ = ["before_request"]


def before_request(context: _native.Context) -> Autocast | None:
    """Gives what the request is to say of autocast."""
    if innermost_saving_hooks(False) is not None:
        _end_checkpoints_here()
    return autocast_to_carry(context)


def _end_checkpoints_here() -> None:
    """Have the checkpoints around a call keep what is saved from now on, so that recomputing stops before the call.

    Made again, it might give another result, as dropout would. Each checkpoint takes its hooks' replacement off the
    stack when it ends.
    """
    stack = []
    while (hooks := innermost_saving_hooks(False)) is not None:
        stack.append(hooks)
        pop_saving_hooks()
    for pack, unpack in reversed(stack):
        push_saving_hooks(*((_keep, _take) if stop_recomputing_early(pack) else (pack, unpack)))


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _take(kept: tuple[Tensor, int]) -> Tensor:
    tensor, version = kept
    if version_of(tensor) != version:
        raise RpcError(
            f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation has been modified by an "
            "inplace operation, after a call inside a checkpoint. Change a clone of it instead"
        )
    return tensor
