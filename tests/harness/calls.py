"""Small functions that many tests run on workers."""

import ctypes

import torch
from torch.distributed import rpc

from harness.waiting import DEADLINE

__all__ = ["echo", "heap_in_use", "ping", "status"]


def echo(value):
    return value


def ping(to, count=1, *, elements=1, timeout=DEADLINE):
    """In a worker: send a tensor to `to` and back, `count` times, and check it."""
    sent = torch.ones(elements)
    for _ in range(count):
        assert torch.equal(rpc.rpc_sync(to, echo, (sent,), timeout=timeout), sent)


def status():
    """In a worker: what `farcall status --json` would say of it."""
    return rpc.api._get_current_rpc_agent()._status()


class _Mallinfo(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def heap_in_use():
    """In a worker: bytes that malloc has handed out. Unlike resident memory, they leave out what is kept for reuse."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    words = mallinfo().words
    return words[4] + words[7]  # hblkhd and uordblks
