"""Local passes that name their inputs, as `torch.autograd.grad` does.

The engine leaves out each node that leads to none of them. A `Receive` never does, so it gets no chance to raise.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from farcall import _native
from farcall.autograd._graph import ContextState, ReceiveNode

__all__ = ["refuse_if_it_crosses"]


def _nodes_of(ends: Iterable[Any]) -> set[Any]:
    """`ends` are tensors or gradient edges."""
    edges = (get_gradient_edge(end) if isinstance(end, Tensor) and end.requires_grad else end for end in ends)
    return {edge.node for edge in edges if not isinstance(edge, Tensor)}


def _below(ends: Iterable[Any]) -> set[Any]:
    found = _nodes_of(ends)
    pending = list(found)
    while pending:
        following = {node for node, _ in pending.pop().next_functions if node is not None} - found
        found |= following
        pending += following
    return found


def refuse_if_it_crosses(context: _native.Context, outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
    """Raise if `outputs` use a call's result, and something that was sent before it came depends on `inputs`."""
    state: ContextState = context.state
    if not (state.sent and state.received):
        return
    origins = (node.origin for node in _below(outputs) if type(node) is ReceiveNode)
    newest = max((origin.message for origin in origins if origin.in_reply), default=None)
    earlier = [tokens for message, tokens in list(state.sent.items()) if newest and message < newest]
    if not _below(token for tokens in earlier for token in tokens).isdisjoint(_nodes_of(inputs)):
        raise RuntimeError(
            "this local backward pass would miss the part of its gradient that goes through another worker: its "
            "inputs were used in a call, and its outputs use a call's result. Use farcall.autograd.backward, or "
            "detach the result"
        )
