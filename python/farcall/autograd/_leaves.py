"""Lends leaves their context's gradient as `.grad`, for the code that can only look there.

That is DistributedDataParallel's reducer, post-accumulate hooks, and optimizers. One of them has a leaf at a time.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from farcall._base.errors import RpcError

__all__ = ["claimed", "lent"]

# For each claimed leaf's id, the thread that has it.
_claims: dict[int, int] = {}
_released = threading.Condition()


def _forget_in_child() -> None:
    global _released
    _released = threading.Condition()
    _claims.clear()


os.register_at_fork(after_in_child=_forget_in_child)


@contextmanager
def claimed(leaves: Sequence[Tensor], timeout: float | None) -> Iterator[None]:
    """Wait until no other thread has any of `leaves`, and keep the others out."""
    me, ids = threading.get_ident(), set(map(id, leaves))
    with _released:
        if not _released.wait_for(lambda: all(_claims.get(leaf, me) == me for leaf in ids), timeout):
            raise RpcError(f"another backward pass or optimizer step has held these parameters for {timeout} seconds")
        ids.difference_update(_claims)
        _claims.update(dict.fromkeys(ids, me))
    try:
        yield
    finally:
        with _released:
            for leaf in ids:
                _claims.pop(leaf, None)
            _released.notify_all()


@contextmanager
def lent(leaves: Sequence[Tensor], gradients: dict[Tensor, Tensor], timeout: float | None) -> Iterator[None]:
    """Within the block each leaf's `.grad` is its entry in `gradients`, or None. What it becomes is put back there."""
    with claimed(leaves, timeout):
        own = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                leaf.grad = gradients.get(leaf)
            yield
            for leaf in leaves:
                if leaf.grad is None:
                    gradients.pop(leaf, None)
                else:
                    gradients[leaf] = leaf.grad
        finally:
            for leaf, gradient in zip(leaves, own, strict=True):
                leaf.grad = gradient
