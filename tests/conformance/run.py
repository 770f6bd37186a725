"""Run the RPC test suite that ships inside the torch wheel, on farcall or on torch's own RPC.

Each row of tests.tsv holds a tier, a test and, for some, the reason for the tier. The tiers calls, rrefs, dynamic
and training must pass, and run by default. The tier cuda needs GPUs or tests/cudasim/run, sparse needs real ones,
and internals tests torch's implementation
rather than its behaviour. Workers are forked from this process, so no test pays for importing torch.
"""

import argparse
import gc
import multiprocessing
import os
import re
import select
import signal
import sys
import tempfile
import time
import traceback
import unittest
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn

TESTS = Path(__file__).with_name("tests.tsv")
REQUIRED_TIERS = ["calls", "rrefs", "dynamic", "training"]
TORCH_SUITES = "torch.testing._internal.distributed"
SKIPPED = 77


def switch_to_farcall() -> None:
    import_module("farcall").install()
    rpc, autograd = import_module("torch.distributed.rpc"), import_module("torch.distributed.autograd")
    for function in (rpc.init_rpc, rpc.rpc_sync, autograd.backward):
        if not function.__module__.startswith("farcall"):
            sys.exit(f"{function.__name__} still comes from {function.__module__}")


def load_test(test_id: str) -> unittest.TestCase:
    """Build one test from an id such as rpc.rpc_test:RpcTest.test_add."""
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    class Forked(MultiProcessTestCase):
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _check_return_codes(self, *args: object) -> None:
            super()._check_return_codes(*args)  # looks only at rank 0 for a crash
            codes = [process.exitcode for process in self.processes]
            self.assertFalse(any(code < 0 for code in codes), f"a worker died by a signal: {codes}")

    module, suite, method = re.fullmatch(r"(.+):(\w+)\.(\w+)", test_id).groups()
    tests = getattr(import_module(f"{TORCH_SUITES}.{module}"), suite)
    fixture = import_module(f"{TORCH_SUITES}.rpc.tensorpipe_rpc_agent_test_fixture").TensorPipeRpcAgentTestFixture
    case = type(suite, (tests, fixture, Forked), {"__module__": __name__})
    globals()[suite] = case  # some tests pickle their own class
    return case(method)


def run_in_this_process(test_id: str, log: int) -> NoReturn:
    """Exit with status 0 only if the test ran and passed."""
    status = 1
    try:
        os.setpgid(0, 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        result = unittest.TextTestRunner().run(load_test(test_id))
        if result.wasSuccessful():
            status = SKIPPED if result.skipped else 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


@dataclass
class Verdict:
    test_id: str
    status: int
    seconds: float
    output: str


class Run:
    """One test under way, in a process group of its own. It is readable, to `select`, once the test has ended."""

    def __init__(self, test_id: str) -> None:
        self.began = time.monotonic()
        self._test_id = test_id
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            run_in_this_process(test_id, self._log.fileno())
        os.setpgid(self._pid, self._pid)  # in both processes, since either may run first
        self._pidfd = os.pidfd_open(self._pid)

    def fileno(self) -> int:
        return self._pidfd

    def end(self) -> Verdict:
        os.killpg(self._pid, signal.SIGKILL)
        _, status = os.waitpid(self._pid, 0)
        os.close(self._pidfd)
        with self._log:
            self._log.seek(0)
            return Verdict(
                self._test_id, os.waitstatus_to_exitcode(status), time.monotonic() - self.began, self._log.read()
            )


def run_all(test_ids: list[str], jobs: int, limit: float) -> Iterator[Verdict]:
    """Yield each test's verdict as it ends."""
    waiting, running = test_ids[::-1], []
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Run(waiting.pop()))
            oldest = running[0]
            ended, _, _ = select.select(running, [], [], max(0, oldest.began + limit - time.monotonic()))
            for run in ended or [oldest]:
                running.remove(run)
                yield run.end()
    finally:
        for run in running:
            run.end()


def main() -> int:
    rows = [line.split("\t") for line in TESTS.read_text().splitlines()]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--on", choices=["farcall", "torch"], default="farcall")
    parser.add_argument("--tier", nargs="+", choices=sorted({row[0] for row in rows}), default=REQUIRED_TIERS)
    parser.add_argument("-k", default="", metavar="REGEX", help="only tests whose id matches")
    parser.add_argument("-j", type=int, default=2, metavar="N", help="tests at a time")
    parser.add_argument("-v", action="store_true", help="list the tests that pass too")
    parser.add_argument("-q", action="store_true", help="leave out the output of the tests that fail")
    parser.add_argument("--allow-skips", action="store_true", help="for a machine with too few GPUs")
    parser.add_argument("--limit", type=float, default=90, metavar="SECONDS", help="after which a test has hung")
    args = parser.parse_args()
    test_ids = [test_id for tier, test_id, *_ in rows if tier in args.tier and re.search(args.k, test_id)]
    if not test_ids:
        parser.error("no test matches")
    if args.j < 1:
        parser.error("-j must be at least 1")

    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    # Without these, importing torch's suite starts CUDA here, and the forked workers cannot use it.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", TORCHINDUCTOR_TRITON_DISABLE_DEVICE_DETECTION="1")
    if "cudasim" in os.environ.get("LD_PRELOAD", ""):
        import_module("cudasim")
    if args.on == "farcall":
        switch_to_farcall()
    with warnings.catch_warnings(action="ignore"):
        import_module("torch._dynamo")  # every test's setUp would import it again
        for one_test_per_module in {test_id.split(":")[0]: test_id for test_id in test_ids}.values():
            load_test(one_test_per_module)
    # A collection in a forked worker would write to every object, and so copy all of this process's memory.
    gc.freeze()

    words = {0: "ok", SKIPPED: "skip" if args.allow_skips else "FAIL"}
    counts = Counter[str]()
    for verdict in run_all(test_ids, args.j, args.limit):
        word = words.get(verdict.status, "FAIL")
        counts[word] += 1
        if args.v or word == "FAIL":
            print(f"{word}\t{verdict.test_id}\t{verdict.seconds:.1f} s")
        if word == "FAIL" and not args.q:
            print(verdict.output[-4000:])
    print(f"{counts['ok']} passed, {counts['FAIL']} failed" + (f", {counts['skip']} skipped" if counts["skip"] else ""))
    return 1 if counts["FAIL"] else 0


if __name__ == "__main__":
    sys.exit(main())
