"""What calls inside a checkpoint need."""

import inspect
from typing import Any

from farcall._torch.autograd import FEATURE
from farcall._torch.lookup import find

__all__ = ["innermost_saving_hooks", "pop_saving_hooks", "push_saving_hooks", "stop_recomputing_early"]

innermost_saving_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks", FEATURE)
push_saving_hooks = find("torch._C._autograd._push_saved_tensors_default_hooks", FEATURE)
pop_saving_hooks = find("torch._C._autograd._pop_saved_tensors_default_hooks", FEATURE)
find("torch.utils.checkpoint._checkpoint_hook", FEATURE)


def stop_recomputing_early(pack: Any) -> bool:
    """If `pack` is a checkpoint's hook, have that recompute no more than it has been given, and return true."""
    if not getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        return False
    inspect.getclosurevars(pack).nonlocals["frame"].early_stop = True
    return True
