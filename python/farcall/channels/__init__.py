"""Channels written in Python. A channel moves tensor memory between workers, for some pairs of device types."""

from farcall.channels._channel import ACCELERATOR, Channel, wait_until
from farcall.channels._peer_channel import Pair, Parcel, PeerChannel, Receiver, Sender
from farcall.channels._registry import register_channel
from farcall.channels._staged import StagedChannel as _StagedChannel

__all__ = [
    "ACCELERATOR",
    "Channel",
    "Pair",
    "Parcel",
    "PeerChannel",
    "Receiver",
    "Sender",
    "register_channel",
    "wait_until",
]

register_channel(_StagedChannel())
