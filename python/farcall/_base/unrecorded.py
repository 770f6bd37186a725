"""Warns when a backward pass reaches the result of a call that no context recorded, and so stops short."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

from torch import Tensor

__all__ = ["Unrecorded"]

_WARNING = (
    "a backward pass has reached the result of this call, which no autograd context recorded, so its gradient does not "
    "go back to the callee. Make the call within `with autograd.context():`, on another thread through "
    "`farcall.autograd.carry`. If the gradient is meant to stop here, detach the result"
)


class Unrecorded:
    """A hook on the tensors of one reply that had a `grad_fn` on their sender."""

    # Keeps `torch.save` from warning that it leaves a hook behind.
    __torch_unserializable__ = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._place: tuple[str, int, dict[str, Any]] | None = None
        for tensor in tensors:
            tensor.register_hook(self)

    def locate(self) -> None:
        """Called where the program first takes the result."""
        frame: FrameType | None = sys._getframe()
        while self._place is None and frame is not None:
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("farcall", "torch"):
                self._place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
            frame = frame.f_back

    def __call__(self, gradient: Tensor | None) -> None:
        self.locate()
        file, line, scope = self._place or (__file__, 0, globals())
        shown = scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(_WARNING, UserWarning, file, line, scope.get("__name__"), shown)
