"""In a worker: limits on what the system gives it."""

import ctypes
import resource
from importlib import import_module

__all__ = ["leave_room", "set_limit"]

_M_ARENA_MAX = -8


def set_limit(kind, value=None):
    """Set a soft limit, or lift it."""
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (hard if value is None else value, hard))


def leave_room(size):
    """Refuse any address space beyond `size` more bytes."""
    # A thread that starts later would otherwise take 64 MiB of the room for an arena.
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    set_limit(resource.RLIMIT_AS, import_module("psutil").Process().memory_info().vms + size)
