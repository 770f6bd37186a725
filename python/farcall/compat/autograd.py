"""Stands in for `torch.distributed.autograd` and `torch._C._distributed_autograd`."""

from typing import Any

from farcall import _native
from farcall._base import this_worker
from farcall._base.errors import RpcError
from farcall.autograd import _context, backward, context, get_gradients, is_available

__all__ = ["DistAutogradContext", "backward", "context", "get_gradients", "is_available"]


class DistAutogradContext:
    """A view of this worker's part of a context."""

    def __init__(self, viewed: _native.Context) -> None:
        self._viewed = viewed

    def _context_id(self) -> int:
        return self._viewed.id

    def _known_worker_ids(self) -> set[int]:
        return set(self._viewed.callees)

    def _send_functions(self) -> dict[Any, Any]:
        """For each message sent with tensors that need a gradient, the node of the first."""
        return {message: tokens[0].grad_fn for message, tokens in dict(self._viewed.state.sent).items() if tokens}

    def _recv_functions(self) -> dict[Any, None]:
        """The messages received with such tensors. Their nodes belong to those tensors alone, and are not listed."""
        return dict.fromkeys(set(self._viewed.state.received))


def _init(worker_id: int) -> None:
    """Contexts need no setting up here: they take their worker's rank from its agent."""


def _new_context() -> DistAutogradContext:
    return DistAutogradContext(_context.open_context())


def _release_context(context_id: int) -> None:
    _context.close(_context.find(context_id))


def _retrieve_context(context_id: int) -> DistAutogradContext:
    return DistAutogradContext(_context.find(context_id))


def _is_valid_context(context_id: int) -> None:
    _context.find(context_id)


def _current_context() -> DistAutogradContext:
    if (current := _native.current_context()) is None:
        raise RpcError("Current thread doesn't have a valid autograd context")
    return DistAutogradContext(current)


def _get_max_id() -> int:
    return ((this_worker.native().worker(None)[1] + 1) << 48) - 1


def _get_debug_info() -> dict[str, str]:
    status = this_worker.agent()._status()
    return {"num_current_backward_passes": str(status["passes"]), "num_autograd_contexts": str(status["contexts"])}
