"""Everything to run on a machine with a GPU: the tests marked `gpu`, and then the timings. It ends within 8 minutes.

    python tests/gpu/check.py

It needs farcall, torch, pytest and this folder of tests, and one GPU is enough. It exits with 0 if every test passed
and every target was met.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
# Seconds.
TEST_LIMIT, TIMING_LIMIT = 330, 130
# Each test starts CUDA in two new processes, which takes longer than the test.
MOST_SHARES = 8


def run_together(commands, limit):
    """Print each command's output, and give whether they all succeeded within `limit` seconds."""
    end = time.monotonic() + limit
    succeeded = True
    with contextlib.ExitStack() as logs:
        started = []
        for command in commands:
            log = logs.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            started.append((subprocess.Popen(command, stdout=log, stderr=log, process_group=0), log))
        for process, log in started:
            try:
                process.wait(max(0, end - time.monotonic()))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                log.write(f"\nstopped after {limit} s\n")
            succeeded &= process.wait() == 0
            log.seek(0)
            print(log.read(), flush=True)
    return succeeded


def main():
    shares = min(MOST_SHARES, len(os.sched_getaffinity(0)))
    # The settings are given here, since the project's file of them need not have come along.
    pytest = [sys.executable, "-u", "-m", "pytest", "-c", os.devnull, f"--rootdir={TESTS}", f"--confcutdir={TESTS}"]
    pytest += ["-p", "no:cacheprovider", "-o", "markers=gpu\nslow", "-m", "gpu", "-q", "-rfEs", "--tb=short"]
    pytest += [TESTS / "gpu", TESTS / "channels"]
    passed = run_together([[*pytest, f"--share={share}/{shares}"] for share in range(shares)], TEST_LIMIT)
    met = run_together([[sys.executable, "-u", TESTS / "gpu" / "timing.py"]], TIMING_LIMIT)
    print(f"tests: {'passed' if passed else 'FAILED'}; timings: {'fine' if met else 'FAILED or MISSED'}")
    return 0 if passed and met else 1


if __name__ == "__main__":
    sys.exit(main())
