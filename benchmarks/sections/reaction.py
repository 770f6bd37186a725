"""Promises about how soon something happens. The tests check only that it does."""

import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.distributed import rpc

from benchmarks.bench import Bench
from benchmarks.meters import MIB, nothing
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

TIMEOUT = 0.25  # seconds


def seconds_until_it_raises(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    try:
        call()
    except RuntimeError:
        return time.perf_counter() - began
    raise AssertionError("the call returned")


def death_noticed() -> float:
    rpc.rpc_sync("w1", nothing)
    return seconds_until_it_raises(lambda: rpc.rpc_sync("w1", signal.raise_signal, (signal.SIGKILL,)))


def timeout_overshoot() -> float:
    """The worst of a small and a 64 MiB call to a worker that is stopped."""
    small, big = torch.ones(1), torch.ones(16 * MIB)
    os.kill(rpc.rpc_sync("w1", os.getpid), signal.SIGSTOP)

    def seconds_to_time_out(sent: torch.Tensor) -> float:
        return seconds_until_it_raises(lambda: rpc.rpc_sync("w1", nothing, (sent,), timeout=TIMEOUT))

    return max(seconds_to_time_out(small), seconds_to_time_out(big)) - TIMEOUT


def worst_call_beside_512_mib() -> float:
    big, small, worsts = torch.ones(128 * MIB), torch.ones(1), []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(3):
            transfer, waits = thread.submit(rpc.rpc_sync, "w1", len, (big,)), []
            while not (waits and transfer.done()):
                began = time.perf_counter()
                rpc.rpc_sync("w1", nothing, (small,))
                waits.append(time.perf_counter() - began)
            assert transfer.result() == len(big)
            worsts.append(max(waits))
    return statistics.median(worsts)


# Each with its limit in milliseconds.
CASES = {
    "death_noticed": (death_noticed, 2000),
    "timeout_overshoot": (timeout_overshoot, 500),
    "worst_call_beside_512MiB": (worst_call_beside_512_mib, 50),
}


def time_case(case: str) -> dict[str, Figure]:
    return {case: Figure(CASES[case][0]() * 1e3)}


def run(bench: Bench) -> Iterator[Row]:
    for link in bench.links:
        for case in bench.chosen(CASES):
            figures = bench.measure(Job(time_case, (case,)), link, against_torch=False)[case]
            yield Row("reaction", case, link, "ms", figures, limit=CASES[case][1])
