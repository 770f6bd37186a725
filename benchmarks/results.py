"""What the benchmark finds, and how it is stored."""

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import psutil

__all__ = ["Figure", "Results", "Row", "describe_machine"]


@dataclass
class Figure:
    """One measurement, of which less is better. For a timing, `value` is the median and all are microseconds."""

    value: float
    p99: float | None = None
    cpu: float | None = None  # of all the workers together


@dataclass
class Row:
    """One case over one link. `figures` is keyed by "farcall", "torch" or the name of a baseline."""

    section: str
    case: str
    link: str
    unit: str
    figures: dict[str, Figure]
    target: float | None = None  # how many times faster than its rival farcall must be
    limit: float | None = None  # what farcall's value must not exceed
    size: int | None = None  # bytes, in the sweep
    rival: str = "torch"  # the figure that farcall's is compared with

    @property
    def speedup(self) -> float | None:
        if self.unit != "µs" or not {"farcall", self.rival} <= self.figures.keys():
            return None
        return self.figures[self.rival].value / self.figures["farcall"].value

    @property
    def falls_short(self) -> bool:
        if self.limit is not None and "farcall" in self.figures:
            return self.figures["farcall"].value > self.limit
        return self.target is not None and self.speedup is not None and self.speedup < self.target


@dataclass
class Results:
    command: str
    machine: str
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text())
        for row in stored["rows"]:
            row["figures"] = {side: Figure(**figure) for side, figure in row["figures"].items()}
        return cls(stored["command"], stored["machine"], [Row(**row) for row in stored["rows"]])


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )
