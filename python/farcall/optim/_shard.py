"""The part of a DistributedOptimizer that runs on one owner of parameters."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from farcall import autograd, rpc
from farcall._base.cuda_streams import hand_to_default_streams
from farcall.autograd._context import find
from farcall.autograd._leaves import claimed, lent
from farcall.optim._settings import Settings, assign, mirrored

__all__ = ["Shard", "make_shard"]


def _timeout() -> float | None:
    return rpc.get_rpc_timeout() or None


def _elements(gradient: Tensor) -> Tensor:
    if gradient.layout == torch.strided:
        return gradient
    return gradient.coalesce().values() if gradient.is_sparse else gradient.values()


def _whole(result: Any) -> Tensor:
    """A DTensor's result is partial until it is asked for in full."""
    whole: Tensor = result.full_tensor() if hasattr(result, "full_tensor") else result
    return whole.cpu()


class Shard:
    """The optimizer of one owner's parameters. It shares them with any other trainer's, one at a time.

    Attributes:
        optim: The local optimizer.
    """

    def __init__(self, make: Callable[..., Any], groups: list[Settings], grouped: bool, args: Any, kwargs: Any) -> None:
        groups = [group | {"params": [param.local_value() for param in group["params"]]} for group in groups]
        self._params = [param for group in groups for param in group["params"]]
        self.optim: torch.optim.Optimizer = make(groups if grouped else list(self._params), *args, **kwargs)

    def step(self, context_id: int, changes: list[Settings] | None = None) -> None:
        self.configure(changes)
        # Copies, since an optimizer may change `.grad` in place.
        gradients = {param: gradient.clone() for param, gradient in self._gradients(context_id).items()}
        with lent(self._params, gradients, _timeout()):
            self.optim.step()

    def configure(self, changes: list[Settings] | None) -> None:
        """`changes` has an entry for each group. A lone one serves all that the optimizer has made of its group."""
        if changes:
            with claimed(self._params, _timeout()):
                groups = self.optim.param_groups
                for group, settings in zip(
                    groups, changes * len(groups) if len(changes) == 1 else changes, strict=True
                ):
                    assign(group, settings)

    def settings(self) -> tuple[Settings, list[Settings]]:
        """The defaults, and each group's own."""
        return mirrored(getattr(self.optim, "defaults", {})), list(
            map(mirrored, getattr(self.optim, "param_groups", ()))
        )

    def state_dict(self, changes: list[Settings] | None = None) -> dict[str, Any]:
        self.configure(changes)
        with claimed(self._params, _timeout()):
            return copy.deepcopy(self.optim.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> list[Settings]:
        with claimed(self._params, _timeout()):
            self.optim.load_state_dict(state)
        return self.settings()[1]

    def norms(self, context_id: int, norm_type: float) -> list[Tensor]:
        """That of each gradient, in one tensor for each device and dtype."""
        norms: dict[object, list[Tensor]] = {}
        for gradient in map(_elements, self._gradients(context_id).values()):
            if gradient.numel():
                kind = gradient.device, gradient.dtype, type(gradient)
                norms.setdefault(kind, []).append(torch.linalg.vector_norm(gradient, norm_type))
        return [_whole(torch.stack(alike)) for alike in norms.values()]

    def scale(self, context_id: int, factor: float) -> None:
        """Gradients that were handed out earlier do not change."""
        scaled = {param: gradient * factor for param, gradient in self._gradients(context_id).items()}
        hand_to_default_streams(scaled)
        find(context_id).state.gradients.update(scaled)

    def unscale(self, context_id: int, factor: float) -> bool:
        """`scale`, and say whether every element is finite."""
        self.scale(context_id, factor)
        finite = [_elements(gradient).isfinite().all() for gradient in self._gradients(context_id).values()]
        return all(map(_whole, finite))

    def zero_grad(self, context_id: int, set_to_none: bool) -> None:
        gradients = find(context_id).state.gradients
        for param, gradient in self._gradients(context_id).items():
            if set_to_none:
                del gradients[param]
            else:
                gradients[param] = torch.zeros_like(gradient)

    def _gradients(self, context_id: int) -> dict[Tensor, Tensor]:
        found = autograd.get_gradients(context_id)
        return {param: found[param] for param in self._params if param in found}


def make_shard(*arguments: Any) -> tuple[rpc.RRef[Shard], Settings, list[Settings]]:
    shard = Shard(*arguments)
    return rpc.RRef(shard), *shard.settings()
