"""Stands in for `torch.distributed.rpc.rref_proxy`."""

from farcall._calling.references import RRefProxy

__all__ = ["RRefProxy"]
