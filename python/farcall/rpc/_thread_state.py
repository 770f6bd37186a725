"""The state that torch keeps for each thread, which one call must not leave to the next."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from farcall import _native, _streams

__all__ = ["PROBES", "clean", "set_aside"]

# Each is true if a function has left something behind in its thread. The native module asks after every call.
PROBES = (
    torch._C._is_any_autocast_enabled,
    torch._C._len_torch_function_stack,
    torch._C._len_torch_dispatch_stack,
)

_AUTOCAST_DTYPES = {"cpu": torch.bfloat16}


def clean() -> None:
    if torch._C._len_torch_function_stack():
        torch.set_default_device(None)
    in_inference = torch.is_inference_mode_enabled()
    restore = set_aside()
    if in_inference:
        # Inference mode can be left only through a guard, which brings it back when it is dropped.
        _native.leak(restore)


def set_aside() -> Callable[[], None]:
    """Clean this thread's state, and return a function that puts it back."""
    undo = ExitStack()
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
    while torch._C._len_torch_function_stack():
        undo.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
    while torch._C._len_torch_dispatch_stack():
        undo.callback(torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack(None))
    if torch._C._is_any_autocast_enabled():
        _set_aside_autocast(undo)
    if torch.is_inference_mode_enabled():
        undo.enter_context(torch.inference_mode(False))
    if _streams.has_strayed():
        undo.callback(_streams.carry())
        _streams.return_to_defaults()
    torch.set_grad_enabled(True)
    return undo.close


def _set_aside_autocast(undo: ExitStack) -> None:
    accelerator = torch.accelerator.current_accelerator()
    for kind in {"cpu", "cuda", accelerator.type if accelerator else "cpu"}:
        if torch.is_autocast_enabled(kind):
            undo.callback(torch.set_autocast_enabled, kind, True)
            undo.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_enabled(kind, False)
            torch.set_autocast_dtype(kind, _AUTOCAST_DTYPES.get(kind, torch.float16))
    # While the depth is above zero, later blocks would reuse casts of weights that have changed since.
    torch.autocast_increment_nesting()
    while torch.autocast_decrement_nesting() > 0:
        undo.callback(torch.autocast_increment_nesting)
    torch.clear_autocast_cache()
