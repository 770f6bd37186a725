"""One worker's share of a backward pass: it walks torch's graph, and then runs torch's engine over it once.

The engine runs on one thread, and must wait for gradients only when nothing else can run. `_gates` sees to that. A
share with only one sent message needs no gate: its `Send` nodes come last, and the first of them waits.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Parameter

from farcall import _native
from farcall._base.cuda_streams import Made, hand_to_default_streams
from farcall._base.errors import RpcError
from farcall._torch import autograd as private
from farcall._torch.autograd import LeafNode, PythonNode, sequence_number, set_sequence_number
from farcall._torch.compiled import may_compile_autograd, without_compiled_autograd
from farcall._torch.data_parallel import parameters_of
from farcall._torch.sharding import is_flat_parameter, sharded_parameters
from farcall.autograd._accumulating import add_gradient, divert
from farcall.autograd._gates import Gates, lowest_other_number
from farcall.autograd._graph import ContextState, Edge, Origin, Stamp, receive_node, running, token
from farcall.autograd._leaves import lent
from farcall.autograd._patches import prepare
from farcall.autograd._reentry import watch_checkpoint
from farcall.autograd._replicas import arm, replicas_of

__all__ = ["Share"]

# The gradient of a token, which nothing reads.
_SEED = token()

_UNDISCOVERED = (
    "a tensor from another worker is used inside a reentrant checkpoint, or a call is made there, where the backward "
    "pass cannot find it in time. Pass use_reentrant=False to checkpoint"
)


class Share:
    """The native module calls `walk` as often as discovery comes here, and then `run`."""

    def __init__(self, routing: _native.Pass, roots: list[Tensor]) -> None:
        prepare()
        self._routing, self._roots = routing, roots
        self._context = routing.context
        self._state: ContextState = self._context.state
        self._shards = sharded_parameters()
        self._seen: set[Node] = set()
        self._has_own_backward = self._has_work_behind_gates = False
        self._leaves: set[Tensor] = set()
        # Leaves whose gradient some hook looks for in `.grad`, where the context's is put for the time of the pass.
        self._lent: set[Tensor] = set()
        self._loan: ExitStack | None = None
        self._keeps_loan = False
        # By id: leaves of the graphs that nodes make as they run. The model's, and those that a node made itself.
        self._late_leaves: WeakValueDictionary[int, Tensor] | None = None
        self._left_alone: WeakValueDictionary[int, Tensor] | None = None
        self._tokens: dict[Stamp, list[Tensor]] = {}
        self._shut: list[Stamp] = []
        self._arrived: dict[Stamp, dict[int, Tensor | None]] = {}
        # For each received message, the slots that are still owed and the gradients of the others.
        self._returning: dict[Stamp, tuple[set[int], dict[int, Tensor | None]]] = {}
        # Those of the gradients that wait there and lie on a GPU. The engine gives each on its own node's stream.
        self._made: dict[Stamp, list[tuple[Made, Tensor]]] = {}

    def walk(self, edges: list[Edge]) -> list[Edge]:
        """Walk on from tensors that this worker sent, or from the roots. Returns the received ones that it reaches."""
        starts: list[Any] = [] if edges else [root.grad_fn for root in self._roots]
        for message, slot in edges:
            sent: Any = self._state.sent[message][slot]
            self._tokens.setdefault(message, []).append(sent)
            starts.append(sent.grad_fn.next_functions[0][0])
            self._has_work_behind_gates |= type(starts[-1]) is not LeafNode or bool(self._state.parameters)
        origins, leaves = self._explore(starts, self._seen)
        for node in leaves:
            self._leaves.add(leaf := node.variable)
            if self._shards and leaf in self._shards:
                self._lent.add(self._shards[leaf])
                self._keeps_loan = True
            elif divert(node) or private.post_accumulate_hooks(leaf):
                self._lent.add(leaf)
        for origin in origins:
            if origin.context_id != self._context.id:
                raise RpcError(
                    f"the graph holds a tensor that came from another worker in the context {origin.context_id}, and a "
                    f"pass in {self._context.id} cannot follow it there. Detach tensors that outlive their context"
                )
        return [(origin.message, origin.slot) for origin in origins]

    def _explore(self, nodes: list[Any], seen: set[Node]) -> tuple[list[Origin], list[Any]]:
        """Walk `nodes` and those below. Returns where the received tensors there came from, and the leaves' nodes."""
        origins: list[Origin] = []
        leaves: list[Any] = []
        received, parameters = receive_node(), self._state.parameters
        while nodes:
            node = nodes.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if type(node) is LeafNode:
                leaves.append(node)
                if parameters and (origin := parameters.get(node.variable)):
                    origins.append(origin)
            elif type(node) is received:
                origins.append(node.origin)
            else:
                if isinstance(node, PythonNode):
                    self._has_own_backward = True
                    watch_checkpoint(node)
                nodes += [following for following, _ in node.next_functions]
        return origins, leaves

    def leave_alone(self, stand_ins: Iterable[object]) -> None:
        """Note leaves that a running node has made, and whose `.grad` it will read."""
        if self._left_alone is None:
            self._late_leaves, self._left_alone = WeakValueDictionary(), WeakValueDictionary()
        self._left_alone.update({id(leaf): leaf for leaf in stand_ins if isinstance(leaf, Tensor)})

    def explore_late(self, outputs: Iterable[Any], is_the_models: Callable[[Tensor], bool]) -> None:
        """Take in the model's leaves of a graph that was made while the engine runs."""
        self.leave_alone(())
        assert self._late_leaves is not None and self._left_alone is not None
        origins, nodes = self._explore([getattr(output, "grad_fn", None) for output in outputs], set())
        if origins:
            raise RpcError(_UNDISCOVERED)
        leaves = set()
        for node in nodes:
            leaf = node.variable
            if id(leaf) not in self._left_alone and is_the_models(leaf):
                leaves.add(self._late_leaves.setdefault(id(leaf), leaf))
                if leaf not in self._shards:
                    divert(node)
            elif id(leaf) not in self._late_leaves and leaf not in self._leaves:
                self._left_alone[id(leaf)] = leaf
        self._lend_late({self._shards[leaf] for leaf in leaves if leaf in self._shards})
        hooked = {leaf for leaf in leaves if private.post_accumulate_hooks(leaf) and leaf not in self._shards}
        if not self._lent.issuperset(hooked.union(*map(parameters_of, replicas_of(leaves)))):
            raise RpcError(
                "parameters of DistributedDataParallel, or with post-accumulate hooks, are used only inside a "
                "reentrant checkpoint, where the pass cannot find them in time. Pass use_reentrant=False to checkpoint"
            )

    def _lend_late(self, leaves: set[Tensor]) -> None:
        if new := leaves - self._lent:
            self._lent, self._keeps_loan = self._lent | new, True
            self._loan = self._loan or ExitStack()
            self._loan.enter_context(lent(list(new), self._state.gradients, self._routing.timeout))

    def run(self, messages: list[Stamp], retain_graph: bool, branches: bool) -> None:
        torch.init_num_threads()
        if self._lent and any(map(is_flat_parameter, self._lent)):
            raise RpcError("FullyShardedDataParallel cannot be used in an autograd context. Use fully_shard")
        replicas = replicas_of(self._leaves)
        in_any_order = branches and self._has_work_behind_gates and not self._may_have_collectives(replicas)
        # A reducer may write the gradient of any of its parameters, used here or not.
        self._lent.update(*map(parameters_of, replicas))
        self._keeps_loan |= bool(replicas)
        self._shut = list(messages)
        self._raise_numbers(lowest_other_number(len(messages)))
        gates = None
        if len(messages) > 1:
            gates = Gates([self._tokens[message] for message in messages], self._take_in, in_any_order)
            heads = gates.heads
        else:
            heads = self._tokens[messages[0]] if messages else []
            for head in heads:
                set_sequence_number(head.grad_fn, 0)
        outer = running.share, _native.current_context()
        try:
            self._borrow()
            # Gradients that were handed out earlier must not change.
            self._copy_lent()
            for module in replicas:
                arm(module, self._context)
            running.share = self
            _native.set_current_context(self._context)
            _run_engine(self._roots, heads, retain_graph)
            if replicas:
                # A reducer's gradients may be views of buckets that it fills again in the next pass.
                self._copy_lent()
            # The engine has made this thread's streams follow its own. An optimizer will use the default ones.
            hand_to_default_streams(self._state.gradients)
        finally:
            running.share = outer[0]
            _native.set_current_context(outer[1])
            self._repay()
            if gates is not None:
                gates.close()

    def _may_have_collectives(self, replicas: list[Any]) -> bool:
        """Every rank of a process group must run those in the same order. One reducer sees to that by itself."""
        if not (torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1):
            return False
        is_unusual = any(type(leaf) not in (Tensor, Parameter) for leaf in self._leaves)
        has_native_function = any(type(node).__name__ == "CppFunction" for node in self._seen)
        return self._has_own_backward or has_native_function or is_unusual or bool(self._lent) or len(replicas) > 1

    def _raise_numbers(self, lowest: int) -> None:
        """A thread numbers its nodes from 0. Their order is kept."""
        if lowest and min(map(sequence_number, self._seen), default=lowest) < lowest:
            for node in self._seen:
                if type(node) is not LeafNode:
                    set_sequence_number(node, sequence_number(node) + lowest)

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

    def _take_in(self, reach: int) -> int:
        """Wait for the gradients of one of the `reach` newest messages that are left, and give its position."""
        # Two passes that kept their leaves while they wait for each other's workers would deadlock. A reducer must
        # keep them, since it serves one pass at a time.
        if not self._keeps_loan:
            self._repay()
        position, gradients = self._routing.receive(reach)
        self._arrived[self._shut.pop(position)] = gradients
        if not self._keeps_loan:
            self._borrow()
        return position

    def gradient_for(self, edge: Edge) -> Tensor | None:
        message, slot = edge
        if message not in self._arrived:
            self._take_in(1)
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
            add_gradient(self._state, leaf, gradient)
        return True


def _run_engine(roots: list[Tensor], heads: list[Tensor], retain_graph: bool) -> None:
    """`torch.autograd.backward` on this thread alone, less the checks that were made when the pass began."""
    seeds = (*map(torch.ones_like, roots), *[_SEED] * len(heads))
    arguments = (*roots, *heads), seeds, retain_graph, False, (), True, True
    threaded = private.is_multithreading_enabled()
    private.set_multithreading_enabled(False)
    try:
        if may_compile_autograd():
            # A compiled pass has an order of its own, in which it would wait for gradients too early.
            with without_compiled_autograd():
                torch.compiler.disable(private.engine.run_backward)(*arguments)
        else:
            private.engine.run_backward(*arguments)
    finally:
        private.set_multithreading_enabled(threaded)
