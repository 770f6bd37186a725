"""What mutual TLS costs: some of the core cases over TCP with it and without. The certificates need `openssl`."""

import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.bench import Bench
from benchmarks.results import Figure, Row
from benchmarks.sections.compare import time_cases
from benchmarks.sides import Job

__all__ = ["run"]

CASES = ["call", "call_pipelined", "swap_4KiB", "swap_1MiB", "swap_64MiB"]
PLAIN = "plain TCP"


def make_certificates(folder: Path) -> dict[str, str]:
    """The variables that turn TLS on."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    for name, signing in (("ca", ""), ("worker", "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE")):
        command = f"{new} -subj /CN={name} -out {name}.pem -keyout {name}.key {signing}"
        subprocess.run(shlex.split(command), cwd=folder, check=True, capture_output=True)
    files = {"CERT": "worker.pem", "KEY": "worker.key", "CA": "ca.pem"}
    return {f"FARCALL_TLS_{part}": str(folder / name) for part, name in files.items()}


def run(bench: Bench) -> Iterator[Row]:
    cases = [case.removeprefix("tls_") for case in bench.chosen(f"tls_{case}" for case in CASES)]
    if "farcall" not in bench.sides or "tcp" not in bench.links or not cases:
        return
    best: dict[str, dict[str, Figure]] = {case: {} for case in cases}
    with TemporaryDirectory() as folder:
        with_tls = make_certificates(Path(folder))
        variants = {"farcall": with_tls, PLAIN: dict.fromkeys(with_tls, "")}
        for variant, environment in list(variants.items()) * bench.rounds:
            job = Job(time_cases, (cases,), options={"_transports": ["tcp"]}, environment=environment)
            for case, figure in bench.sides["farcall"].run(job).items():
                best[case][variant] = min(best[case].get(variant, figure), figure, key=lambda found: found.value)
    for case, figures in best.items():
        yield Row("tls", f"tls_{case}", "tcp", "µs", figures, rival=PLAIN)
