"""For the tests marked `gpu`, which run on real devices, or on simulated ones under `tests/cudasim/run`."""

import os
from importlib import import_module

import pytest
import torch

__all__ = ["COUNT", "SIMULATED", "filled", "hold", "hold_briefly", "let_go", "simulated_only", "simulator"]

SIMULATED = "cudasim" in os.environ.get("LD_PRELOAD", "")
simulator = import_module("cudasim") if SIMULATED else None
simulated_only = pytest.mark.skipif(not SIMULATED, reason="looks inside the simulator")
COUNT = torch.cuda.device_count()

# About half a second on today's GPUs.
_CYCLES = 10**9


def filled(value, size=1 << 16, device="cuda:0"):
    return torch.full((size,), float(value), device=device)


def hold_briefly():
    """Have what is queued next on the current stream happen late. On the simulator everything does."""
    torch.cuda._sleep(_CYCLES)


def hold(stream=None):
    """Keep a stream from getting anywhere until `let_go`, or on a real GPU for several seconds."""
    stream = stream or torch.cuda.current_stream()
    if SIMULATED:
        simulator.hold(stream)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(12 * _CYCLES)


def let_go(stream=None):
    stream = stream or torch.cuda.current_stream()
    if SIMULATED:
        simulator.hold(stream, False)
    stream.synchronize()
