"""What showing calls in `torch.profiler` needs."""

import torch

from farcall._torch.lookup import find, flag

__all__ = ["IS_RUNNING", "Range"]

_FEATURE = "showing calls in torch.profiler"

IS_RUNNING = flag(torch.autograd.profiler, "_is_profiler_enabled", _FEATURE, default=False)
Range = find("torch._C._profiler._RecordFunctionFast", _FEATURE)
