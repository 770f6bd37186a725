"""Real jobs end to end, computation included."""

import pickle
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed import rpc

from benchmarks.bench import Bench
from benchmarks.meters import time_steps
from benchmarks.results import Figure, Row
from benchmarks.sides import Job

__all__ = ["run"]


def time_parameter_server() -> dict[str, Figure]:
    from examples import parameter_server

    job = parameter_server.Job(trainer_count=2)
    return {"step": time_steps(job.run_epoch, warm_up=1)}


class ReplayBuffer:
    """A ring of 100,000 transitions, with observations and actions the size of MuJoCo's Humanoid."""

    def __init__(self) -> None:
        self.columns = transitions(100_000)
        self.written = 0

    def extend(self, batch: dict[str, Tensor]) -> None:
        rows = (self.written + torch.arange(len(batch["reward"]))) % len(self.columns["reward"])
        for name, column in self.columns.items():
            column[rows] = batch[name]
        self.written += len(rows)

    def sample(self, count: int) -> dict[str, Tensor]:
        rows = torch.randint(len(self.columns["reward"]), (count,))
        return {name: column.index_select(0, rows) for name, column in self.columns.items()}


def transitions(count: int) -> dict[str, Tensor]:
    widths = {"observation": 348, "action": 17, "reward": 1, "next_observation": 348, "done": 1}
    return {name: torch.ones(count, width) for name, width in widths.items()}


def time_replay_buffer() -> dict[str, Figure]:
    buffer, fresh = rpc.remote("w1", ReplayBuffer), transitions(16)

    def step() -> None:
        buffer.rpc_sync().extend(fresh)
        assert buffer.rpc_sync().sample(256)["reward"].sum() == 256

    return {"step": time_steps(step)}


def pickled_resnet18() -> bytes:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return pickle.dumps(ResNetForImageClassification(config).state_dict())


def load_weights(state: dict[str, Tensor], into: rpc.RRef) -> None:
    for name, tensor in into.local_value().items():
        tensor.copy_(state[name])


def time_state_dict(pickled: bytes) -> dict[str, Figure]:
    state, replica = pickle.loads(pickled), rpc.remote("w1", pickle.loads, (pickled,))
    return {"step": time_steps(lambda: rpc.rpc_sync("w1", load_weights, (state, replica)))}


JOBS = {
    # torch's optimizers import dynamo when first made.
    "parameter_server_epoch": lambda: Job(
        time_parameter_server, size=3, preload=["examples.parameter_server", "torch._dynamo"]
    ),
    "replay_buffer_add_16_sample_256": lambda: Job(time_replay_buffer),
    "resnet18_state_dict": lambda: Job(time_state_dict, (pickled_resnet18(),)),
}


def run(bench: Bench) -> Iterator[Row]:
    for case in bench.chosen(JOBS):
        job = JOBS[case]()
        for link in bench.links:
            yield Row("jobs", case, link, "µs", bench.measure(job, link)["step"], target=1)
