"""Lends leaves their context's gradient as `.grad`, for the code that can only look there.

That is DistributedDataParallel's reducer, post-accumulate hooks, and optimizers. A leaf is lent to one of them at a time.
"""

import functools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from farcall import _native

__all__ = ["claimed", "lent", "needs_lending", "watch_data_parallel"]

_replicated: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_claims: set[int] = set()
_released = threading.Condition()


def _forget_in_child() -> None:
    global _released
    _released = threading.Condition()
    _claims.clear()


os.register_at_fork(after_in_child=_forget_in_child)


@functools.cache
def watch_data_parallel() -> None:
    """Note each DistributedDataParallel module that runs. Its hooks are in C++, where the graph does not show them."""
    run = DistributedDataParallel._run_ddp_forward

    @functools.wraps(run)
    def watched(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        _replicated.add(self)
        context = _native.current_context() if self.find_unused_parameters else None
        sent = len(context.state.sent) if context else 0
        output = run(self, *args, **kwargs)
        if context and len(context.state.sent) != sent:
            raise RuntimeError(
                "DistributedDataParallel with find_unused_parameters=True cannot see through a call, and would take "
                "the parameters before it for unused. Turn that off, or wrap the layers on each side separately"
            )
        return output

    DistributedDataParallel._run_ddp_forward = watched  # type: ignore[method-assign]


def needs_lending(leaves: set[Tensor]) -> list[Tensor]:
    """The leaves that a pass which reaches `leaves` must accumulate in `.grad`."""
    needing = {leaf for leaf in leaves if leaf._post_accumulate_grad_hooks}
    for module in list(_replicated):
        # The reducer may write the gradient of any of its parameters, used here or not.
        if not leaves.isdisjoint(parameters := set(module._module_parameters)):
            needing |= parameters
    return list(needing)


@contextmanager
def claimed(leaves: Sequence[Tensor], timeout: float | None) -> Iterator[None]:
    """Wait until nothing else has any of `leaves`, and keep others out."""
    ids = set(map(id, leaves))
    with _released:
        if not _released.wait_for(lambda: _claims.isdisjoint(ids), timeout):
            raise RuntimeError(
                f"another backward pass or optimizer step has held these parameters for {timeout} seconds"
            )
        _claims.update(ids)
    try:
        yield
    finally:
        with _released:
            _claims.difference_update(ids)
            _released.notify_all()


@contextmanager
def lent(leaves: Sequence[Tensor], gradients: Mapping[Tensor, Tensor], timeout: float | None) -> Iterator[None]:
    """Within the block each leaf's `.grad` is a copy of its entry in `gradients`, or None."""
    with claimed(leaves, timeout):
        own = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:
                gradient = gradients.get(leaf)
                leaf.grad = None if gradient is None else gradient.clone()
            yield
        finally:
            for leaf, gradient in zip(leaves, own, strict=True):
                leaf.grad = gradient
