"""DistributedDataParallel in a context.

Its reducer's hooks are in C++, where the graph does not show them, so its forward is watched instead. Each forward
arms the reducer for one backward pass.
"""

import functools
import weakref
from collections.abc import Callable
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
    """`replicate` runs only the two ends of a forward, and a subclass may run neither."""
    kind: Any = DistributedDataParallel
    kind.forward = _watched(kind.forward, begins=False, ends=False)
    kind._pre_forward = _watched(kind._pre_forward, begins=True, ends=False)
    kind._post_forward = _watched(kind._post_forward, begins=False, ends=True)
    call, watched_call = kind.__call__, _watched(kind.__call__, begins=True, ends=True)

    @functools.wraps(call)
    def either(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        return (call if type(module).forward is kind.forward else watched_call)(module, *args, **kwargs)

    kind.__call__ = either


def _watched(method: Callable[..., Any], begins: bool, ends: bool) -> Callable[..., Any]:
    def watched(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return method(module, *args, **kwargs)
        context = _native.current_context()
        if context is None:
            _armed_for[module] = None
            return method(module, *args, **kwargs)
        # A forward resets the reducer, so it must not fall into another context's pass.
        with claimed(module._module_parameters, _current.native().timeout or None):
            if begins:
                _armed_for.setdefault(module, None)
                context.state.sent_before[module] = len(context.state.sent)
            elif ends and hasattr(module, "reducer"):
                # Under `replicate` the module's first pass may have run since this forward began.
                module.reducer._rebuild_buckets()
            output = method(module, *args, **kwargs)
            if ends:
                _note_forward(module, context, output)
        return output

    # `torch.compile` would warn of each native call in there. It must be able to trace through the Python reducer,
    # which has post-accumulate hooks and needs no watching.
    uncompiled = torch._disable_dynamo(watched, recursive=False)

    @functools.wraps(method)
    def entry(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        return (method if module._use_python_reducer else uncompiled)(module, *args, **kwargs)

    return entry


def _note_forward(module: DistributedDataParallel, context: _native.Context, output: object) -> None:
    state: ContextState = context.state
    searches = module.find_unused_parameters and not module.static_graph
    if searches and len(state.sent) != state.sent_before.get(module, 0):
        raise RuntimeError(
            "DistributedDataParallel with find_unused_parameters=True cannot see through a call, and would "
            "take the parameters before it for unused. Turn that off, or wrap each side's layers separately"
        )
    if module.require_backward_grad_sync:
        _armed_for[module] = context.id
        state.unreduced[module] = list(_find_tensors(output)) if searches else []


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
