"""Train a digit classifier with one parameter server and two trainers. This is ordinary torch.distributed.rpc code.

    farcall run python examples/parameter_server.py
    farcall run torchrun --nproc-per-node=3 examples/parameter_server.py

The data is the set of handwritten digits that ships in scikit-learn. The exit status is 0 if the model ends
above 95% accuracy on digits that it has not seen.
"""

import os
import socket
import sys
import threading

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed import rpc
from torch.futures import Future

EPOCHS = 20
BATCH_SIZE = 32
HELD_OUT = 357  # a fifth of the 1,797 digits
GOAL = 0.95


def digits() -> tuple[Tensor, Tensor]:
    """Every image with its label, shuffled alike on every worker. The first HELD_OUT are never trained on."""
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


class ParameterServer:
    """Holds the model, and takes one step whenever it has a gradient from every trainer."""

    def __init__(self, trainer_count: int) -> None:
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.005)
        self.trainer_count = trainer_count
        self.lock = threading.Lock()
        self.reports: list[list[Tensor]] = []
        self.next_weights: Future[dict[str, Tensor]] = Future()

    def weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    def report(self, gradients: list[Tensor]) -> Future[dict[str, Tensor]]:
        with self.lock:
            answer = self.next_weights
            self.reports.append(gradients)
            if len(self.reports) == self.trainer_count:
                for parameter, *shares in zip(self.model.parameters(), *self.reports, strict=True):
                    parameter.grad = torch.stack(shares).mean(dim=0)
                self.optimizer.step()
                self.reports, self.next_weights = [], Future()
                answer.set_result(self.weights())
            return answer


@rpc.functions.async_execution
def trade_gradients_for_weights(server: rpc.RRef, gradients: list[Tensor]) -> Future[dict[str, Tensor]]:
    """Answers when the future completes, so no thread on the server waits for the slower trainer."""
    return server.local_value().report(gradients)


class Trainer:
    """Computes gradients on its own share of the training digits."""

    def __init__(self, server: rpc.RRef, index: int, trainer_count: int) -> None:
        images, labels = digits()
        size = (len(labels) - HELD_OUT) // trainer_count  # equal shares keep the trainers in step
        share = slice(HELD_OUT + index * size, HELD_OUT + (index + 1) * size)
        self.images, self.labels = images[share], labels[share]
        self.shuffler = torch.Generator().manual_seed(index)
        self.server = server
        self.model = make_model()
        self.model.load_state_dict(server.rpc_sync().weights())

    def run_epoch(self) -> float:
        losses = []
        for batch in torch.randperm(len(self.labels), generator=self.shuffler).split(BATCH_SIZE):
            loss = nn.functional.cross_entropy(self.model(self.images[batch]), self.labels[batch])
            gradients = list(torch.autograd.grad(loss, list(self.model.parameters())))
            weights = rpc.rpc_sync(self.server.owner(), trade_gradients_for_weights, args=(self.server, gradients))
            self.model.load_state_dict(weights)
            losses.append(loss.item())
        return sum(losses) / len(losses)


class Job:
    """The server's view of training. Ranks 1 and up are the trainers."""

    def __init__(self, trainer_count: int) -> None:
        torch.manual_seed(0)
        self.server = ParameterServer(trainer_count)
        server = rpc.RRef(self.server)
        self.trainers = [rpc.remote(1 + n, Trainer, args=(server, n, trainer_count)) for n in range(trainer_count)]
        self.images, self.labels = (tensor[:HELD_OUT] for tensor in digits())

    def run_epoch(self) -> float:
        losses = torch.futures.wait_all([trainer.rpc_async().run_epoch() for trainer in self.trainers])
        return sum(losses) / len(losses)

    def accuracy(self) -> float:
        return (self.server.model(self.images).argmax(dim=1) == self.labels).float().mean().item()


def train(trainer_count: int) -> bool:
    job = Job(trainer_count)
    for epoch in range(1, EPOCHS + 1):
        loss = job.run_epoch()
        print(f"epoch {epoch:2}/{EPOCHS}  loss {loss:.3f}  held-out accuracy {job.accuracy():.1%}", flush=True)
    succeeded = job.accuracy() > GOAL
    print(f"{job.accuracy():.1%} of {HELD_OUT} held-out digits: {'above' if succeeded else 'not above'} {GOAL:.0%}")
    return succeeded


def run_worker(rank: int, world_size: int) -> None:
    if world_size < 2:
        sys.exit("this needs at least two processes: a server and a trainer")
    torch.set_num_threads(1)
    rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=world_size)
    succeeded = rank != 0 or train(world_size - 1)
    rpc.shutdown()  # where the trainers serve calls until the server is done
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
            os.environ.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
        torch.multiprocessing.start_processes(run_worker, args=(3,), nprocs=3, start_method="fork")
