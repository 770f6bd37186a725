"""How well a backward pass overlaps, and how many round trips a training step takes.

The pipeline has 8 micro-batches and 4 stages, each of which sleeps under a lock that stands for its device.
"""

import statistics
import threading
import time
from collections.abc import Iterator

import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc
from torch.futures import wait_all

from benchmarks.bench import Bench
from benchmarks.meters import nothing, time_steps
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

STAGES, BATCHES, STAGE_SECONDS = 4, 8, 0.02
IDEAL_SECONDS = (BATCHES + STAGES - 1) * STAGE_SECONDS
MOST_OF_IDEAL = 1.2
ONE_WAY_SECONDS = 0.005
# For each number of remote stages.
MOST_ROUND_TRIPS = {1: 3.5, 3: 7.9}
device = threading.Lock()


class Sleeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        with device:
            time.sleep(seconds)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        with device:
            time.sleep(STAGE_SECONDS)
        return gradient * 2, None


def stage(x, seconds=STAGE_SECONDS / 4):
    return Sleeping.apply(x if isinstance(x, torch.Tensor) else x.to_here(), seconds)


def stage_and_later_ones(x, rank=1):
    y = stage(x)
    return y if rank == STAGES else rpc.rpc_sync(rank + 1, stage_and_later_ones, (y, rank + 1))


def through_references(x, seconds):
    x = rpc.RRef(x)
    for rank in range(1, STAGES):
        x = rpc.remote(rank, stage, (x, seconds))
    return rpc.rpc_async(STAGES, stage, (x, seconds))


def through_the_caller(batches):
    for rank in range(1, STAGES + 1):
        batches = wait_all([rpc.rpc_async(rank, stage, (x,)) for x in batches])
    return batches


# The ways to write the forward pass.
STYLES = {
    "references": lambda batches: wait_all([through_references(x, STAGE_SECONDS / 4) for x in batches]),
    "references_at_once": lambda batches: wait_all([through_references(x, 0) for x in batches]),
    "nested_async": lambda batches: wait_all([rpc.rpc_async(1, stage_and_later_ones, (x,)) for x in batches]),
    "nested_sync": lambda batches: [rpc.rpc_sync(1, stage_and_later_ones, (x,)) for x in batches],
    "stage_by_stage": through_the_caller,
    "batch_by_batch": lambda batches: [through_the_caller([x])[0] for x in batches],
}


def backward_seconds(style: str) -> float:
    batches = [torch.ones(2, requires_grad=True) for _ in range(BATCHES)]
    with dist_autograd.context() as context:
        loss = torch.stack(STYLES[style](batches)).sum()
        began = time.perf_counter()
        dist_autograd.backward(context, [loss])
        taken = time.perf_counter() - began
        gradients = dist_autograd.get_gradients(context)
    assert [gradients[x][0] for x in batches] == [2**STAGES] * BATCHES
    return taken


def time_pipeline(style: str) -> dict[str, Figure]:
    return {style: Figure(statistics.median(backward_seconds(style) for _ in range(3)) / IDEAL_SECONDS)}


def parameter_references(layer):
    return list(map(rpc.RRef, layer.local_value().parameters()))


def count_round_trips(stages: int) -> dict[str, Figure]:
    from torch.distributed.optim import DistributedOptimizer

    layers = [rpc.remote(rank, torch.nn.Linear, (8, 8)) for rank in range(1, stages + 1)]
    parameters = [p for layer in layers for p in rpc.rpc_sync(layer.owner(), parameter_references, (layer,))]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.01)

    def train():
        with dist_autograd.context() as context:
            x = torch.ones(4, 8)
            for layer in layers:
                x = layer.rpc_sync().forward(x)
            dist_autograd.backward(context, [x.sum()])
            optimizer.step(context)

    return {"trips": Figure(time_steps(train).value / time_steps(lambda: rpc.rpc_sync(1, nothing)).value)}


def run(bench: Bench) -> Iterator[Row]:
    link = bench.links[0]
    for case in bench.chosen(f"pipeline_{style}" for style in STYLES):
        style = case.removeprefix("pipeline_")
        figures = bench.measure(Job(time_pipeline, (style,), size=STAGES + 1), link)[style]
        yield Row("training", case, link, "x", figures, limit=MOST_OF_IDEAL)
    for stages, limit in MOST_ROUND_TRIPS.items() if "farcall" in bench.sides else ():
        for case in bench.chosen([f"round_trips_{stages}_stage"]):
            job = Job(count_round_trips, (stages,), size=stages + 1, preload=["torch._dynamo"], delay=ONE_WAY_SECONDS)
            yield Row(
                "training", case, "far", "x", bench.measure(job, "local", against_torch=False)["trips"], limit=limit
            )
