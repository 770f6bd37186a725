"""What farcall changes in torch, once a worker first takes part in an autograd context. docs/migrating.md lists it."""

import threading

from farcall._torch import autograd as private
from farcall._torch.lookup import require
from farcall.autograd._carrying import carry_into_stock_callbacks
from farcall.autograd._reentry import watched_engine_entry
from farcall.autograd._replicas import watch_data_parallel

__all__ = ["prepare"]

_patching = threading.Lock()
_is_patched = False


def prepare() -> None:
    """Called before a thread enters a context. Raises if this torch lacks what contexts need."""
    global _is_patched
    if _is_patched:
        return
    require(private.FEATURE)
    with _patching:
        if not _is_patched:
            private.wrap_engine_entry(watched_engine_entry)
            watch_data_parallel()
            carry_into_stock_callbacks()
            _is_patched = True
