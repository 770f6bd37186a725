"""What distributed autograd needs. No context is entered unless all of it is there."""

from collections.abc import Callable
from typing import Any

import torch

from farcall._torch.lookup import Missing, field, find, method

__all__ = [
    "FEATURE",
    "LeafNode",
    "PythonNode",
    "base_of_view",
    "current_graph_task",
    "engine",
    "is_multithreading_enabled",
    "link_without_gil",
    "node_class",
    "post_accumulate_hooks",
    "sequence_number",
    "set_multithreading_enabled",
    "set_sequence_number",
    "tensor_hooks",
    "version_of",
    "wrap_engine_entry",
]

FEATURE = "distributed autograd"

engine = find("torch.autograd.Variable._execution_engine", FEATURE)
current_graph_task = find("torch._C._current_graph_task_id", FEATURE)
is_multithreading_enabled = find("torch._C._is_multithreading_enabled", FEATURE)
set_multithreading_enabled = find("torch._C._set_multithreading_enabled", FEATURE)
post_accumulate_hooks = field("torch.Tensor._post_accumulate_grad_hooks", FEATURE)

LeafNode = find("torch._C._functions.AccumulateGrad", FEATURE)
sequence_number = method("torch._C._functions.AccumulateGrad._sequence_nr", FEATURE)
find("torch._C._functions.AccumulateGrad._set_sequence_nr", FEATURE)
# The class of the nodes that an autograd `Function` makes.
node_class = field("torch.autograd.Function._backward_cls", FEATURE)

# The base of those classes.
PythonNode = find("torch.autograd.function.BackwardCFunction", FEATURE)
tensor_hooks = field("torch.Tensor._backward_hooks", FEATURE)
version_of = field("torch.Tensor._version", FEATURE)
base_of_view = field("torch.Tensor._base", FEATURE)

_DelayedError = find("torch._C._functions.DelayedError", FEATURE)
# Gives a tensor that shares its argument's memory, and whose node follows the argument's. That node must never run.
link_without_gil = _DelayedError if isinstance(_DelayedError, Missing) else _DelayedError("farcall's link has run", 1)

find("torch.autograd._engine_run_backward", FEATURE)


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def wrap_engine_entry(wrap: Callable[[Callable[..., Any]], Any]) -> None:
    """Replace the function through which `torch.autograd.backward` and `torch.autograd.grad` start a pass."""
    torch.autograd._engine_run_backward = wrap(torch.autograd._engine_run_backward)
