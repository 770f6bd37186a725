"""An optimizer for parameters that live on several workers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch

from farcall import _native, rpc
from farcall._base.cuda_streams import hand_to_default_streams, take_from_default_streams
from farcall.autograd._context import entered
from farcall.optim._settings import Settings, assign, changes
from farcall.optim._shard import Shard, make_shard

__all__ = ["DistributedOptimizer"]


def _listed(params: Any) -> list[Any]:
    return [params] if isinstance(params, rpc.PyRRef) else list(params)


def _finish(futures: list[rpc.Future[Any]]) -> list[Any]:
    """Wait for all before raising for any, so that no owner is still at work afterwards."""
    for _ in rpc.as_completed(futures) if len(futures) > 1 else ():
        pass
    return [future.wait() for future in futures]


class DistributedOptimizer(torch.optim.Optimizer):
    """Runs one `optimizer_class` on each worker that owns some of the parameters.

    Steps on the same parameters, by any number of trainers, run one after another, each with its own context's
    gradients. They leave `.grad` alone. An optimizer that needs a closure, which is LBFGS, cannot be used.

    Args:
        optimizer_class: Any `torch.optim` optimizer, or a callable like one.
        params_rref: References to the parameters, or groups of them as dicts with a `params` entry.
        *args, **kwargs: The rest of the optimizer's arguments.

    Attributes:
        param_groups: As a local optimizer's, with references as `params`. The settings that have been changed here, as
            by a learning-rate scheduler, go to the owners with the next `step` or `state_dict`.
        remote_optimizers: For each owner, a reference to an object whose `optim` is its local optimizer.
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
            return rpc.rpc_async(owner, make_shard, (optimizer_class, owned, grouped, args, kwargs))

        made = _finish([start(owner) for owner in positions])
        self.remote_optimizers: list[rpc.PyRRef[Shard]] = [shard for shard, _, _ in made]
        # The base class's constructor takes only tensors. Schedulers need no more of it than these.
        self.defaults, settings = made[0][1:] if made else ({}, [])
        self.state = defaultdict(dict)
        self.param_groups = [{"params": group["params"]} for group in groups]
        self._mirror(settings)

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Update the parameters with the gradients that a context holds, and wait for every owner."""
        changed = self._changes()
        self._on_owners("step", context_id, changed)
        self._note_pushed(changed)

    def clip_grad_norm_(self, context_id: int, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Scale a context's gradients so that their norm over all owners is at most `max_norm`.

        Returns that norm as it was before, on the CPU.
        """
        norms = [some for part in self._on_owners("norms", context_id, float(norm_type)) for some in part]
        if not norms:
            return torch.tensor(0.0)
        dtype = reduce(torch.promote_types, (some.dtype for some in norms))
        total: torch.Tensor = torch.linalg.vector_norm(torch.cat([some.to(dtype) for some in norms]), float(norm_type))
        factor = float(max_norm) / (total.item() + 1e-6)
        # A norm that is not a number spoils every gradient, as it does in one process.
        if not factor >= 1:
            self._on_owners("scale", context_id, factor)
        return total

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop these parameters' gradients from the current context. Before its first pass there is nothing to do."""
        context = _native.current_context()
        if context is not None and context.state.has_led_a_pass:
            self._on_owners("zero_grad", context.id, set_to_none)

    def set_lr(self, lr: float | Sequence[float]) -> None:
        """Set the learning rate of all the parameters, or of each group, on every owner now."""
        rates = list(lr) if isinstance(lr, Sequence) else [lr] * len(self._sizes)
        if len(rates) != len(self._sizes) or not all(rate >= 0 for rate in rates):
            raise ValueError(
                f"give a learning rate of at least 0, or one for each of {len(self._sizes)} groups: not {lr}"
            )
        _finish([shard.rpc_async().configure([{"lr": rate} for rate in rates]) for shard in self.remote_optimizers])
        for group, pushed, rate in zip(self.param_groups, self._pushed, rates, strict=True):
            assign(group, {"lr": rate})
            pushed |= changes({"lr": group["lr"]}, {})

    def add_param_group(self, param_group: object) -> NoReturn:
        """Not supported: make another optimizer for further parameters."""
        raise NotImplementedError("a DistributedOptimizer's groups are fixed. Make another for further parameters")

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, just as one local optimizer over the same parameters in the same order would give it."""
        changed = self._changes()
        parts = _finish([shard.rpc_async().state_dict(changed) for shard in self.remote_optimizers])
        self._note_pushed(changed)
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

        pairs = zip(self.remote_optimizers, self._positions, strict=True)
        loaded = _finish([shard.rpc_async().load_state_dict(part(positions)) for shard, positions in pairs])
        self._mirror(loaded[0] if loaded else [])

    def __getstate__(self) -> dict[str, Any]:
        # The copy may push what has changed. What the owners have of that is then no longer known here.
        for pushed, settings in zip(self._pushed, self._changes() or (), strict=False):
            for key in settings:
                pushed.pop(key, None)
        # A scheduler wraps `step` on the instance, in a function that cannot be sent.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _on_owners(self, method: str, context_id: int, *args: Any) -> list[Any]:
        # This worker may own some of the parameters, and works on them on the default streams.
        hand_to_default_streams(None)
        with entered(context_id):
            results = _finish(
                [getattr(shard.rpc_async(), method)(context_id, *args) for shard in self.remote_optimizers]
            )
        take_from_default_streams(None)
        return results

    def _mirror(self, settings: list[Settings]) -> None:
        """Make `param_groups` show what an owner has."""
        for group, own in zip(self.param_groups, settings, strict=False):
            params = group["params"]
            group.clear()
            group.update(params=params, **own)
        self._pushed = [changes(group, {}) for group in self.param_groups]

    def _changes(self) -> list[Settings] | None:
        changed = [changes(group, pushed) for group, pushed in zip(self.param_groups, self._pushed, strict=True)]
        return changed if any(changed) else None

    def _note_pushed(self, changed: list[Settings] | None) -> None:
        for pushed, settings in zip(self._pushed, changed or (), strict=False):
            pushed |= settings

    def _spans(self) -> list[range]:
        return [range(sum(self._sizes[:index]), sum(self._sizes[: index + 1])) for index in range(len(self._sizes))]


def _refuse_hooks(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError("register hooks on each owner's optimizer, which `remote_optimizers` leads to")


for _name in dir(torch.optim.Optimizer):
    if _name.startswith("register_") and _name.endswith("_hook"):
        setattr(DistributedOptimizer, _name, _refuse_hooks)
