"""One worker's share of a backward pass: it walks torch's graph, and then runs torch's engine over it once.

The engine runs on one thread, and waits for each sent message's gradients at a gate. No two workers can wait for each
other as long as three things hold, and dropping any of them deadlocks:

1. Gates open newest message first, so each is chained to the one before it.
2. A gate has sequence number 0, so the engine turns to it only when it has nothing else to do.
3. No other node has that number.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from farcall import _native
from farcall.autograd._graph import ContextState, Origin, Receive, Stamp, running, token
from farcall.autograd._leaves import lent, needs_lending

__all__ = ["Share"]

Edge = tuple[Stamp, int]

_Leaf: Any = torch._C._functions.AccumulateGrad
_ReceiveNode: Any = Receive._backward_cls
_hooking = threading.Lock()

_UNDISCOVERED = (
    "a tensor from another worker is used inside a reentrant checkpoint, or a call is made there, where the backward "
    "pass cannot find it in time. Pass use_reentrant=False to checkpoint"
)


class _Gate(Function):
    @staticmethod
    def forward(ctx: Any, message: Stamp, *tokens: Tensor) -> Tensor:
        ctx.message, ctx.count = message, len(tokens)
        return token()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        assert running.share is not None
        running.share.take_in(ctx.message)
        return (None,) + gradients * ctx.count


class Share:
    """The native module calls `walk` as often as discovery comes here, and then `run`."""

    def __init__(self, routing: _native.Pass, roots: list[Tensor]) -> None:
        self._routing, self._roots = routing, roots
        self._context = routing.context
        self._state: ContextState = self._context.state
        self._seen: set[Node] = set()
        self._leaves: set[Tensor] = set()
        self._lent: set[Tensor] = set()
        self._tokens: dict[Stamp, list[Tensor]] = {}
        # For each received message, the slots that are still owed and the gradients of the others.
        self._returning: dict[Stamp, tuple[set[int], dict[int, Tensor | None]]] = {}
        self.arrived: dict[Edge, Tensor | None] = {}

    def walk(self, edges: list[Edge]) -> list[Edge]:
        """Walk on from tensors that this worker sent, or from the roots. Returns the received ones that it reaches."""
        starts = [] if edges else list(self._roots)
        for message, slot in edges:
            starts.append(self._state.sent[message][slot])
            self._tokens.setdefault(message, []).append(starts[-1])
        origins, leaves = self._explore(starts, self._seen)
        self._leaves.update(leaves)
        for origin in origins:
            if origin.context_id != self._context.id:
                raise RuntimeError(
                    f"the graph holds a tensor that came from another worker in the context {origin.context_id}, and a "
                    f"pass in {self._context.id} cannot follow it there. Detach tensors that outlive their context"
                )
        return [(origin.message, origin.slot) for origin in origins]

    def _explore(
        self, starts: Iterable[Tensor], seen: set[Node], skip: Iterable[object] = ()
    ) -> tuple[list[Origin], list[Tensor]]:
        """Prepare the nodes below `starts`. Returns where the received tensors there came from, and the leaves."""
        origins: list[Origin] = []
        leaves: list[Tensor] = []
        skipped = set(map(id, skip))
        nodes: list[Any] = [start.grad_fn for start in starts]
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is _Leaf:
                if id(leaf := node.variable) not in skipped:
                    _divert(node)
                    leaves.append(leaf)
                    if origin := self._state.parameters.get(leaf):
                        origins.append(origin)
                continue
            if node._sequence_nr() == 0:
                node._set_sequence_nr(1)
            if type(node) is _ReceiveNode:
                origins.append(node.origin)
                continue
            if (recompute := getattr(node, "run_function", None)) and getattr(
                recompute, "func", None
            ) is not _recompute:
                node.run_function = partial(_recompute, recompute)
            nodes += [following for following, _ in node.next_functions]
        return origins, leaves

    def explore_recomputed(self, outputs: list[Tensor], inputs: tuple[object, ...]) -> None:
        origins, leaves = self._explore(outputs, set(), skip=inputs)
        if origins:
            raise RuntimeError(_UNDISCOVERED)
        if not self._lent.issuperset(needs_lending(set(leaves))):
            raise RuntimeError(
                "parameters of DistributedDataParallel, or with post-accumulate hooks, are used only inside a reentrant "
                "checkpoint, where the backward pass cannot find them in time. Pass use_reentrant=False to checkpoint"
            )

    def run(self, gates: list[Stamp], retain_graph: bool) -> None:
        last: list[Tensor] = []
        with torch.enable_grad():
            for message in reversed(gates):
                last = [_Gate.apply(message, *last, *self._tokens[message])]
                last[0].grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]
        lending = needs_lending(self._leaves)
        self._lent = set(lending)
        outer = running.share, _native.current_context()
        with lent(lending, self._state.gradients, self._routing.timeout) if lending else nullcontext():
            running.share = self
            _native.set_current_context(self._context)
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    torch.autograd.backward(self._roots + last, retain_graph=retain_graph)
            finally:
                running.share = outer[0]
                _native.set_current_context(outer[1])
            for leaf in lending:
                # The reducer's gradients may be views of buckets that it fills again in the next pass.
                if leaf.grad is not None:
                    self._state.gradients[leaf] = leaf.grad.clone()
                else:
                    self._state.gradients.pop(leaf, None)

    def take_in(self, message: Stamp) -> None:
        for slot, gradient in self._routing.receive(message).items():
            self.arrived[message, slot] = gradient

    def give_back(self, origin: Origin, gradient: Tensor | None) -> None:
        if origin.message not in self._returning:
            self._returning[origin.message] = set(self._routing.owed(origin.message)), {}
        owed, gradients = self._returning[origin.message]
        if origin.slot not in owed:
            raise RuntimeError(_UNDISCOVERED)
        owed.remove(origin.slot)
        gradients[origin.slot] = gradient
        if not owed:
            self._routing.send(origin.message, origin.in_reply, gradients)
            gradients.clear()

    def accumulate(self, leaf: Tensor, gradient: Tensor | None) -> bool:
        """Returns whether the gradient has been dealt with, rather than left for `.grad`."""
        if origin := self._state.parameters.get(leaf):
            self.give_back(origin, gradient)
        if leaf in self._lent:
            return False
        if gradient is not None:
            with self._state.lock:
                if (total := self._state.gradients.get(leaf)) is None:
                    self._state.gradients[leaf] = _own_copy(gradient, leaf)
                else:
                    self._state.gradients[leaf] = gradient + total if total.is_sparse else total + gradient
        return True


def _own_copy(gradient: Tensor, leaf: Tensor) -> Tensor:
    """A copy laid out as `.grad` would be, which fused optimizers rely on."""
    if gradient.layout == leaf.layout == torch.strided and not leaf.is_nested:
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


def _divert(node: Any) -> None:
    """Have a leaf's gradient go to the running pass, if there is one. The node may outlive this pass and serve others."""
    with _hooking:
        if "farcall" not in (metadata := node.metadata):
            metadata["farcall"] = True
            node.register_prehook(partial(_intercept, node.variable))


def _intercept(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
    share = running.share
    return (None,) if share is not None and share.accumulate(leaf, gradients[0]) else None


def _recompute(function: Callable[..., Any], *inputs: object) -> Any:
    """Stands in for a reentrant checkpoint's function, whose leaves appear only when it runs again."""
    outputs = function(*inputs)
    if running.share is not None:
        listed = outputs if isinstance(outputs, tuple | list) else [outputs]
        running.share.explore_recomputed([output for output in listed if isinstance(output, Tensor)], inputs)
    return outputs
