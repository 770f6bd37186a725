"""The Python channels of this process, in the form in which the native agent takes them."""

from farcall.channels._adapters import Adapter, PeerAdapter, PlainAdapter
from farcall.channels._channel import Channel
from farcall.channels._peer_channel import PeerChannel

__all__ = ["register_channel", "registered"]

_NATIVE = "basic"

_adapters: dict[str, Adapter] = {}


def register_channel(channel: Channel | PeerChannel) -> None:
    """Offer `channel` in every group that this process joins from now on. Call it before `init_rpc`, on each worker."""
    if not isinstance(channel, Channel | PeerChannel):
        raise TypeError(f"register_channel takes an instance of a subclass of Channel or PeerChannel, not {channel!r}")
    adapter = PeerAdapter(channel) if isinstance(channel, PeerChannel) else PlainAdapter(channel)
    if adapter.name == _NATIVE or _adapters.setdefault(adapter.name, adapter) is not adapter:
        raise ValueError(f"a channel named {adapter.name!r} is already registered")


def registered() -> list[Adapter]:
    return list(_adapters.values())
