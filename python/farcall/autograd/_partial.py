"""Local passes that name their inputs, as `torch.autograd.grad` does.

The engine leaves out each node that leads to none of them. A `Receive` never does, so it gets no chance to raise.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from farcall import _native
from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall._torch.autograd import LeafNode
from farcall.autograd._graph import WITH_PARAMETERS, ContextState, Edge, Origin, receive_node

__all__ = ["refuse_if_it_crosses", "remember_what_was_sent"]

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


def refuse_if_it_crosses(outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
    """Raise if `outputs` use a received tensor that was made from one which this worker made from `inputs`."""
    wanted, seen = set(map(_end_of, inputs)), set[End]()
    sent = _sent_for(_walk(outputs, set()), wanted)
    while sent:
        below = list(_walk(sent, seen))
        if not wanted.isdisjoint(below):
            raise RpcError(
                "this local backward pass would miss the part of its gradient that goes through another worker: its "
                "inputs were used in a call, and its outputs use what came of that. Use farcall.autograd.backward "
                "within the call's context, or detach what was received"
            )
        sent = _sent_for(below, wanted)


def _sent_for(ends: Iterable[End], wanted: set[End]) -> list[Tensor]:
    """The tokens of what this worker sent for the received tensors among `ends`, where that may be of `wanted`."""
    tokens: list[Tensor] = []
    origins: dict[int, list[Origin]] = defaultdict(list)
    states = list(WITH_PARAMETERS)
    received = receive_node()
    for source, number in ends:
        if type(source) is received:
            tokens += source.made_from
            origins[source.origin.context_id].append(source.origin)
        elif number is None:
            for origin in filter(None, (state.parameters.get(source) for state in states)):
                origins[origin.context_id].append(origin)
    for context_id, found in origins.items() if this_worker.is_active() else ():
        if context := this_worker.native().witness(context_id, found[0].message):
            tokens += _trace(context, found, wanted)
    return tokens


def _trace(context: _native.Context, origins: list[Origin], wanted: set[End]) -> list[Tensor]:
    state: ContextState = context.state
    recalled = [context.recall(origin.message, origin.slot) for origin in origins]
    edges: list[Edge] = [edge for some in recalled for edge in some or ()]
    unknown = [(origin.message, origin.slot) for origin, some in zip(origins, recalled, strict=True) if some is None]
    # Other workers are asked only if their answer can matter.
    if unknown and not wanted.isdisjoint(_walk(_sent_before(state, max(unknown)), set())):
        edges += context.trace(unknown)
    return [state.sent[message][slot] for message, slot in edges]


def _sent_before(state: ContextState, received: Edge) -> list[Tensor]:
    return [token for message, tokens in dict(state.sent).items() if message < received[0] for token in tokens]


def remember_what_was_sent(context: _native.Context, may_ask: bool) -> None:
    """Called as a context ends, for the received tensors that outlive it. They hold what one process's would."""
    state: ContextState = context.state
    unknown = []
    for reference in state.receive_nodes:
        if (node := reference()) is None:
            continue
        edge = node.origin.message, node.origin.slot
        if (recalled := context.recall(*edge)) is not None:
            node.made_from = [state.sent[message][slot] for message, slot in recalled]
        elif may_ask and not state.has_led_a_pass:
            unknown.append((edge, node))
    edges = [edge for edge, _ in unknown]
    if edges and _sent_before(state, max(edges)):
        with suppress(RpcError):  # A worker on the way is gone.
            traced = context.trace(edges)
            for edge, node in unknown:
                node.made_from = [state.sent[message][slot] for message, slot in traced if message < edge[0]]
