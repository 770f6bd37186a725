"""`farcall.rpc.launch`, from a test, a script and a session that has no file."""

import os
import signal
import sys
import textwrap

import psutil
import pytest
import torch
import torch.distributed as dist

from farcall import rpc
from harness import DEADLINE, peek, post, until, wait_for
from harness.paths import PROGRAMS

PROGRAM = textwrap.dedent("""
    from dataclasses import dataclass
    from farcall import rpc

    received = []

    @dataclass
    class Note:
        text: str

    def receive(note):
        assert isinstance(note, Note)
        received.append(note)

    def main(rank, text):
        if rank == 0:
            rpc.rpc_sync("worker1", receive, (Note(text),))
        return received

    if __name__ == "__main__":
        assert rpc.launch(main, 2, ["hello"]) == [[], [Note("hello")]]
""")


def launch(main, n, *args, **options):
    return rpc.launch(main, n, args, start_method="fork", **options)


def idle(rank):
    post(f"pid{rank}", str(os.getpid()))
    wait_for("never", timeout=10 * DEADLINE)


def is_gone(rank):
    try:
        return psutil.Process(int(peek(f"pid{rank}"))).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_results_come_back_by_rank_and_early_finishers_go_on_serving(cluster):
    def main(rank, base):
        if rank:
            return rpc.get_worker_info().name
        return sum(rpc.rpc_sync(f"worker{other}", torch.add, (base, other)) for other in (1, 2))

    total, *names = cluster.worker().do(launch, main, 3, torch.ones(2))
    assert total.tolist() == [5, 5]
    assert names == ["worker1", "worker2"]


def test_options_apply_and_a_process_group_can_meet_at_the_same_place(cluster):
    def main(rank):
        dist.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        return total.item(), rpc.get_rpc_timeout()

    options = rpc.TensorPipeRpcBackendOptions(rpc_timeout=17)
    assert cluster.worker().do(launch, main, 2, options=options) == [(3, 17), (3, 17)]


def test_main_may_be_a_coroutine_and_may_shut_down_itself(cluster):
    async def main(rank):
        result = await rpc.rpc_async(1 - rank, abs, (-5 - rank,))
        if rank == 0:
            rpc.shutdown()
        return result

    assert cluster.worker().do(launch, main, 2) == [5, 6]


def test_a_script_runs_its_functions_with_the_callees_globals(cluster, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(PROGRAM)
    cluster.run(sys.executable, script)


def test_so_does_a_session_without_a_file(cluster, tmp_path):
    (tmp_path / "typed").write_text(PROGRAM)
    with (tmp_path / "typed").open() as typed:
        cluster.run(sys.executable, "-", stdin=typed)


@pytest.mark.parametrize(
    ("fail", "kind", "message"),
    [
        (lambda: {}["key"], KeyError, "On worker1"),
        (lambda: os._exit(3), RuntimeError, "worker1 exited with status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "worker1 was killed by signal 9"),
    ],
    ids=["raises", "exits", "is killed"],
)
def test_a_failure_is_raised_and_stops_the_others(cluster, fail, kind, message):
    def main(rank):
        if rank == 0:
            idle(rank)
        wait_for("pid0")
        fail()

    with pytest.raises(kind, match=message):
        cluster.worker().do(launch, main, 2)
    assert is_gone(0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_no_worker_outlives_its_launcher(cluster, number):
    launcher = cluster.worker()
    launcher.start(launch, idle, 2)
    wait_for("pid0"), wait_for("pid1")
    launcher.process.send_signal(number)
    if number == signal.SIGINT:
        assert "KeyboardInterrupt" in str(launcher.error())
    until(lambda: is_gone(0) and is_gone(1))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="main must be a function"):
        rpc.launch(2, idle)
    with pytest.raises(ValueError, match="at least one worker"):
        rpc.launch(idle, 0)
    with pytest.raises(ValueError, match="start_method"):
        rpc.launch(idle, 1, start_method="thread")


def test_a_workers_exception_reaches_a_launcher_that_has_never_been_a_worker(cluster):
    cluster.run(sys.executable, PROGRAMS / "launch_that_raises.py")
