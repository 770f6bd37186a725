"""Local passes that name their inputs, as `torch.autograd.grad` does.

The engine leaves out each node that leads to none of them. A `Receive` never does, so it gets no chance to raise.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from farcall import _native
from farcall._base.errors import RpcError
from farcall._torch.autograd import LeafNode
from farcall.autograd._graph import ContextState, receive_node

__all__ = ["refuse_if_it_crosses"]

# A node and the number of one of its outputs, or a leaf and None. A leaf may have several nodes, or none.
End = tuple[Any, int | None]


def _end(node: Any, number: int) -> End:
    return (node.variable, None) if type(node) is LeafNode else (node, number)


def _end_of(given: Any) -> End:
    """`given` is a tensor or a gradient edge."""
    if not isinstance(given, Tensor):
        return _end(given.node, given.output_nr)
    return (given, None) if given.grad_fn is None else (given.grad_fn, given.output_nr)


def _walk(tensors: Iterable[Any], seen: set[End]) -> Iterator[End]:
    """What `tensors` are and depend on, but for what has been `seen`."""
    pending = list(map(_end_of, tensors))
    while pending:
        if (end := pending.pop()) not in seen:
            seen.add(end)
            yield end
            if end[1] is not None:
                pending += (_end(*edge) for edge in end[0].next_functions if edge[0] is not None)


def refuse_if_it_crosses(context: _native.Context, outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
    """Raise if `outputs` use a call's result, and something that was sent before it came depends on `inputs`."""
    state: ContextState = context.state
    if not state.received:
        return
    with state.lock:
        for message, tokens in sorted(state.sent.items()):
            if tokens and _end_of(tokens[-1]) not in state.walked:
                state.first_sent.update(dict.fromkeys(_walk(tokens, state.walked), message))
    oldest = min(filter(None, (state.first_sent.get(_end_of(given)) for given in inputs)), default=None)
    if oldest is None:
        return
    received = receive_node()
    for source, number in _walk(outputs, set()):
        origin = state.parameters.get(source) if number is None else type(source) is received and source.origin
        if origin and origin.in_reply and origin.message > oldest:
            raise RpcError(
                "this local backward pass would miss the part of its gradient that goes through another worker: its "
                "inputs were used in a call, and its outputs use a call's result. Use farcall.autograd.backward, or "
                "detach the result"
            )
