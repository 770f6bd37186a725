"""Optimizing parameters that live on several workers."""

from farcall.optim._optimizer import DistributedOptimizer
from farcall.optim._scaler import GradScaler

__all__ = ["DistributedOptimizer", "GradScaler"]

# Pickles name a class by this.
DistributedOptimizer.__module__ = GradScaler.__module__ = __name__
