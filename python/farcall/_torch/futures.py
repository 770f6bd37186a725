"""What waiting for torch's own futures needs."""

from farcall._torch.lookup import find

__all__ = ["collect_stock"]

collect_stock = find("torch._C._collect_all", "collecting futures that are all torch's")
