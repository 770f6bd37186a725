"""Two Python trainers learn to cross a maze from a replay buffer that is written in Rust.

    python examples/rust_replay.py

The buffer is crates/farcall/examples/replay_buffer.rs, which cargo builds first. Each trainer explores only half of
the maze, and knows the other half from the buffer alone. The exit status is 0 if both learn a shortest way out from
every cell.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from farcall import rpc

MAZE = """
...#...
.#.#.#.
.#...#.
.####..
...#..G
""".split()  # noqa: SIM905
CELLS = [(row, column) for row, line in enumerate(MAZE) for column, mark in enumerate(line) if mark != "#"]
GOAL = len(CELLS) - 1
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
# Where each move leads from each cell. A move into a wall leads nowhere.
NEXT = torch.tensor(
    [[CELLS.index(to if (to := (y + dy, x + dx)) in CELLS else (y, x)) for dy, dx in MOVES] for y, x in CELLS]
)
STATES = torch.eye(len(CELLS))
TRAINERS = 2
MOST_STEPS = 10_000


def explore(cells: Tensor, count: int) -> dict[str, Tensor]:
    """Random moves from some cells. Each costs 1."""
    start, action = cells[torch.randint(len(cells), (count,))], torch.randint(len(MOVES), (count,))
    end = NEXT[start, action]
    return {
        "state": STATES[start],
        "action": action,
        "reward": -torch.ones(count),
        "next_state": STATES[end],
        "done": end == GOAL,
    }


def takes_shortest_ways(values: nn.Module) -> bool:
    distances = torch.full((len(CELLS),), torch.inf)
    distances[GOAL] = 0
    for _ in CELLS:
        distances = torch.minimum(distances, 1 + distances[NEXT].amin(dim=1))
    chosen = NEXT.gather(1, values(STATES).argmax(dim=1, keepdim=True))[:, 0]
    return bool((distances[chosen] == distances - 1)[:GOAL].all())


def learn(rank: int) -> int | None:
    """Q-learning. Gives the number of steps that it took."""
    values = nn.Linear(len(CELLS), len(MOVES), bias=False)
    optimizer = torch.optim.SGD(values.parameters(), lr=0.1)
    own_half = torch.arange(GOAL).chunk(TRAINERS)[rank]
    for step in range(1, MOST_STEPS + 1):
        rpc.rpc_sync("buffer", "push", (explore(own_half, 8),))
        batch = rpc.rpc_sync("buffer", "sample", (128,))
        with torch.no_grad():
            target = batch["reward"] + values(batch["next_state"]).amax(dim=1) * ~batch["done"]
        estimate = values(batch["state"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.mse_loss(estimate, target, reduction="sum").div(2).backward()
        optimizer.step()
        if step % 50 == 0 and takes_shortest_ways(values):
            return step
    return None


def train(rank: int) -> None:
    torch.set_num_threads(1)
    rpc.init_rpc(f"trainer{rank}", rank=rank, world_size=TRAINERS + 1)
    steps = learn(rank)
    rpc.shutdown()
    if steps is None:
        sys.exit(f"trainer{rank} has not learned the maze")
    print(f"trainer{rank} takes a shortest way from all {GOAL} cells after {steps} steps")


def build_buffer(profile: str) -> str:
    command = ["cargo", "build", "-p=farcall", "--example=replay_buffer", f"--profile={profile}"]
    report = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=Path(__file__).parent)
    return next(path for line in report.splitlines() if (path := json.loads(line).get("executable")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", default="release", help="cargo's profile for the buffer; by default, %(default)s")
    program = build_buffer(parser.parse_args().profile)
    # A bound socket keeps the kernel from giving the port to anyone else, while the store can still listen on it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(holder.getsockname()[1]))
        place = {"RANK": str(TRAINERS), "WORLD_SIZE": str(TRAINERS + 1)}
        with subprocess.Popen([program], env=os.environ | place) as buffer:
            try:
                torch.multiprocessing.spawn(train, nprocs=TRAINERS)
            except BaseException:
                buffer.kill()
                raise
    return buffer.returncode


if __name__ == "__main__":
    sys.exit(main())
