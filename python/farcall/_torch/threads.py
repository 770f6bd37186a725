"""What cleaning a thread's state between two calls needs."""

from farcall._torch.lookup import find, optional

__all__ = [
    "count_dispatch_modes",
    "count_function_modes",
    "is_any_autocast_enabled",
    "pop_dispatch_mode",
    "pop_function_mode",
    "push_dispatch_mode",
    "push_function_mode",
]

is_any_autocast_enabled = optional("torch._C._is_any_autocast_enabled", "ending autocast that a call left on", bool)

_MODES = "ending the modes that a call left on"
count_function_modes = optional("torch._C._len_torch_function_stack", _MODES, int)
count_dispatch_modes = optional("torch._C._len_torch_dispatch_stack", _MODES, int)
push_function_mode = find("torch._C._push_on_torch_function_stack", _MODES)
pop_function_mode = find("torch._C._pop_torch_function_stack", _MODES)
push_dispatch_mode = find("torch._C._push_on_torch_dispatch_stack", _MODES)
pop_dispatch_mode = find("torch._C._pop_torch_dispatch_stack", _MODES)
