"""Calls between two Rust processes, beside tonic. The program is in benchmarks/rust, and is built on first use."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.results import Figure, Row

__all__ = ["run"]

CRATE = Path(__file__).parents[1] / "rust"
# How many times faster than tonic each case must be.
TARGETS = {"rust_call": {"local": 10, "tcp": 3}, "rust_swap_1MiB": {"local": 2, "tcp": 2}}
# tonic runs on each of tokio's two schedulers, and the better figure counts.
VARIANTS = {"farcall": "farcall", "tonic-single": "tonic", "tonic-multi": "tonic"}


def build() -> str:
    command = ["cargo", "build", "--quiet", "--release", "--message-format=json-render-diagnostics"]
    report = subprocess.check_output(command, cwd=CRATE)
    return next(path for line in report.splitlines() if (path := json.loads(line).get("executable")))


def time_case(program: str, variant: str, link: str, case: str) -> Figure:
    output = subprocess.check_output([program, variant, link, case.removeprefix("rust_")], timeout=60)
    return Figure(*map(float, output.split()))


def run(bench: Bench) -> Iterator[Row]:
    if "farcall" not in bench.sides or not bench.chosen(TARGETS):
        return
    program = build()
    variants = list(VARIANTS) if len(bench.sides) > 1 else ["farcall"]
    for link in bench.links:
        for case in bench.chosen(TARGETS):
            best: dict[str, Figure] = {}
            for variant in variants * bench.rounds:
                side, figure = VARIANTS[variant], time_case(program, variant, link, case)
                best[side] = min(best.get(side, figure), figure, key=lambda candidate: candidate.value)
            yield Row("rust", case, link, "µs", best, target=TARGETS[case][link], rival="tonic")
