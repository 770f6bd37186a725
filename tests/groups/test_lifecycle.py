"""Joining, leaving and exiting, alone and beside torch's other distributed machinery."""

import errno
import os
import re
import socket
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc

from harness import DEADLINE, init, peek, ping, post, shut_down, stall, until, wait_for
from harness.paths import PROGRAMS


@pytest.fixture
def programs_can_import_the_harness(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS.parent), prepend=os.pathsep)


def test_rank_0_names_a_rank_that_never_starts(cluster):
    first, second = cluster.worker("w0"), cluster.worker("w1")
    first.start(init, 0, 3, rpc_timeout=5)
    second.start(init, 1, 3, rpc_timeout=5)
    names_rank_2 = re.compile(r"\branks?\W{1,3}2\b", re.IGNORECASE).search
    until(lambda: first.done() or names_rank_2(first.output()), "word of rank 2", timeout=15)
    if first.done():  # it may give up, or go on waiting, since workers often start minutes apart
        error = first.error()
        assert error is not None
        assert names_rank_2(first.output() + str(error))


def test_the_same_processes_can_form_new_groups_on_the_same_port(cluster, transport):
    a, b = cluster.worker("a"), cluster.worker("b")
    for by_rank in ([a, b], [a, b], [a, b], [b, a]):
        for rank, worker in enumerate(by_rank):
            worker.start(init, rank, 2, transport=transport)
        for rank, worker in enumerate(by_rank):
            worker.result()
            assert worker.do(rpc.rpc_sync, f"w{1 - rank}", os.getpid) == by_rank[1 - rank].pid
        shut_down(a, b)


def seconds_in_shutdown(timeout):
    began = time.monotonic()
    with pytest.raises(rpc.CallTimeoutError):
        rpc.shutdown(timeout=timeout)
    return time.monotonic() - began


def test_shutdown_waits_for_a_live_peer_until_its_timeout(cluster, transport):
    *leavers, stayer = cluster.group(3, transport=transport)
    for worker in leavers:
        worker.start(seconds_in_shutdown, 2)
    for worker in leavers:
        assert worker.result(timeout=10) > 1
    stayer.do(rpc.shutdown, graceful=False)


@pytest.mark.usefixtures("programs_can_import_the_harness")
@pytest.mark.slow
def test_a_program_that_ends_with_calls_running_exits_cleanly(cluster):
    # Fresh interpreters, because a forked worker would skip the interpreter's shutdown.
    programs = [cluster.launch(sys.executable, PROGRAMS / "exit_with_calls_running.py", rank) for rank in "01"]
    for program in programs:
        output, _ = program.communicate(timeout=2 * DEADLINE)
        assert program.returncode == 0, output


@pytest.mark.slow
@pytest.mark.usefixtures("programs_can_import_the_harness")
def test_a_group_forms_again_when_torchrun_restarts_it(cluster):
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    port = f"--master-port={os.environ['MASTER_PORT']}"
    cluster.run(sys.executable, "-m", "torch.distributed.run", *options, port, PROGRAMS / "crash_on_first_attempt.py")
    assert all(peek(f"w{rank} called in attempt {attempt}") is not None for rank in "01" for attempt in "01")


def use_rpc_beside_a_process_group(rank):
    def sum_of_ranks():
        total = torch.tensor([rank + 1])
        dist.all_reduce(total)
        return total.item()

    dist.init_process_group("gloo", rank=rank, world_size=2)
    init(rank, 2)
    assert rpc.rpc_sync(1 - rank, dist.get_rank) == 1 - rank
    assert sum_of_ranks() == 3
    rpc.shutdown()
    assert sum_of_ranks() == 3
    init(rank, 2)
    dist.barrier()
    dist.destroy_process_group()
    assert rpc.rpc_sync(1 - rank, abs, (-5,)) == 5
    rpc.shutdown()


def test_rpc_and_a_process_group_share_a_port_and_each_outlives_the_other(cluster):
    workers = [cluster.worker("w0"), cluster.worker("w1")]
    for rank, worker in enumerate(workers):
        worker.start(use_rpc_beside_a_process_group, rank)
    for worker in workers:
        worker.result()


def rows():
    return torch.arange(64 * 1024.0, dtype=torch.float64).reshape(64, 1024)


def batches_from_forked_loaders():
    return torch.utils.data.DataLoader(rows(), batch_size=8, num_workers=2, multiprocessing_context="fork")


def total(batch):
    return batch.sum().item()


def load_and_total():
    return sum(map(total, batches_from_forked_loaders()))


def test_a_caller_can_fork_data_loaders_and_send_their_batches(caller):
    @caller.do
    def _():
        for _ in range(3):
            futures = [rpc.rpc_async("w1", total, (batch,)) for batch in batches_from_forked_loaders()]
            assert sum(future.wait() for future in futures) == total(rows())


def test_a_call_can_fork_data_loaders(caller):
    @caller.do
    def _():
        for _ in range(3):
            assert rpc.rpc_sync("w1", load_and_total) == total(rows())


def test_a_forked_child_cannot_call_and_does_not_hide_its_parents_death(cluster, transport):
    parent, peer = cluster.group(2, transport=transport)

    @parent.do
    def _():
        reference = rpc.remote("w1", list)
        reference.to_here()
        if os.fork() == 0:
            try:
                for use in (lambda: ping("w1"), reference.to_here):
                    with pytest.raises(RuntimeError):
                        use()
                del reference
                stall()
            finally:
                os._exit(0)
        wait_for("stalled")
        assert reference.to_here() == []

    parent.process.kill()
    peer.start(ping, "w0")
    assert "w0 is lost" in str(peer.error(timeout=10))


def start_a_relay(route):
    """Each step begins in the callback of a call that nobody waits for."""
    if route:
        rpc.rpc_async(route[0], stall).then(lambda _: rpc.rpc_async(route[0], start_a_relay, (route[1:],)))
    else:
        post("finished")


def test_graceful_shutdown_waits_for_nested_calls_and_callbacks(cluster, transport):
    workers = cluster.group(3, transport=transport)
    workers[0].do(start_a_relay, [1, 2, 0] * 20)
    for worker in workers:
        worker.start(lambda: (post(f"leaving {rpc.get_worker_info().id}"), rpc.shutdown(), peek("finished"))[-1])
    for rank in range(3):
        wait_for(f"leaving {rank}")
    post("resume")
    assert [worker.result() for worker in workers] == [""] * 3


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["leave", "join"])
def test_any_exit_function_can_make_a_call_and_a_child_that_waits_is_let_go(cluster, ending):
    assert "the last call gave 1" in cluster.run(sys.executable, PROGRAMS / "call_at_exit.py", ending)


def shut_down_and_probe_the_store():
    rpc.shutdown()
    with socket.socket() as probe:
        return probe.connect_ex((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))


def shut_down_slowly():
    """As a rank 0 that the system leaves waiting once it has said goodbye."""
    with mock.patch.object(rpc.api._get_current_rpc_agent(), "close", stall):
        rpc.shutdown()


def test_no_worker_returns_from_shutdown_while_the_store_still_answers(cluster, transport):
    first, *others = cluster.group(3, transport=transport)
    first.start(shut_down_slowly)
    for worker in others:
        worker.start(shut_down_and_probe_the_store)
    assert [worker.result() for worker in others] == [errno.ECONNREFUSED] * 2
