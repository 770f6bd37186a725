"""Channels written in Python. A channel moves tensor memory between workers, for some pairs of device types."""

from farcall.channels._channel import ACCELERATOR, Channel
from farcall.channels._registry import register_channel
from farcall.channels._staged import StagedChannel as _StagedChannel

__all__ = ["ACCELERATOR", "Channel", "register_channel"]

register_channel(_StagedChannel())
