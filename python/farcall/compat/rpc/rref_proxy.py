"""Stands in for `torch.distributed.rpc.rref_proxy`."""

from farcall.rpc._rref import RRefProxy

__all__ = ["RRefProxy"]
