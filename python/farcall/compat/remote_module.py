"""Stands in for `torch.distributed.nn.api.remote_module`."""

from torch import nn

from farcall.nn import RemoteModule

__all__ = ["RemoteModule"]

_RemoteModule = RemoteModule
# The attributes of a RemoteModule that has arrived, in order, but for its two forward functions.
_REMOTE_MODULE_PICKLED_ATTRIBUTES = (
    *vars(nn.Module()),
    "on",
    "device",
    "module_rref",
    "is_device_map_set",
    "is_scriptable",
)
