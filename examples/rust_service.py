"""Eight callers update an embedding table in Rust, while that is drained and replaced.

    python examples/rust_service.py

The service is crates/farcall/examples/embedding_service.rs, which cargo builds first. A caller repeats an update only
if it was refused, and the service never looks for duplicates. The exit status is 0 if the table ends as the exact sum
of all updates: none was lost, and none applied twice.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from farcall import rpc

ROWS, WIDTH = 1024, 16
CALLERS = 8
UPDATES_PER_LIFE = 200
# Seconds for a replacement to come.
PATIENCE = 60


class Caller:
    """Adds small whole numbers, whose sums are exact in any order."""

    def __init__(self) -> None:
        self.total = torch.zeros(ROWS, WIDTH)
        self.updates = self.refusals = 0

    def call(self, function: str, *args: object) -> Any:
        end = time.monotonic() + PATIENCE
        while True:
            try:
                return rpc.rpc_sync("table", function, args)
            except rpc.WorkerLostError as error:
                if not error.refused or time.monotonic() > end:
                    raise
                self.refusals += 1
                time.sleep(0.01)

    def run(self, is_done: threading.Event) -> None:
        while not is_done.is_set():
            rows, deltas = torch.randint(ROWS, (32,)), torch.randint(1, 4, (32, WIDTH)).float()
            self.call("update", rows, deltas)
            self.total.index_add_(0, rows, deltas)
            self.updates += 1


class Service:
    def __init__(self, *command: str | Path) -> None:
        self._command = command
        self.process = subprocess.Popen(command)

    def drain(self) -> None:
        self.process.terminate()
        if status := self.process.wait(PATIENCE):
            sys.exit(f"the service has ended with status {status}")

    def replace(self) -> None:
        self.drain()
        self.process = subprocess.Popen(self._command)


def await_updates(callers: list[Caller], runs: list[Future[None]]) -> None:
    goal = sum(caller.updates for caller in callers) + UPDATES_PER_LIFE
    while sum(caller.updates for caller in callers) < goal:
        for run in filter(Future.done, runs):
            run.result()
        time.sleep(0.01)


def drive(service: Service, replacements: int) -> bool:
    callers, is_done = [Caller() for _ in range(CALLERS)], threading.Event()
    rpc.wait_for_workers(["table"], timeout=PATIENCE)
    with ThreadPoolExecutor(CALLERS) as pool:
        runs = [pool.submit(caller.run, is_done) for caller in callers]
        try:
            for _ in range(replacements):
                await_updates(callers, runs)
                service.replace()
            await_updates(callers, runs)
        finally:
            is_done.set()
    for run in runs:
        run.result()

    table = callers[0].call("look_up", torch.arange(ROWS))
    is_exact = torch.equal(table, torch.stack([caller.total for caller in callers]).sum(0))
    updates, refusals = sum(caller.updates for caller in callers), sum(caller.refusals for caller in callers)
    verdict = "each was applied once" if is_exact else "THE TABLE IS WRONG"
    print(f"{updates} updates, {replacements} replacements and {refusals} refusals: {verdict}")
    return is_exact


def build_service() -> str:
    command = ["cargo", "build", "-p=farcall", "--example=embedding_service", "--release", "--message-format=json"]
    report = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    return next(filter(None, (json.loads(line).get("executable") for line in report.splitlines())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replacements", type=int, default=5, help="how often; by default, %(default)s times")
    parser.add_argument("--program", help="the service, if it has been built")
    arguments = parser.parse_args()
    program = arguments.program or build_service()
    with socket.socket() as holder, tempfile.TemporaryDirectory() as folder:
        # Holding the port keeps it for the store.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(holder.getsockname()[1]))
        rpc.init_rpc("driver", rank=0)
        service = Service(program, Path(folder, "updates.log"))
        try:
            is_exact = drive(service, arguments.replacements)
            service.drain()
        finally:
            service.process.kill()
        rpc.shutdown()
    return 0 if is_exact else 1


if __name__ == "__main__":
    sys.exit(main())
