"""Warns when a backward pass reaches the result of a call that no context recorded, and so stops short."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor

from farcall._torch.autograd import tensor_hooks

__all__ = ["Unrecorded", "is_computed"]

_WARNING = (
    "a backward pass has reached the result of this call, which no autograd context recorded, so its gradient does not "
    "go back to the callee. Make the call within `with autograd.context():`, on another thread through "
    "`farcall.autograd.carry`. If the gradient is meant to stop here, detach the result"
)
# A place is a line, with the lines that led there.
_Place = tuple[tuple[str, int], ...]
_LINES_IN_A_PLACE = 8
_MOST_PLACES = 1024
_warned: set[_Place] = set()


def is_computed(tensor: Tensor) -> bool:
    """Whether it has a `grad_fn`, here or on the worker that it came from."""
    return not tensor.is_leaf or any(isinstance(hook, Unrecorded) for hook in (tensor_hooks(tensor) or {}).values())


class Unrecorded:
    """A hook on the tensors of one reply that had a `grad_fn` on their sender."""

    # Keeps `torch.save` from warning that it leaves a hook behind.
    __torch_unserializable__ = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._place: _Place = ()
        self._scope: dict[str, Any] = globals()
        for tensor in tensors:
            tensor.register_hook(self)

    def locate(self) -> None:
        """Called where the program first takes the result."""
        frame: FrameType | None = None if self._place else sys._getframe()
        while frame is not None and len(self._place) < _LINES_IN_A_PLACE:
            if self._place or str(frame.f_globals.get("__name__")).partition(".")[0] not in ("farcall", "torch"):
                self._scope = self._scope if self._place else frame.f_globals
                self._place += ((frame.f_code.co_filename, frame.f_lineno),)
            frame = frame.f_back

    def __call__(self, gradient: Tensor | None) -> None:
        self.locate()
        if self._place in _warned:
            return
        file, line = self._place[0] if self._place else (__file__, 0)
        shown = self._scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(_WARNING, UserWarning, file, line, self._scope.get("__name__"), shown)
        if len(_warned) < _MOST_PLACES:
            _warned.add(self._place)
