"""Has `share_memory_()` wait for the messages that read a tensor's memory, which it would otherwise free under them."""

import functools
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage

from farcall import _native
from farcall._torch.tensors import wrap_moves_to_shared_memory

__all__ = ["guard_moves"]


def _guarded(move: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(move)
    def method(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        do_move = functools.partial(move, storage, *args, **kwargs)
        return do_move() if storage.is_shared() else _native.move_when_unread(storage, do_move)

    return method


@functools.cache
def guard_moves() -> None:
    """It lasts for the life of the process. docs/migrating.md lists it."""
    wrap_moves_to_shared_memory(_guarded)
