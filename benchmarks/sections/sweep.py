"""The time to deliver one array and hear that it arrived, from 64 B to 1 GiB, beside memcpy and gloo's send/recv."""

import itertools
from collections.abc import Callable, Iterator

import numpy
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import rpc

from benchmarks.bench import Bench
from benchmarks.meters import MIB, time_steps
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

SIZES = {
    f"{size // unit}{name}": size
    for size in (64 * 4**n for n in range(13))
    for unit, name in ((1, "B"), (1 << 10, "KiB"), (1 << 20, "MiB"), (1 << 30, "GiB"))
    if unit <= size < 1024 * unit
}
# A cliff is a step to the next size at which the time for each byte grows this many times more than memcpy's does.
CLIFF = 2


def time_transfer(step: Callable[[], object], size: int) -> Figure:
    return time_steps(step, seconds=0.1, warm_up=1, at_least=5 if size < 256 * MIB else 2)


def touch_every_page(data: Tensor | numpy.ndarray) -> None:
    array = data.numpy() if isinstance(data, Tensor) else data
    assert array[-1::-4096].min() == 1


def time_rpc(kind: str, size: int) -> Figure:
    data = numpy.ones(size, numpy.uint8)
    sent = torch.from_numpy(data) if kind == "tensor" else data
    return time_transfer(lambda: rpc.rpc_sync("w1", touch_every_page, (sent,)), size)


def time_memcpy(size: int) -> Figure:
    source, target = memoryview(numpy.ones(size, numpy.uint8)), memoryview(numpy.ones(size, numpy.uint8))

    def step() -> None:
        target[:] = source

    return time_transfer(step, size)


def join_gloo(rank: int) -> None:
    dist.init_process_group("gloo", rank=rank, world_size=2)


def receive_by_gloo(size: int) -> None:
    """Acknowledge each tensor, up to the one that is marked as the last."""
    data, receipt = torch.ones(size, dtype=torch.uint8), torch.ones(1)
    while data.numpy()[0]:
        dist.recv(data, 0)
        dist.send(receipt, 0)


def time_gloo(size: int) -> Figure:
    data, receipt = torch.ones(size, dtype=torch.uint8), torch.ones(1)
    receiver = rpc.rpc_async("w1", receive_by_gloo, (size,))

    def step() -> None:
        dist.send(data, 1)
        dist.recv(receipt, 1)

    figure = time_transfer(step, size)
    data[0] = 0
    step()
    receiver.wait()
    return figure


def sweep_rpc(kind: str, labels: list[str]) -> dict[str, Figure]:
    return {label: time_rpc(kind, SIZES[label]) for label in labels}


def sweep_baselines(labels: list[str]) -> dict[str, dict[str, Figure]]:
    joined = rpc.rpc_async("w1", join_gloo, (1,))
    join_gloo(0)
    joined.wait()
    return {label: {"memcpy": time_memcpy(SIZES[label]), "gloo": time_gloo(SIZES[label])} for label in labels}


def steepest_step(rows: list[Row], side: str) -> Figure:
    def growth(small: Row, large: Row, key: str) -> float:
        return (large.figures[key].value / large.size) / (small.figures[key].value / small.size)

    return Figure(max(growth(a, b, side) / max(1, growth(a, b, "memcpy")) for a, b in itertools.pairwise(rows)))


def run(bench: Bench) -> Iterator[Row]:
    chosen = {kind: [s for s in SIZES if bench.chosen([f"{kind}_{s}"])] for kind in ("tensor", "numpy")}
    if not (all_labels := [label for label in SIZES if any(label in labels for labels in chosen.values())]):
        return
    side_name, side = next(iter(bench.sides.items()))
    baselines = side.run(Job(sweep_baselines, (all_labels,)))
    for link, (kind, labels) in itertools.product(bench.links, chosen.items()):
        if not labels:
            continue
        measured = bench.measure(Job(sweep_rpc, (kind, labels)), link, against_torch=kind == "tensor")
        rows = [
            Row("sweep", f"{kind}_{label}", link, "µs", figures | baselines[label], size=SIZES[label])
            for label, figures in measured.items()
        ]
        yield from rows
        if len(rows) > 1:
            yield Row(
                "sweep", f"{kind}_steepest_step", link, "x", {side_name: steepest_step(rows, side_name)}, limit=CLIFF
            )
