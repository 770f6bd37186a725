"""Records what a message sends, and finds what that was made from."""

from typing import Any

from torch import Tensor

from farcall import _native
from farcall._torch.autograd import LeafNode
from farcall.autograd._graph import ContextState, Edge, Origin, Stamp, add_node, receive_node, send

__all__ = ["Recorder"]

# A reply tells of no more sources than this for one tensor. The pass then asks.
_MOST_SOURCES = 64
_NO_SOURCES: frozenset[Edge] = frozenset()


class Recorder:
    """Records the tensors of one message that need a gradient."""

    def __init__(self, context: _native.Context, in_reply: bool) -> None:
        self._context_id, self._message, self._in_reply = context.id, context.stamp(), in_reply
        self._state: ContextState = context.state
        self._tokens: list[Tensor] = []
        self._state.sent[self._message] = self._tokens

    def __call__(self, tensor: Tensor) -> Origin:
        return Origin._make(self.record_all([tensor]))

    def record_all(self, tensors: list[Tensor]) -> tuple[int, Stamp, int, bool]:
        """Returns the fields of the first tensor's `Origin`. The others take the next slots."""
        first = len(self._tokens)
        for slot, tensor in enumerate(tensors, first):
            self._tokens.append(add_node(send, tensor, (self._message, slot)))
        return self._context_id, self._message, first, self._in_reply

    def extent(self) -> tuple[Stamp, int]:
        """The message, and how many slots it has."""
        return self._message, len(self._tokens)

    def sources(self, message: Stamp, slot: int) -> list[Edge] | None:
        """The received tensors that one which this worker sent was made from. None leaves that to the pass."""
        if not self._state.received:
            return []
        tokens = self._state.sent.get(message, ())
        if slot >= len(tokens):
            return None
        found = self._sources_below(tokens[slot].grad_fn.next_functions[0][0])  # type: ignore[union-attr]
        return None if found is None else list(found)

    def _sources_below(self, top: Any) -> frozenset[Edge] | None:
        known, received = self._state.sources, receive_node()
        # Each node comes twice: first alone, and after those below it, with them.
        stack: list[tuple[Any, list[Any] | None]] = [(top, None)]
        while stack:
            node, below = stack.pop()
            if below is not None:
                known[node] = known[below[0]] if len(below) == 1 else _union([known[other] for other in below])
            elif node in known:
                continue
            elif node is None or type(node) is LeafNode:
                known[node] = self._as_sources(node and self._state.parameters.get(node.variable))
            elif type(node) is received:
                known[node] = self._as_sources(node.origin)
            else:
                below = [following for following, _ in node.next_functions]
                stack.append((node, below))
                stack += [(following, None) for following in below]
        return known[top]

    def _as_sources(self, origin: Origin | None) -> frozenset[Edge] | None:
        if origin is None:
            return _NO_SOURCES
        return frozenset([(origin.message, origin.slot)]) if origin.context_id == self._context_id else None


def _union(parts: list[Any]) -> frozenset[Edge] | None:
    whole = _NO_SOURCES
    for part in parts:
        if part is None:
            return None
        if part and part is not whole:
            whole = whole | part if whole else part
    return whole if len(whole) <= _MOST_SOURCES else None
