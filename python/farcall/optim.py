"""An optimizer for parameters that live on several workers."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from farcall import autograd, rpc
from farcall._base.streams import hand_to_default_streams, take_from_default_streams
from farcall.autograd._context import entered
from farcall.autograd._leaves import claimed, lent

__all__ = ["DistributedOptimizer"]

Group = dict[str, Any]


def _timeout() -> float | None:
    return rpc.get_rpc_timeout() or None


class _Shard:
    """The optimizer of one owner's parameters. It shares them with any other trainer's, one at a time."""

    def __init__(self, make: Callable[..., Any], groups: list[Group], grouped: bool, args: Any, kwargs: Any) -> None:
        groups = [group | {"params": [param.local_value() for param in group["params"]]} for group in groups]
        self._params = [param for group in groups for param in group["params"]]
        self._optimizer: torch.optim.Optimizer = make(groups if grouped else list(self._params), *args, **kwargs)

    def step(self, context_id: int) -> None:
        found = autograd.get_gradients(context_id)
        # Copies, since an optimizer may change `.grad` in place.
        gradients = {param: found[param].clone() for param in self._params if param in found}
        with lent(self._params, gradients, _timeout()):
            self._optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        with claimed(self._params, _timeout()):
            return copy.deepcopy(self._optimizer.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with claimed(self._params, _timeout()):
            self._optimizer.load_state_dict(state)

    def set_lr(self, rates: list[float]) -> None:
        with claimed(self._params, _timeout()):
            for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
                # Groups may share one tensor, so it is replaced.
                group["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], torch.Tensor) else rate


def _make_shard(*arguments: Any) -> rpc.RRef[_Shard]:
    return rpc.RRef(_Shard(*arguments))


def _listed(params: Any) -> list[Any]:
    return [params] if isinstance(params, rpc.PyRRef) else list(params)


def _finish(futures: list[rpc.Future[Any]]) -> list[Any]:
    """Wait for all before raising for any, so that no owner is still at work afterwards."""
    for _ in rpc.as_completed(futures) if len(futures) > 1 else ():
        pass
    return [future.wait() for future in futures]


class DistributedOptimizer:
    """Runs one `optimizer_class` on each worker that owns some of the parameters.

    Steps on the same parameters, by any number of trainers, run one after another, each with its own context's
    gradients. They leave `.grad` alone. An optimizer that needs a closure, which is LBFGS, cannot be used.

    Args:
        optimizer_class: Any `torch.optim` optimizer, or a callable like one.
        params_rref: References to the parameters, or groups of them as dicts with a `params` entry.
        *args, **kwargs: The rest of the optimizer's arguments.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[rpc.PyRRef[Any]] | Iterable[Mapping[str, Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
            raise ValueError("LBFGS evaluates the model within its step, which no single owner of parameters can do")
        given: list[Any] = list(params_rref)
        grouped = bool(given) and isinstance(given[0], Mapping)
        groups = [{**group, "params": _listed(group["params"])} for group in given] if grouped else [{"params": given}]
        self._sizes = [len(group["params"]) for group in groups]
        params = [param for group in groups for param in group["params"]]
        if not all(isinstance(param, rpc.PyRRef) for param in params):
            raise TypeError("DistributedOptimizer takes references to parameters; wrap a local one in RRef(parameter)")
        # For each owner, the positions of its parameters among all.
        positions: dict[str, list[int]] = {}
        for position, param in enumerate(params):
            positions.setdefault(param.owner_name(), []).append(position)
        self._positions = list(positions.values())

        def start(owner: str) -> rpc.Future[Any]:
            owned = [group | {"params": [p for p in group["params"] if p.owner_name() == owner]} for group in groups]
            return rpc.rpc_async(owner, _make_shard, (optimizer_class, owned, grouped, args, kwargs))

        self._shards: list[rpc.PyRRef[_Shard]] = _finish([start(owner) for owner in positions])

    def step(self, context_id: int) -> None:
        """Update the parameters with the gradients that a context holds, and wait for every owner."""
        # This worker may own some of the parameters, and updates them on the default streams.
        hand_to_default_streams(None)
        with entered(context_id):
            _finish([shard.rpc_async().step(context_id) for shard in self._shards])
        take_from_default_streams(None)

    def set_lr(self, lr: float | Sequence[float]) -> None:
        """Set the learning rate of all the parameters, or of each group."""
        rates = list(lr) if isinstance(lr, Sequence) else [lr] * len(self._sizes)
        if len(rates) != len(self._sizes) or not all(rate >= 0 for rate in rates):
            raise ValueError(
                f"give a learning rate of at least 0, or one for each of {len(self._sizes)} groups: not {lr}"
            )
        _finish([shard.rpc_async().set_lr(rates) for shard in self._shards])

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, just as one local optimizer over the same parameters in the same order would give it."""
        parts = _finish([shard.rpc_async().state_dict() for shard in self._shards])
        state = {
            positions[index]: entry
            for part, positions in zip(parts, self._positions, strict=True)
            for index, entry in part["state"].items()
        }
        settings = parts[0]["param_groups"] if parts else []
        groups = [group | {"params": list(span)} for group, span in zip(settings, self._spans(), strict=False)]
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, here or on a local optimizer. The parameters may have other owners by now."""
        saved = state_dict["param_groups"]
        if (sizes := [len(group["params"]) for group in saved]) != self._sizes:
            raise ValueError(f"the saved groups have {sizes} parameters, and this optimizer's have {self._sizes}")
        keys = [key for group in saved for key in group["params"]]

        def part(positions: list[int]) -> dict[str, Any]:
            groups = [
                {name: setting for name, setting in group.items() if name != "param_names"}
                | {"params": [keys[position] for position in positions if position in span]}
                for group, span in zip(saved, self._spans(), strict=True)
            ]
            state = {keys[p]: state_dict["state"][keys[p]] for p in positions if keys[p] in state_dict["state"]}
            return {"state": state, "param_groups": groups}

        pairs = zip(self._shards, self._positions, strict=True)
        _finish([shard.rpc_async().load_state_dict(part(positions)) for shard, positions in pairs])

    def _spans(self) -> list[range]:
        return [range(sum(self._sizes[:index]), sum(self._sizes[: index + 1])) for index in range(len(self._sizes))]
