"""What a section is given: the chosen sides, links and cases, and a way to run a job on each side in turn."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.results import Figure
from benchmarks.sides import Job, Side

__all__ = ["Bench"]

# Over TCP, torch's RPC runs with each of its two channel choices, and the better figure counts.
TCP_CHANNELS = {"farcall": [None], "torch": [["basic"], ["mpt_uv", "basic"]]}


@dataclass
class Bench:
    sides: dict[str, Side]
    links: list[str]
    rounds: int
    pattern: str

    def chosen(self, cases: Iterable[str]) -> list[str]:
        """Those of `cases` that the command line selects."""
        return [case for case in cases if re.search(self.pattern, case)]

    def measure(
        self, job: Job, link: str, *, rounds: int = 1, against_torch: bool = True
    ) -> dict[str, dict[str, Figure]]:
        """Run a job that gives a figure for each of some cases. Give each case's best figure on each side."""
        sides = self.sides if against_torch else dict([next(iter(self.sides.items()))])
        best: dict[str, dict[str, Figure]] = {}
        for _ in range(rounds):
            for name, side in sides.items():
                over_tcp = [{"_transports": ["uv"], "_channels": channels} for channels in TCP_CHANNELS[name]]
                for options in over_tcp if link == "tcp" else [{}]:
                    for case, figure in side.run(replace(job, options=job.options | options)).items():
                        so_far = best.setdefault(case, {}).setdefault(name, figure)
                        best[case][name] = min(so_far, figure, key=lambda candidate: candidate.value)
        return best
