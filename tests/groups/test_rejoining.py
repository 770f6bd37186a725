"""Workers that come, go and come back, in dynamic groups and in those of fixed size."""

import os

import pytest
import torch.distributed as dist

from farcall import rpc
from harness import init, post, shut_down, until, wait_for

SIZE = 5


@pytest.fixture(params=[SIZE, None], ids=["fixed", "dynamic"])
def size(request):
    return request.param


def start_together(cluster, ranks, size):
    workers = {rank: cluster.worker(f"w{rank}") for rank in ranks}
    for rank, worker in workers.items():
        worker.start(init, rank, size)
    for worker in workers.values():
        worker.result()
    return workers


def replace(cluster, workers, ranks, size):
    for rank in ranks:
        workers[rank].kill()
    workers.update(start_together(cluster, ranks, size))


def everyone():
    try:
        return {info.id: rpc.rpc_sync(info.name, os.getpid) for info in rpc.get_worker_infos()}
    except rpc.WorkerLostError:
        return None


def check_that_each_reaches_all(workers):
    pids = {rank: worker.pid for rank, worker in workers.items()}
    for worker in workers.values():
        until(lambda worker=worker: worker.do(everyone) == pids, f"{worker.name} to reach the others")


def serve_a_store():
    global store
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False)


@pytest.mark.parametrize("launcher", [False, True], ids=["rank 0's store", "a launcher's store"])
@pytest.mark.slow
def test_any_workers_can_crash_and_come_back_at_once(cluster, monkeypatch, size, launcher):
    if launcher:
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        cluster.worker("launcher").do(serve_a_store)
    workers = start_together(cluster, range(SIZE), size)
    for ranks in ([1], [2, 3, 4], [0], [0, 1, 2], [0], [1, 2, 3, 4], [0, 1, 2, 3]):
        replace(cluster, workers, ranks, size)
        check_that_each_reaches_all(workers)
    shut_down(*workers.values())


def test_workers_that_come_back_through_different_members_find_each_other(cluster, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    cluster.worker("launcher").do(serve_a_store)
    workers = start_together(cluster, range(SIZE), SIZE)
    workers.pop(0).kill()
    for ranks in ([1, 3], [2, 4], [1, 2]) * 2:
        replace(cluster, workers, ranks, SIZE)
        one, other = ranks
        assert workers[one].do(rpc.rpc_sync, other, os.getpid) == workers[other].pid
        check_that_each_reaches_all(workers)


def test_a_restarted_rank_0_joins_the_survivors_rather_than_founding_a_group(cluster):
    workers = start_together(cluster, range(2), 2)
    for _ in range(3):
        replace(cluster, workers, [0], 2)
        check_that_each_reaches_all(workers)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_can_leave_and_come_back_in_the_same_process(cluster, size, rank):
    workers = start_together(cluster, range(SIZE), size)
    workers[rank].do(rpc.shutdown, graceful=False)
    workers[rank].do(init, rank, size)
    check_that_each_reaches_all(workers)


def enter_shutdown(rank):
    post(f"w{rank} enters")
    rpc.shutdown()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_can_come_back_while_others_wait_in_shutdown(cluster, victim):
    workers = start_together(cluster, range(4), 4)
    waiting = [1 - victim, 2]
    for rank in waiting:
        workers[rank].start(enter_shutdown, rank)
        wait_for(f"w{rank} enters")
    replace(cluster, workers, [victim], 4)
    workers[3].start(rpc.shutdown)
    assert workers[victim].do(everyone) == {rank: worker.pid for rank, worker in workers.items()}
    assert not any(workers[rank].done() for rank in [*waiting, 3])
    workers[victim].start(rpc.shutdown)
    for worker in workers.values():
        worker.result()


def join_and_list(rank):
    init(rank, None)
    # The agent's own list comes first, since `get_worker_infos` contacts the members.
    known = sorted(info.id for info in dist.rpc.api._get_current_rpc_agent().get_worker_infos())
    return known, [info.id for info in rpc.get_worker_infos()]


def test_a_newcomer_to_a_dynamic_group_lists_those_that_were_there_at_once(cluster):
    members = {}
    for rank, leaving in [(0, None), (3, None), (1, None), (5, 3), (2, None), (3, 1), (4, None)]:
        members[rank] = cluster.worker(f"w{rank}")
        assert members[rank].do(join_and_list, rank) == (sorted(members), sorted(members))
        if leaving is not None:
            members.pop(leaving).do(rpc.shutdown)


def visit_and_list(rank, residents):
    for _ in range(5):
        for listed in join_and_list(rank):
            assert {*residents, rank} <= set(listed)
        rpc.shutdown()


def test_a_newcomer_lists_those_that_were_there_while_others_come_and_go(cluster, transport):
    residents = range(len(cluster.group(3, dynamic=True, transport=transport)))
    visitors = [cluster.worker() for _ in range(4)]
    for rank, visitor in enumerate(visitors, len(residents)):
        visitor.start(visit_and_list, rank, residents)
    for visitor in visitors:
        visitor.result()


def come_and_go(rank):
    for _ in range(10):
        init(rank, None)
        assert f"w{rank}" in [info.name for info in rpc.rpc_sync("w0", rpc.get_worker_infos)]
        rpc.shutdown()


def test_workers_join_and_leave_a_dynamic_group_concurrently(cluster):
    [hub] = cluster.group(1, dynamic=True)
    visitors = [cluster.worker() for _ in range(4)]
    for rank, visitor in enumerate(visitors, 1):
        visitor.start(come_and_go, rank)
    for visitor in visitors:
        visitor.result()
    check_that_each_reaches_all({0: hub})


def test_of_several_that_want_one_name_at_once_exactly_one_gets_it(cluster):
    [hub] = cluster.group(1, dynamic=True)
    rivals = [cluster.worker() for _ in range(4)]
    for rank, rival in enumerate(rivals, 1):
        rival.start(init, rank, None, name="wanted")
    [winner] = [rival for rival in rivals if rival.error() is None]
    assert hub.do(rpc.rpc_sync, "wanted", os.getpid) == winner.pid
