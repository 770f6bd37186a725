"""Stands in for `torch.distributed.rpc.functions`."""

from farcall.rpc.functions import async_execution, expose

__all__ = ["async_execution", "expose"]
