"""New weights for many workers, by `share` and `weights.load`, beside gloo's broadcast. The snapshot is timed too.

On one host the weights are 256 MiB in 144 tensors. Between hosts they are 32 MiB, and each uplink has 1 Gbit/s.
"""

import itertools
from collections.abc import Callable, Iterator

import psutil
import torch
import torch.distributed as dist
from torch.distributed import rpc

import farcall
from benchmarks.bench import Bench
from benchmarks.hosts import can_make_hosts
from benchmarks.meters import MIB, nothing, time_steps
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]

# Elements in each tensor.
MODEL = [8 << 20] + [1 << 20] * 48 + [1 << 18] * 31 + [1 << 12] * 64
LAYER = [32 * MIB // 4]
BYTES = 4 * sum(MODEL)
mine, kept = {}, []


def on_all(function: Callable[..., object], *args: object, but_w0: bool = False) -> list[object]:
    workers = [worker for worker in farcall.rpc.get_worker_infos() if worker.id or not but_w0]
    return farcall.rpc.wait_all([rpc.rpc_async(worker, function, args) for worker in workers])


def make_weights(sizes: list[int]) -> None:
    mine.update({f"p{index}": torch.ones(size) for index, size in enumerate(sizes)})


def own_share_of_memory() -> int:
    return psutil.Process().memory_full_info().pss


def time_and_copies(step: Callable[[], object], before: int) -> tuple[Figure, Figure]:
    """The time of a step, and by how many copies of the model the group has then grown."""
    return time_steps(step, at_least=9), Figure((sum(on_all(own_share_of_memory)) - before) / BYTES)


def load(version: rpc.RRef, turn: int) -> None:
    places = [tensor.data_ptr() for tensor in mine.values()]
    farcall.weights.load(mine, version)
    assert places == [tensor.data_ptr() for tensor in mine.values()]
    assert all(tensor.numpy()[-1] == turn for tensor in mine.values())


def join_gloo() -> None:
    dist.init_process_group("gloo", rank=rpc.get_worker_info().id, world_size=len(farcall.rpc.get_worker_infos()))


def broadcast() -> None:
    for work in [dist.broadcast(tensor, 0, async_op=True) for tensor in mine.values()]:
        work.wait()


def push(sizes: list[int]) -> dict[str, Figure]:
    on_all(make_weights, sizes)
    turns = itertools.count(2)

    def step() -> None:
        turn = next(turns)
        for tensor in mine.values():
            tensor.numpy()[-1] = turn
        on_all(load, farcall.rpc.share(mine), turn, but_w0=True)

    time, copies = time_and_copies(step, sum(on_all(own_share_of_memory)))
    one = time_steps(lambda: rpc.rpc_sync(1, nothing, (mine,)), at_least=3, warm_up=1)
    on_all(join_gloo)
    return {"farcall": time, "copies": copies, "one": one, "gloo": time_steps(lambda: on_all(broadcast), warm_up=1)}


def read(reference: rpc.RRef) -> None:
    kept.clear()
    kept.append(reference.to_here())
    assert kept[0].numpy()[::1024].min() == 1


def read_together(is_shared: bool) -> tuple[Figure, Figure]:
    value = torch.ones(BYTES // 4)
    before = sum(on_all(own_share_of_memory))
    reference = farcall.rpc.share(value) if is_shared else rpc.RRef(value)
    return time_and_copies(lambda: on_all(read, reference, but_w0=True), before)


def run(bench: Bench) -> Iterator[Row]:
    if (side := bench.sides.get("farcall")) is None:
        return

    def faster(case: str, link: str, ours: Figure, rival: str, theirs: Figure, target: float) -> Row:
        return Row("weights", case, link, "µs", {"farcall": ours, rival: theirs}, target=target, rival=rival)

    for count in (1, 4):
        for case in bench.chosen([f"push_to_{count}"]):
            figures = side.run(Job(push, (MODEL,), size=count + 1))
            yield faster(case, "local", figures["farcall"], "gloo", figures["gloo"], 3)
            yield Row("weights", f"{case}_copies", "local", "x", {"farcall": figures["copies"]}, limit=2.2)
    for case in bench.chosen(["four_readers"]):
        (time, copies), (plain, _) = (side.run(Job(read_together, (shared,), size=5)) for shared in (True, False))
        yield faster(case, "local", time, "RRef", plain, 15)
        yield Row("weights", f"{case}_copies", "local", "x", {"farcall": copies}, limit=1.15)
    for case in bench.chosen(["seven_hosts"] if can_make_hosts() else []):
        figures = side.run(Job(push, (LAYER,), size=8, uplink="1gbit"))
        yield faster(case, "far", figures["farcall"], "gloo", figures["gloo"], 4)
        slowdown = Figure(figures["farcall"].value / figures["one"].value)
        yield Row("weights", f"{case}_against_one", "far", "x", {"farcall": slowdown}, limit=1.35)
