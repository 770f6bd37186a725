"""Costs must grow in proportion to references and calls, and not at all with steps. Runs on the first link only."""

import time
from collections.abc import Iterator

import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

from benchmarks.bench import Bench
from benchmarks.meters import MIB, group_memory, nothing, time_steps
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

# How much the cost of each may rise when there are ten times as many. Quadratic growth would give 10.
LINEAR = 2
BYTES_PER_REFERENCE = 1024
LEVEL_MIB = 5


def hold_references(count: int) -> dict[str, Figure]:
    """For each reference to None: the time to make it, and the memory of owner and holder together."""
    rpc.remote("w1", nothing).to_here()
    references, before, began = [], group_memory(), time.perf_counter()
    while len(references) < count:
        references += [rpc.remote("w1", nothing) for _ in range(1000)]
        references[-1].to_here()  # so that what is measured is live references, not a queue of calls
    seconds = time.perf_counter() - began
    return {"time": Figure(seconds / count * 1e6), "bytes": Figure((group_memory() - before) / count)}


def train_through(calls: int) -> None:
    weight = torch.ones(32, requires_grad=True)
    with dist_autograd.context() as context:
        total = weight
        for _ in range(calls):
            total = rpc.rpc_sync("w1", torch.add, (total, weight))
        dist_autograd.backward(context, [total.sum()])
        assert dist_autograd.get_gradients(context)[weight][0] == calls + 1


def time_chain(calls: int) -> dict[str, Figure]:
    """For each call in a chain, forward and backward."""
    return {"time": time_steps(lambda: train_through(calls), per=calls, warm_up=1)}


def memory_growth(steps: int) -> dict[str, Figure]:
    for _ in range(500):
        train_through(1)
    before = group_memory()
    for _ in range(steps):
        train_through(1)
    return {"growth": Figure((group_memory() - before) / MIB)}


def run(bench: Bench) -> Iterator[Row]:
    link = bench.links[0]

    def measure(function, count: int) -> dict[str, dict[str, Figure]]:
        return bench.measure(Job(function, (count,)), link, against_torch=False)

    for name, function, counts in [
        ("references", hold_references, (100_000, 1_000_000)),
        ("backward_chain", time_chain, (100, 1000)),
    ]:
        limit = None
        for count in counts:
            if bench.chosen([case := f"{name}_{count}"]):
                measured = measure(function, count)
                yield Row("scale", case, link, "µs", measured["time"], limit=limit)
                limit = LINEAR * next(iter(measured["time"].values())).value
                if "bytes" in measured:
                    yield Row("scale", f"{case}_overhead", link, "B", measured["bytes"], limit=BYTES_PER_REFERENCE)
    if bench.chosen([case := "growth_over_10000_steps"]):
        yield Row("scale", case, link, "MiB", measure(memory_growth, 10_000)["growth"], limit=LEVEL_MIB)
