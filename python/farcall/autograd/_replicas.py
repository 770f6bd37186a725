"""DistributedDataParallel in a context.

Its reducer's hooks are in C++, where the graph does not show them, so its forward is watched instead. Each forward
arms the reducer for one backward pass.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors

from farcall import _current, _native
from farcall.autograd._graph import ContextState
from farcall.autograd._leaves import claimed

__all__ = ["arm", "replicas_of", "watch_data_parallel"]

# Every module that has run, and the context for which its reducer is armed.
_armed_for: "weakref.WeakKeyDictionary[DistributedDataParallel, int | None]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_data_parallel() -> None:
    forward = DistributedDataParallel.forward

    @functools.wraps(forward)
    def watched(self: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        _armed_for.setdefault(self, None)
        context = _native.current_context()
        if context is None or not torch.is_grad_enabled():
            if torch.is_grad_enabled():
                _armed_for[self] = None
            return forward(self, *args, **kwargs)
        state: ContextState = context.state
        # A forward resets the reducer, so it must not fall into another context's pass.
        with claimed(self._module_parameters, _current.native().timeout or None):
            sent = len(state.sent)
            output = forward(self, *args, **kwargs)
            searches = self.find_unused_parameters and not self.static_graph
            if searches and len(state.sent) != sent:
                raise RuntimeError(
                    "DistributedDataParallel with find_unused_parameters=True cannot see through a call, and would "
                    "take the parameters before it for unused. Turn that off, or wrap each side's layers separately"
                )
            if self.require_backward_grad_sync:
                _armed_for[self] = context.id
                state.unreduced[self] = list(_find_tensors(output)) if searches else []
        return output

    DistributedDataParallel.forward = watched  # type: ignore[assignment]


def replicas_of(leaves: set[Tensor]) -> list[DistributedDataParallel]:
    """The modules that have any of `leaves` among their parameters."""
    if not _armed_for:
        return []
    modules = (reference() for reference in _armed_for.keyrefs())
    return [module for module in modules if module is not None and not leaves.isdisjoint(module._module_parameters)]


def arm(module: DistributedDataParallel, context: _native.Context) -> None:
    """Before a pass: restore what this context's forward prepared, if another context has come between."""
    outputs = context.state.unreduced.pop(module, None)
    if outputs is not None and _armed_for[module] != context.id:
        # The reducer must do this once, between its first pass and its second.
        module.reducer._rebuild_buckets()
        module.reducer.prepare_for_backward(outputs)
    _armed_for[module] = None
