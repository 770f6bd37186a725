"""Measuring time and memory from inside a group. These run on w0."""

import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from torch.distributed import rpc

from benchmarks.results import Figure

__all__ = ["MIB", "group_memory", "memory", "nothing", "reset_peak_memory", "time_steps"]

MIB = 1 << 20


def nothing(*_args: object) -> None:
    return None


def time_steps(
    step: Callable[[], object],
    *,
    per: int = 1,
    seconds: float = 0.5,
    at_least: int = 5,
    warm_up: int = 3,
    pause: float = 0.0,
) -> Figure:
    """Repeat `step` for `seconds`, and `at_least` times. A step does `per` of the things being timed."""
    for _ in range(warm_up):
        step()
    peers_before, own_before = _peers_cpu(), time.process_time()
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < at_least:
        if pause:
            time.sleep(pause)
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    cpu = (time.process_time() - own_before) + (_peers_cpu() - peers_before)
    scale = 1e6 / per
    p99 = sorted(times)[len(times) * 99 // 100]  # the worst, of fewer than 100
    return Figure(statistics.median(times) * scale, p99 * scale, cpu / len(times) * scale)


def memory(field: str = "VmRSS") -> int:
    """Bytes of this process that are resident, or with "VmHWM" the most that have been."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def reset_peak_memory() -> int:
    """Start "VmHWM" afresh, and give its value."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmHWM")


def group_memory() -> int:
    """Private resident bytes of all the workers, without garbage."""
    return _private_memory() + sum(rpc.rpc_sync(peer, _private_memory) for peer in _peers())


def _private_memory() -> int:
    gc.collect()
    return memory("RssAnon")


def _peers() -> list[rpc.WorkerInfo]:
    return [worker for worker in rpc._get_current_rpc_agent().get_worker_infos() if worker.id != 0]


def _peers_cpu() -> float:
    return sum(rpc.rpc_sync(peer, time.process_time) for peer in _peers())
