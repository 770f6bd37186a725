"""Loss scaling for float16, over all the owners of a DistributedOptimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from farcall._base.errors import RpcError
from farcall.optim._optimizer import DistributedOptimizer

__all__ = ["GradScaler"]


class GradScaler:
    """What `torch.amp.GradScaler` does, for gradients that lie in a context. Its `state_dict` is the same as torch's.

    Args:
        init_scale: What the loss is multiplied by at first.
        growth_factor: The scale grows by this after `growth_interval` steps in a row without an overflow.
        backoff_factor: It shrinks by this after an overflow.
        enabled: If false, nothing is scaled or skipped.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1 and growth_interval >= 1):
            raise ValueError(
                "init_scale must be above 0, growth_factor above 1, backoff_factor between 0 and 1, and "
                f"growth_interval at least 1: not {init_scale}, {growth_factor}, {backoff_factor} and {growth_interval}"
            )
        self._scale, self._growth, self._backoff = float(init_scale), growth_factor, backoff_factor
        self._interval, self._good_steps, self._enabled = growth_interval, 0, enabled
        # Since the last update: whether the gradients were finite, for each optimizer's id and context.
        self._finite: dict[tuple[int, int], bool] = {}

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to start the backward pass from."""
        if not self._enabled:
            return loss
        return (loss.float() if loss.element_size() < 4 else loss) * self._scale

    def unscale_(self, optimizer: DistributedOptimizer, context_id: int) -> None:
        """Divide the gradients by the scale, as clipping needs. `step` does so if this has not."""
        key = id(optimizer), context_id
        if key in self._finite:
            raise RpcError("unscale_() has already been called on this optimizer since the last update()")
        if self._enabled:
            self._finite[key] = all(optimizer._on_owners("unscale", context_id, 1 / self._scale))

    def step(self, optimizer: DistributedOptimizer, context_id: int) -> bool:
        """Step on every owner, or on none if a gradient on any has overflowed. Returns whether it stepped."""
        key = id(optimizer), context_id
        if key not in self._finite:
            self.unscale_(optimizer, context_id)
        if is_finite := self._finite.get(key, True):
            optimizer.step(context_id)
        return is_finite

    def update(self) -> None:
        """Adjust the scale, once after the steps of each iteration."""
        if not self._enabled:
            return
        if not self._finite:
            raise RpcError("No inf checks were recorded prior to update: call step() first")
        if all(self._finite.values()):
            self._good_steps += 1
        else:
            self._scale, self._good_steps = self._scale * self._backoff, 0
        if self._good_steps >= self._interval:
            grown, self._good_steps = self._scale * self._growth, 0
            self._scale = grown if grown < 2.0**128 else self._scale
        self._finite.clear()

    def get_scale(self) -> float:
        """What `scale` multiplies by now."""
        return self._scale if self._enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` takes, here or on torch's scaler. It is empty if this one is not enabled."""
        values = self._scale, self._growth, self._backoff, self._interval, self._good_steps
        return dict(zip(_KEYS, values, strict=True)) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave, here or on torch's scaler."""
        if self._enabled:
            self._scale, self._growth, self._backoff, self._interval, self._good_steps = (state_dict[k] for k in _KEYS)


_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
