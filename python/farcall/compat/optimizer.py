"""Stands in for `torch.distributed.optim.optimizer`."""

from farcall.optim import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
