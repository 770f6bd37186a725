"""Takes the gradients of leaves into the running pass's context, and finds the leaves whose `.grad` is read."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farcall.autograd._graph import ContextState, running

__all__ = ["add_gradient", "divert"]

_hooking = threading.Lock()


def divert(node: Any) -> bool:
    """Have a leaf's gradient go to the running pass, if there is one. The node may go on to serve other passes.

    Returns whether the program has hooks that run after the node, which may look for the gradient in `.grad`.
    """
    with _hooking:
        if (later_hooks := node.metadata.get("farcall")) is None:
            node.register_prehook(partial(_intercept, node.variable))
            # All of a node's hooks are in one dict, which only a handle leads to.
            handle = node.register_hook(_intercept)
            later_hooks = node.metadata["farcall"] = handle.hooks_dict_ref()
            handle.remove()
        return bool(later_hooks)


def _intercept(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
    share = running.share
    return (None,) if share is not None and share.accumulate(leaf, gradients[0]) else None


def add_gradient(state: ContextState, leaf: Tensor, gradient: Tensor) -> None:
    """Gradients that were handed out earlier do not change."""
    with state.lock:
        if (total := state.gradients.get(leaf)) is None:
            state.gradients[leaf] = _own_copy(gradient, leaf)
        else:
            state.gradients[leaf] = gradient + total if total.is_sparse else total + gradient


def _own_copy(gradient: Tensor, leaf: Tensor) -> Tensor:
    """A copy laid out as `.grad` would be, which fused optimizers rely on."""
    if gradient.layout == leaf.layout == torch.strided and not leaf.is_nested and gradient.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()
