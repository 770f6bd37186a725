"""What the forward pass adds to torch's graph: a node where a tensor leaves a worker, and one where it arrives."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall._torch.autograd import link_without_gil, node_class
from farcall.autograd._neighbours import Neighbours, neighbours_of, refuse_if_changed

__all__ = [
    "WITH_PARAMETERS",
    "ContextState",
    "Edge",
    "Origin",
    "Stamp",
    "add_node",
    "attach",
    "receive_node",
    "running",
    "send",
    "token",
]

# A message's Lamport time, and its sender's rank and incarnation.
Stamp = tuple[int, int, int]
# One tensor of a message.
Edge = tuple[Stamp, int]


class _Running(threading.local):
    # A `Share`, which is built on this module.
    share: Any = None


# The pass whose engine runs on this thread.
running = _Running()

with torch.inference_mode(False):
    # Makes the output of a `Receive` need a gradient. None ever reaches it.
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def token() -> Tensor:
    """A tensor that only serves to join nodes."""
    return _ANCHOR.detach()


def add_node(apply: Callable[..., Tensor], *inputs: object) -> Tensor:
    """`apply(*inputs)` with gradients enabled, whatever the thread's mode."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return apply(*inputs)
    with torch.inference_mode(False):
        return apply(*inputs)


class ContextState:
    """One worker's part of a context."""

    def __init__(self) -> None:
        # For each message sent, the output of each tensor's `Send`.
        self.sent: dict[Stamp, list[Tensor]] = {}
        self.received: set[Stamp] = set()
        self.receive_nodes: list[weakref.ref[Any]] = []
        # For the nodes below what replies have sent, the received tensors that each depends on. None if too many.
        self.sources: dict[Any, frozenset[Edge] | None] = {}
        # By its address, each storage in which several tensors have arrived.
        self.neighbours: dict[int, Neighbours] = {}
        self.carries_autocast = False
        self.has_led_a_pass = False
        # Parameters that arrived. Each is a leaf here, and its gradient also goes back.
        self.parameters: dict[Tensor, Origin] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        self.lock = threading.Lock()
        # Each DistributedDataParallel module whose gradients the next pass must reduce, and its outputs.
        self.unreduced: dict[Any, list[Tensor]] = {}
        # For each such module, how many messages had been sent when its last forward began.
        self.sent_before: dict[Any, int] = {}


# The contexts in which Parameters have arrived.
WITH_PARAMETERS: "weakref.WeakSet[ContextState]" = weakref.WeakSet()


class Origin(NamedTuple):
    """Where a tensor came from. It travels in the tensor's pickle, or for ordinary tensors once in their message."""

    context_id: int
    message: Stamp
    slot: int
    in_reply: bool

    def attach(self, data: Tensor) -> Tensor:
        return add_node(_apply_receive, _ANCHOR, self, [data], self._arrive())

    def adopt(self, parameter: Tensor) -> None:
        if state := self._arrive():
            state.parameters[parameter] = self
            WITH_PARAMETERS.add(state)

    def _arrive(self) -> ContextState | None:
        if context := this_worker.native().witness(self.context_id, self.message):
            state: ContextState = context.state
            state.received.add(self.message)
            return state
        return None


def attach(data: Tensor, *origin: Any) -> Tensor:
    return Origin._make(origin).attach(data)


class Send(Function):
    """Made as the tensor is sent, which pins its edge against later changes in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, edge: Edge) -> Tensor:
        ctx.edge, ctx.device = edge, tensor.device
        return token()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        assert running.share is not None
        gradient = running.share.gradient_for(ctx.edge)
        # A CPU tensor needs no map to travel, but its gradient takes one that has the CPU at an end.
        return gradient if gradient is None or gradient.device == ctx.device else gradient.to(ctx.device), None


def send(tensor: Tensor, edge: Edge) -> Tensor:
    # An operator on another thread makes a leaf's accumulator under the leaf's lock, and wants the GIL meanwhile.
    # `apply` takes that lock with the GIL held, which is safe only while an accumulator exists.
    _accumulator = link_without_gil(tensor) if tensor.is_leaf else None
    return _apply_send(tensor, edge)


class Receive(Function):
    """The data comes in a list, so that autograd does not take the output for a view of an input."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, origin: Origin, data: list[Tensor], state: ContextState | None) -> Tensor:
        # Once the context has ended, `made_from` has the tokens of what this worker sent for the tensor.
        ctx.origin, ctx.made_from = origin, ()
        if state is not None:
            state.receive_nodes.append(weakref.ref(ctx))
        ctx.neighbours = neighbours_of(state, data[0]) if state is not None and state.neighbours else None
        ctx.set_materialize_grads(False)
        return data[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None, None]:
        if running.share is None:
            raise RpcError(
                "this backward pass reaches a tensor that came from another worker within a distributed autograd "
                "context, and cannot follow it there. Use farcall.autograd.backward, or detach the tensor"
            )
        if ctx.neighbours is not None and gradients[0] is not None:
            refuse_if_changed(*ctx.neighbours)
        running.share.give_back(ctx.origin, gradients[0])
        return None, None, None, None


# `Function.apply` first looks for torch.func's transforms, within which no call can be made.
_apply_send: Callable[..., Tensor] = super(Function, Send).apply
_apply_receive: Callable[..., Tensor] = super(Function, Receive).apply


@functools.cache
def receive_node() -> Any:
    """The class of the nodes that `Receive` makes."""
    return node_class(Receive)
