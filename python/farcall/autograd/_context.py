"""Contexts, and what programs do with them."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

import torch
from torch import Tensor

from farcall import _native
from farcall._base import this_worker
from farcall._base.cuda_streams import take_from_default_streams
from farcall._base.errors import RpcError
from farcall.autograd._partial import remember_what_was_sent
from farcall.autograd._patches import prepare

__all__ = ["backward", "close", "context", "entered", "find", "get_gradients", "is_available", "open_context"]

P = ParamSpec("P")


def is_available() -> bool:
    """Always true. Programs written for torch ask, since its distributed autograd can be compiled out."""
    return True


def find(context_id: int) -> _native.Context:
    # No context has a number that is out of range, and the error should say just that.
    if not 0 <= context_id < 1 << 64:
        raise RpcError(f"Could not find autograd context with id: {context_id}")
    return this_worker.native().context(context_id)


def open_context() -> _native.Context:
    if _native.current_context() is not None:
        raise RpcError(
            "Already have an autograd context id for this thread; contexts do not nest. The tasks of an event loop "
            "share its thread, so give each context a thread"
        )
    prepare()
    opened = this_worker.native().open_context()
    _native.set_current_context(opened)
    return opened


def close(opened: _native.Context, has_failed: bool = False) -> None:
    if (current := _native.current_context()) is None or current.id == opened.id:
        _native.set_current_context(None)
    try:
        remember_what_was_sent(opened, may_ask=not has_failed)
    finally:
        opened.release()


@contextmanager
def entered(context_id: int) -> Iterator[None]:
    """Have this thread's calls carry a context that exists already."""
    prepare()
    outer = _native.current_context()
    _native.set_current_context(find(context_id))
    try:
        yield
    finally:
        _native.set_current_context(outer)


class context:
    """`with context() as context_id:` records the calls that this thread makes in the block, and all that they make.

    The context holds the gradients of its backward passes, on each worker for the leaves there. It is released on all
    of them when the block ends.

    Args:
        autocast: Whether the function of each such call runs under its caller's `torch.autocast`.
    """

    _autocast = False

    def __init__(self, *, autocast: bool = False) -> None:
        self._autocast = autocast

    def __enter__(self) -> int:
        self._opened = open_context()
        if self._autocast:
            self._opened.state.carries_autocast = True
        return self._opened.id

    def __exit__(self, *exception: object) -> None:
        close(self._opened, has_failed=any(part is not None for part in exception))
        del self._opened


def _taking_torchs_keyword(function: Callable[P, None]) -> Callable[P, None]:
    """torch documents `context_id`, but takes only `contextId`."""

    @functools.wraps(function)
    def renaming(*args: P.args, **kwargs: P.kwargs) -> None:
        if "contextId" in kwargs:
            kwargs["context_id"] = kwargs.pop("contextId")
        function(*args, **kwargs)

    return renaming


@_taking_torchs_keyword
def backward(context_id: int, roots: Iterable[Tensor], retain_graph: bool = False) -> None:
    """Compute the gradients of the scalars `roots`, on every worker that they depend on, and wait for that.

    The gradients add up in the context, not in `.grad`: see `get_gradients`.

    Raises:
        RuntimeError: The pass failed on some worker, whose rank and error the message gives.
        WorkerLostError: A worker that it needed is gone.
    """
    listed = hasattr(roots, "__iter__") and not isinstance(roots, Tensor)
    roots = list(roots) if listed else []
    if not (listed and all(isinstance(root, Tensor) for root in roots) and hasattr(context_id, "__index__")):
        raise TypeError("backward(): incompatible function arguments. Give a context id and a list of tensors")
    found = find(context_id)
    if not roots:
        raise RpcError("No tensors provided for gradient computation")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise RpcError(f"requires_grad not set on root {index}")
        if root.numel() != 1:
            raise RpcError(
                f"root {index} is not a scalar, all roots need to be scalar: its shape is {list(root.shape)}"
            )
        if not root.is_floating_point():
            raise RpcError(f"root {index} is not a real number: its dtype is {root.dtype}")
        if root.grad_fn is None:
            raise RpcError(f"root {index} does not have a valid gradient function, since it is a leaf")
    found.state.has_led_a_pass = True
    found.backward(roots, bool(retain_graph))


def get_gradients(context_id: int) -> dict[torch.Tensor, torch.Tensor]:
    """The gradients that a context holds on this worker, by leaf. A leaf that got none is absent."""
    gradients = dict(find(context_id).state.gradients)
    take_from_default_streams(gradients)
    return gradients
