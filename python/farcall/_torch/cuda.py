"""What keeping CUDA's streams in order needs. A torch that was built without CUDA lacks some, and needs none."""

import torch

from farcall._torch.lookup import find, flag

__all__ = ["HAS_STARTED", "current_device", "current_raw_stream", "device_count", "exchange_device"]

_FEATURE = "CUDA tensors"

HAS_STARTED = flag(torch.cuda, "_initialized", "calls at full speed without CUDA", default=True)
current_raw_stream = find("torch._C._cuda_getCurrentRawStream", _FEATURE)
current_device = find("torch._C._cuda_getDevice", _FEATURE)
device_count = find("torch._C._cuda_getDeviceCount", _FEATURE)
# Unlike `set_device`, this does not start CUDA on a GPU that the program has never used.
exchange_device = find("torch.cuda._maybe_exchange_device", _FEATURE)
