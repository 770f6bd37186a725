"""The agent of this process. It is global, since torch's API has just one."""

import os
import threading
from typing import Any

from farcall import _native
from farcall._base.errors import RpcError

__all__ = ["activate", "agent", "deactivate", "is_active", "native"]

# A `farcall.rpc.RpcAgent`, but a backend written for torch may return any object. That fails at its first call.
_agent: Any = None
_core: _native.Agent | None = None
# Held to end the agent. Readers take none, and so read each name only once.
_ending = threading.RLock()

_NOT_INITIALIZED = (
    "RPC has not been initialized in this process. Current RPC agent is not set! "
    "Did you initialize the RPC framework with init_rpc, and not shut it down or fork since?"
)


def activate(new: object) -> None:
    """Make `new` the process's agent, and let its requests run."""
    global _agent, _core
    core = getattr(new, "_core", None)
    # Set first, so that a thread which finds the worker active finds this too.
    _core = core
    _agent = new
    if core is not None:
        core.serve()


def deactivate(old: object) -> bool:
    """Returns whether `old` was still the process's agent."""
    global _agent, _core
    with _ending:
        if _agent is not old:
            return False
        _agent = _core = None
    return True


def is_active() -> bool:
    return _agent is not None


def agent() -> Any:
    if (active := _agent) is None:
        raise RpcError(_NOT_INITIALIZED)
    return active


def native() -> _native.Agent:
    if (core := _core) is None:
        raise RpcError(f"the backend returned a {type(agent()).__name__}, which is not a farcall.rpc.RpcAgent")
    return core


def _renew_lock() -> None:
    global _ending
    _ending = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
