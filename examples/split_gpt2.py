"""Fine-tune distilgpt2 with its blocks split over two workers, and compare each loss with a single-process run.

    farcall run python examples/split_gpt2.py

The model (350 MB) comes from the Hugging Face hub, and the text is Python's own language reference. The exit
status is 0 if the losses match.
"""

import math
import os
import socket
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed.autograd as dist_autograd
from torch import Tensor, nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer
from transformers import AutoTokenizer, GPT2LMHeadModel
from transformers.utils.logging import disable_progress_bar

MODEL = "distilbert/distilgpt2"
FRONT_BLOCKS = 3  # of 6. The front also keeps the embedding and the head, which share their weights.
STEPS, BATCH_SIZE, TOKENS = 8, 2, 64
LEARNING_RATE = 5e-5
TOLERANCE = 1e-5


def load_model() -> GPT2LMHeadModel:
    # Dropout is off, since two processes cannot draw the random numbers that one would.
    return GPT2LMHeadModel.from_pretrained(MODEL).eval()


def load_batches() -> Tensor:
    count = STEPS * BATCH_SIZE * TOKENS
    text = " ".join(topics["specialnames"].split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=count)["input_ids"]
    return torch.tensor(tokens).view(STEPS, BATCH_SIZE, TOKENS)


def loss_of(model: GPT2LMHeadModel, batch: Tensor) -> Tensor:
    logits = model(batch, use_cache=False).logits
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())


class BackBlocks:
    """The later blocks, on the worker "back"."""

    def __init__(self) -> None:
        self.blocks = load_model().transformer.h[FRONT_BLOCKS:]

    def forward(self, hidden: Tensor, *args, **kwargs) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden, *args, **kwargs)
        return hidden

    def parameter_references(self) -> list[rpc.RRef]:
        return [rpc.RRef(parameter) for parameter in self.blocks.parameters()]


class CallBackBlocks(nn.Module):
    """Takes the place of the later blocks in the front's model."""

    def __init__(self, back: rpc.RRef) -> None:
        super().__init__()
        self.back = back

    def forward(self, *args, **kwargs) -> Tensor:
        return self.back.rpc_sync().forward(*args, **kwargs)


def train_in_one_process(batches: Tensor) -> list[float]:
    model, losses = load_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for batch in batches:
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_split_and_compare(batches: Tensor, expected_losses: list[float]) -> bool:
    model, back = load_model(), rpc.remote("back", BackBlocks)
    model.transformer.h = nn.ModuleList([*model.transformer.h[:FRONT_BLOCKS], CallBackBlocks(back)])
    parameters = [rpc.RRef(parameter) for parameter in model.parameters()] + back.rpc_sync().parameter_references()
    optimizer = DistributedOptimizer(torch.optim.AdamW, parameters, lr=LEARNING_RATE)
    all_match = True
    for step, (batch, expected) in enumerate(zip(batches, expected_losses, strict=True), start=1):
        with dist_autograd.context() as context:
            loss = loss_of(model, batch)
            dist_autograd.backward(context, [loss])
            optimizer.step(context)
        print(f"step {step}  two workers {loss.item():.6f}  one process {expected:.6f}", flush=True)
        all_match &= math.isclose(loss.item(), expected, rel_tol=TOLERANCE)
    print("the losses match" if all_match else "the losses differ")
    return all_match


def run_worker(rank: int) -> None:
    disable_progress_bar()
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))  # the two workers share this machine
    rpc.init_rpc(["front", "back"][rank], rank=rank, world_size=2)
    succeeded = True
    if rank == 0:
        batches = load_batches()
        succeeded = train_split_and_compare(batches, train_in_one_process(batches))
    rpc.shutdown()
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
    torch.multiprocessing.start_processes(run_worker, nprocs=2, start_method="fork")
