"""How far resident memory peaks above its starting level while 1 GiB travels by `rpc_sync`."""

from collections.abc import Iterator

import torch
from torch.distributed import rpc

from benchmarks.bench import Bench
from benchmarks.meters import MIB, memory, reset_peak_memory
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

LIMITS = {"1GiB_sender_peak": 64, "1GiB_receiver_peak": 1.1 * 1024}  # MiB


def measure_peaks() -> dict[str, Figure]:
    data = torch.ones(1024 * MIB, dtype=torch.uint8)
    receiver_before, sender_before = rpc.rpc_sync("w1", reset_peak_memory), reset_peak_memory()
    assert rpc.rpc_sync("w1", len, (data,)) == len(data)
    return {
        "1GiB_sender_peak": Figure((memory("VmHWM") - sender_before) / MIB),
        "1GiB_receiver_peak": Figure((rpc.rpc_sync("w1", memory, ("VmHWM",)) - receiver_before) / MIB),
    }


def run(bench: Bench) -> Iterator[Row]:
    if cases := bench.chosen(LIMITS):
        for link in bench.links:
            measured = bench.measure(Job(measure_peaks), link)
            yield from (Row("memory", case, link, "MiB", measured[case], limit=LIMITS[case]) for case in cases)
