"""DistributedDataParallel in a context.

Its reducer's hooks are in C++, where the graph does not show them, so its forward is watched instead. Each forward
arms the reducer for one backward pass.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from farcall import _native
from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall._torch import data_parallel as private
from farcall._torch.data_parallel import parameters_of
from farcall._torch.lookup import MISSING, require
from farcall.autograd._graph import ContextState
from farcall.autograd._leaves import claimed

__all__ = ["arm", "replicas_of", "watch_data_parallel"]

# Every module that may have run, and the context for which its reducer is armed.
_armed_for: "weakref.WeakKeyDictionary[DistributedDataParallel, int | None]" = weakref.WeakKeyDictionary()


def watch_data_parallel() -> None:
    """`replicate` runs only the two ends of a forward, and a subclass may run neither."""
    kind: Any = DistributedDataParallel
    if private.FEATURE in MISSING:
        kind.__call__ = _refused_in_contexts(kind.__call__)
        return
    kind.forward = _watched(kind.forward, begins=False, ends=False)
    private.wrap_ends_of_forward(
        functools.partial(_watched, begins=True, ends=False), functools.partial(_watched, begins=False, ends=True)
    )
    call, watched_call = kind.__call__, _watched(kind.__call__, begins=True, ends=True)

    @functools.wraps(call)
    def either(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        return (call if type(module).forward is kind.forward else watched_call)(module, *args, **kwargs)

    kind.__call__ = either
    # A forward that ran before now may yet lead to a pass in a context.
    for holder in gc.get_referrers(*_family(kind)):
        if issubclass(type(holder), kind) and "reducer" in vars(holder):
            _armed_for.setdefault(holder, None)


def _family(kind: Any) -> list[type]:
    return [kind, *(member for subclass in kind.__subclasses__() for member in _family(subclass))]


def _refused_in_contexts(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def checked(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if _native.current_context() is not None:
            require(private.FEATURE)
        return call(module, *args, **kwargs)

    return checked


def _watched(method: Callable[..., Any], begins: bool, ends: bool) -> Callable[..., Any]:
    def watched(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return method(module, *args, **kwargs)
        context = _native.current_context()
        if context is None:
            _armed_for[module] = None
            return method(module, *args, **kwargs)
        # A forward resets the reducer, so it must not fall into another context's pass.
        with claimed(parameters_of(module), this_worker.native().timeout or None):
            if begins:
                _armed_for.setdefault(module, None)
                context.state.sent_before[module] = len(context.state.sent)
            elif ends and hasattr(module, "reducer"):
                # Under `replicate` the module's first pass may have run since this forward began.
                private.rebuild_buckets(module.reducer)
            output = method(module, *args, **kwargs)
            if ends:
                _note_forward(module, context, output)
        return output

    # `torch.compile` would warn of each native call in there. It must be able to trace through the Python reducer,
    # which has post-accumulate hooks and needs no watching.
    uncompiled = private.disable_dynamo(watched, recursive=False)

    @functools.wraps(method)
    def entry(module: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        return (method if private.uses_python_reducer(module) else uncompiled)(module, *args, **kwargs)

    return entry


def _note_forward(module: DistributedDataParallel, context: _native.Context, output: object) -> None:
    state: ContextState = context.state
    searches = module.find_unused_parameters and not module.static_graph
    if searches and len(state.sent) != state.sent_before.get(module, 0):
        raise RpcError(
            "DistributedDataParallel with find_unused_parameters=True cannot see through a call, and would "
            "take the parameters before it for unused. Turn that off, or wrap each side's layers separately"
        )
    if module.require_backward_grad_sync:
        _armed_for[module] = context.id
        state.unreduced[module] = list(private.find_tensors(output)) if searches else []


def replicas_of(leaves: set[Tensor]) -> list[DistributedDataParallel]:
    """The modules that have any of `leaves` among their parameters."""
    if not _armed_for:
        return []
    modules = (reference() for reference in _armed_for.keyrefs())
    return [module for module in modules if module is not None and not leaves.isdisjoint(parameters_of(module))]


def arm(module: DistributedDataParallel, context: _native.Context) -> None:
    """Before a pass: restore what this context's forward prepared, if another context has come between."""
    outputs = context.state.unreduced.pop(module, None)
    if outputs is not None and _armed_for[module] != context.id:
        # The reducer must do this once, between its first pass and its second.
        private.rebuild_buckets(module.reducer)
        module.reducer.prepare_for_backward(outputs)
    _armed_for[module] = None
