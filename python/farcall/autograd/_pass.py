"""One worker's share of a backward pass: it walks torch's graph, and then runs torch's engine over it once.

The engine runs on one thread, and waits for each sent message's gradients at a gate. No two workers can wait for each
other as long as three things hold, and dropping any of them deadlocks:

1. Gates open newest message first, so each is chained to the one before it.
2. The engine takes the ready node with the highest sequence number. A gate has 0, so it comes last.
3. A `Send` has 1, and every other node more.

A share with only one such message needs no gate: its `Send` nodes come last, and the first of them waits.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from farcall import _native
from farcall._base.errors import RpcError
from farcall._base.streams import Made, hand_to_default_streams
from farcall._torch import autograd as private
from farcall._torch.autograd import LeafNode, sequence_number, set_sequence_number
from farcall._torch.data_parallel import parameters_of
from farcall.autograd._graph import ContextState, Origin, Stamp, add_node, receive_node, running, token
from farcall.autograd._leaves import lent
from farcall.autograd._patches import prepare
from farcall.autograd._reentry import watch_checkpoint
from farcall.autograd._replicas import arm, replicas_of

__all__ = ["Share"]

Edge = tuple[Stamp, int]

_hooking = threading.Lock()
_GATE_NUMBER, _SEND_NUMBER, _LEAST_OTHER_NUMBER = range(3)
# The gradient of a token, which nothing reads.
_SEED = token()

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
        return None, *gradients * ctx.count


class Share:
    """The native module calls `walk` as often as discovery comes here, and then `run`."""

    def __init__(self, routing: _native.Pass, roots: list[Tensor]) -> None:
        prepare()
        self._routing, self._roots = routing, roots
        self._context = routing.context
        self._state: ContextState = self._context.state
        self._seen: set[Node] = set()
        self._leaves: set[Tensor] = set()
        self._lent: set[Tensor] = set()
        self._loan: ExitStack | None = None
        self._replicated = False
        self._tokens: dict[Stamp, list[Tensor]] = {}
        # For each received message, the slots that are still owed and the gradients of the others.
        self._returning: dict[Stamp, tuple[set[int], dict[int, Tensor | None]]] = {}
        # Those of the gradients that wait there and lie on a GPU. The engine gives each on its own node's stream.
        self._made: dict[Stamp, list[tuple[Made, Tensor]]] = {}
        self._arrived: dict[Stamp, dict[int, Tensor | None]] = {}

    def walk(self, edges: list[Edge]) -> list[Edge]:
        """Walk on from tensors that this worker sent, or from the roots. Returns the received ones that it reaches."""
        starts: list[Any] = [] if edges else [root.grad_fn for root in self._roots]
        for message, slot in edges:
            sent = self._state.sent[message][slot]
            self._tokens.setdefault(message, []).append(sent)
            send: Any = sent.grad_fn
            set_sequence_number(send, _SEND_NUMBER)
            starts.append(send.next_functions[0][0])
        origins, leaves = self._explore(starts, self._seen)
        self._leaves.update(leaves)
        for origin in origins:
            if origin.context_id != self._context.id:
                raise RpcError(
                    f"the graph holds a tensor that came from another worker in the context {origin.context_id}, and a "
                    f"pass in {self._context.id} cannot follow it there. Detach tensors that outlive their context"
                )
        return [(origin.message, origin.slot) for origin in origins]

    def _explore(
        self, nodes: list[Any], seen: set[Node], wanted: Callable[[Tensor], bool] | None = None
    ) -> tuple[list[Origin], list[Tensor]]:
        """Prepare `nodes` and those below. Returns where the received tensors there came from, and the leaves."""
        origins: list[Origin] = []
        leaves: list[Tensor] = []
        received = receive_node()
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is LeafNode:
                leaf = node.variable
                if wanted is None or wanted(leaf):
                    _divert(node)
                    leaves.append(leaf)
                    if origin := self._state.parameters.get(leaf):
                        origins.append(origin)
                continue
            if sequence_number(node) < _LEAST_OTHER_NUMBER:
                set_sequence_number(node, _LEAST_OTHER_NUMBER)
            if type(node) is received:
                origins.append(node.origin)
                continue
            watch_checkpoint(node)
            nodes += [following for following, _ in node.next_functions]
        return origins, leaves

    def explore_late(self, outputs: Iterable[Any], wanted: Callable[[Tensor], bool]) -> None:
        """Take in the `wanted` leaves of a graph that was made while the engine runs."""
        origins, leaves = self._explore([getattr(output, "grad_fn", None) for output in outputs], set(), wanted)
        if origins:
            raise RpcError(_UNDISCOVERED)
        if not self._lent.issuperset(_reading_grad(set(leaves), replicas_of(set(leaves)))):
            raise RpcError(
                "parameters of DistributedDataParallel, or with post-accumulate hooks, are used only inside a "
                "reentrant checkpoint, where the pass cannot find them in time. Pass use_reentrant=False to checkpoint"
            )

    def run(self, gates: list[Stamp], retain_graph: bool) -> None:
        torch.init_num_threads()
        tokens = self._tokens[gates[0]] if len(gates) == 1 else self._chain(gates)
        replicas = replicas_of(self._leaves)
        self._lent, self._replicated = _reading_grad(self._leaves, replicas), bool(replicas)
        outer = running.share, _native.current_context()
        try:
            self._borrow()
            # Gradients that were handed out earlier must not change.
            self._copy_lent()
            for module in replicas:
                arm(module, self._context)
            running.share = self
            _native.set_current_context(self._context)
            _run_engine(self._roots, tokens, retain_graph)
            if replicas:
                # A reducer's gradients may be views of buckets that it fills again in the next pass.
                self._copy_lent()
            # The engine has made this thread's streams follow its own. An optimizer will use the default ones.
            hand_to_default_streams(self._state.gradients)
        finally:
            running.share = outer[0]
            _native.set_current_context(outer[1])
            self._repay()

    def _chain(self, gates: list[Stamp]) -> list[Tensor]:
        """Returns the token of the gate that opens first, if there is one."""
        last: list[Tensor] = []
        for message in reversed(gates):
            last = [add_node(_Gate.apply, message, *last, *self._tokens[message])]
            set_sequence_number(last[0].grad_fn, _GATE_NUMBER)
        return last

    def _borrow(self) -> None:
        if self._lent:
            self._loan = ExitStack()
            self._loan.enter_context(lent(list(self._lent), self._state.gradients, self._routing.timeout))

    def _repay(self) -> None:
        if self._loan is not None:
            self._loan.close()

    def _copy_lent(self) -> None:
        for leaf in self._lent:
            if leaf.grad is not None:
                leaf.grad = leaf.grad.clone()

    def take_in(self, message: Stamp) -> None:
        # Two passes that kept their leaves while they wait for each other's workers would deadlock. A reducer must
        # keep them, since it serves one pass at a time.
        if not self._replicated:
            self._repay()
        self._arrived[message] = self._routing.receive(message)
        if not self._replicated:
            self._borrow()

    def gradient_for(self, edge: Edge) -> Tensor | None:
        message, slot = edge
        if message not in self._arrived:
            self.take_in(message)
        return self._arrived[message].pop(slot, None)

    def give_back(self, origin: Origin, gradient: Tensor | None) -> None:
        if origin.message not in self._returning:
            self._returning[origin.message] = set(self._routing.owed(origin.message)), {}
        owed, gradients = self._returning[origin.message]
        if origin.slot not in owed:
            raise RpcError(_UNDISCOVERED)
        owed.remove(origin.slot)
        gradients[origin.slot] = gradient
        if owed and gradient is not None and gradient.is_cuda:
            self._made.setdefault(origin.message, []).append((Made(), gradient))
        if not owed:
            for made, earlier in self._made.pop(origin.message, ()):
                made.take(earlier)
            self._routing.send(origin.message, origin.in_reply, gradients)
            gradients.clear()

    def accumulate(self, leaf: Tensor, gradient: Tensor | None) -> bool:
        """Returns whether the gradient has been dealt with, rather than left for `.grad`."""
        if origin := self._state.parameters.get(leaf):
            self.give_back(origin, gradient)
        if leaf in self._lent:
            return False
        if gradient is not None and leaf.requires_grad:
            with self._state.lock:
                if (total := self._state.gradients.get(leaf)) is None:
                    self._state.gradients[leaf] = _own_copy(gradient, leaf)
                else:
                    self._state.gradients[leaf] = gradient + total if total.is_sparse else total + gradient
        return True


def _run_engine(roots: list[Tensor], tokens: list[Tensor], retain_graph: bool) -> None:
    """`torch.autograd.backward` on this thread alone, less the checks that were made when the pass began."""
    seeds = (*map(torch.ones_like, roots), *[_SEED] * len(tokens))
    threaded = private.is_multithreading_enabled()
    private.set_multithreading_enabled(False)
    try:
        private.engine.run_backward((*roots, *tokens), seeds, retain_graph, False, (), True, True)
    finally:
        private.set_multithreading_enabled(threaded)


def _reading_grad(leaves: set[Tensor], replicas: list[Any]) -> set[Tensor]:
    """The leaves that a pass which reaches `leaves` must accumulate in `.grad`, since hooks look for it there."""
    hooked = {leaf for leaf in leaves if private.post_accumulate_hooks(leaf)}
    # A reducer may write the gradient of any of its parameters, used here or not.
    return hooked.union(*map(parameters_of, replicas)) if replicas else hooked


def _own_copy(gradient: Tensor, leaf: Tensor) -> Tensor:
    """A copy laid out as `.grad` would be, which fused optimizers rely on."""
    if gradient.layout == leaf.layout == torch.strided and not leaf.is_nested and gradient.stride() != leaf.stride():
        return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
    return gradient.clone()


def _divert(node: Any) -> None:
    """Have a leaf's gradient go to the running pass, if there is one. The node may go on to serve other passes."""
    with _hooking:
        if "farcall" not in (metadata := node.metadata):
            metadata["farcall"] = True
            node.register_prehook(partial(_intercept, node.variable))


def _intercept(leaf: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
    share = running.share
    return (None,) if share is not None and share.accumulate(leaf, gradients[0]) else None
