"""Tells the checks of devices and device maps, which are in `farcall-proto`, what hardware torch finds."""

import torch

from farcall import _native

__all__ = ["check_device_maps", "present_devices"]

# Seconds that a worker may take to say what it has. A map that stays unchecked fails when it is first used.
_ANSWER_TIMEOUT = 10.0


def present_devices() -> list[str]:
    """The CPU, and each accelerator of this process."""
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count()
    return ["cpu", *(f"{accelerator.type}:{index}" for index in range(count) if accelerator)]


def check_device_maps(core: _native.Agent, own_name: str) -> None:
    """Raise for the first fault in a map: any worker's in a group of fixed size, else one from or to this worker."""

    def present_on(name: str) -> list[str]:
        if name == own_name:
            return present_devices()
        try:
            return list(core.call(name, present_devices, (), None, _ANSWER_TIMEOUT))
        except RuntimeError:
            return []

    _native.check_device_maps(core, present_on)
