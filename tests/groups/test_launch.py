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
from harness import DEADLINE, peek, post, status, until, wait_for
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


@pytest.mark.slow
def test_a_script_runs_its_functions_with_the_callees_globals(cluster, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(PROGRAM)
    cluster.run(sys.executable, script)


@pytest.mark.slow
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
    with pytest.raises(ValueError, match="on_death must be 'stop', 'continue' or 'restart'"):
        rpc.launch(idle, 1, on_death="ignore")
    with pytest.raises(ValueError, match="max_restarts must be at least 0"):
        rpc.launch(idle, 1, max_restarts=-1)


def test_a_workers_exception_reaches_a_launcher_that_has_never_been_a_worker(cluster):
    cluster.run(sys.executable, PROGRAMS / "launch_that_raises.py")


def count_run(rank):
    """How often `main` has begun with this rank, this time included."""
    runs = int(peek(f"runs{rank}") or 0) + 1
    post(f"runs{rank}", str(runs))
    return runs


def kill(rank):
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(rank, os._exit, (3,))


@pytest.mark.parametrize("victim", [0, 1])
def test_under_continue_a_dead_ranks_result_is_its_error(cluster, victim):
    def main(rank):
        if rank == 2:
            kill(victim)
            return rpc.rpc_sync(1 - victim, abs, (-7,))
        return "served"

    results = cluster.worker().do(launch, main, 3, on_death="continue")
    lost = results.pop(victim)
    assert type(lost) is rpc.WorkerLostError
    assert (lost.worker, lost.cause) == (f"worker{victim}", "it exited with status 3")
    assert results == ["served", 7]


class DeadlyOptions(rpc.TensorPipeRpcBackendOptions):
    """They end rank 1's first process in `init_rpc`."""

    def __getattribute__(self, name):
        if name == "init_method" and os.environ.get("RANK") == "1" and peek("died") is None:
            post("died")
            os._exit(3)
        return super().__getattribute__(name)


def test_under_continue_a_death_that_keeps_the_group_from_forming_stops_all(cluster):
    with pytest.raises(rpc.RpcError, match="worker1 exited with status 3 before the group had formed"):
        cluster.worker().do(lambda: launch(abs, 2, options=DeadlyOptions(), on_death="continue"))


def test_under_restart_it_does_not(cluster):
    assert cluster.worker().do(lambda: launch(abs, 2, options=DeadlyOptions(), on_death="restart")) == [0, 1]
    assert peek("died") is not None


@pytest.mark.parametrize(("victim", "shuts_down"), [(0, False), (1, True)], ids=["have returned", "are in shutdown"])
def test_under_restart_a_successor_runs_main_again_though_the_others(cluster, victim, shuts_down):
    def main(rank):
        runs, others = count_run(rank), {0, 1, 2} - {rank}
        if rank == victim:
            until(lambda: all(rpc.rpc_sync(other, status)["in_shutdown"] for other in others))
            if runs < 3:
                os.kill(os.getpid(), signal.SIGKILL)
        name = rpc.get_worker_info().name
        if shuts_down:
            rpc.shutdown()
        return name, runs

    results = cluster.worker().do(launch, main, 3, on_death="restart")
    assert results == [(f"worker{rank}", 3 if rank == victim else 1) for rank in range(3)]


def test_a_worker_that_dies_just_before_the_last_main_returns_is_restarted(cluster):
    def main(rank):
        if rank == 0:
            until(lambda: rpc.rpc_sync(1, status)["in_shutdown"])
            kill(1)
        return count_run(rank)

    assert cluster.worker().do(launch, main, 2, on_death="restart") == [1, 2]


def test_each_rank_is_restarted_at_most_max_restarts_times(cluster):
    def main(rank):
        runs = count_run(rank)
        if rank == 0 and runs == 3:
            idle(rank)
        if rank == 1:
            wait_for("pid0")
        os._exit(3)

    with pytest.raises(rpc.RpcError, match=r"worker1 exited with status 3 with no restart left \(max_restarts=2\)"):
        cluster.worker().do(launch, main, 2, on_death="restart", max_restarts=2)
    assert (peek("runs0"), peek("runs1")) == ("3", "3")
    assert is_gone(0)


def test_a_successor_does_not_wait_for_workers_that_have_left(cluster):
    def main(rank):
        if rank == 0:
            wait_for("joined")
            rpc.shutdown(graceful=False)
            post("left")
        else:
            post("joined")
            wait_for("left")
            os._exit(3)

    with pytest.raises(rpc.RpcError, match="worker1 died, and has no group to join again"):
        cluster.worker().do(launch, main, 2, on_death="restart")


@pytest.mark.parametrize("on_death", ["continue", "restart"])
def test_an_exception_from_main_still_stops_all(cluster, on_death):
    def main(rank):
        if rank == 0:
            idle(rank)
        wait_for("pid0")
        count_run(rank)
        raise KeyError("key")

    with pytest.raises(KeyError, match="On worker1"):
        cluster.worker().do(launch, main, 2, on_death=on_death)
    assert is_gone(0)
    assert peek("runs1") == "1"
