"""Barriers, all-gather and news of the group's members."""

import pytest
import torch

from farcall import rpc
from harness import init, post, shut_down, until, wait_for

events = []


def gather_rounds(names=None):
    rank = rpc.get_worker_info().id
    return [{name: t.item() for name, t in rpc.all_gather(torch.tensor(rank + n), names).items()} for n in range(20)]


def test_all_gather_keeps_rounds_and_subsets_apart(cluster, transport):
    workers = cluster.group(3, transport=transport)
    for worker in workers[1:]:
        worker.start(gather_rounds, ["w1", "w2"])
    for worker in workers:
        worker.start(gather_rounds)
    for worker in workers[1:]:
        assert worker.result() == [{"w1": 1 + n, "w2": 2 + n} for n in range(20)]
    for worker in workers:
        assert worker.result() == [{"w0": n, "w1": 1 + n, "w2": 2 + n} for n in range(20)]
    shut_down(*workers)


def announce_and_gather(name):
    post(name)
    return rpc.all_gather(name)


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_gather_ends_without_a_member_that_dies(cluster, dynamic, victim):
    survivors = cluster.group(3, dynamic=dynamic)
    absent = survivors.pop(victim)
    for worker in survivors:
        worker.start(announce_and_gather, worker.name)
        wait_for(worker.name)
    assert not any(worker.done() for worker in survivors)
    absent.kill()
    for worker in survivors:
        assert worker.result(timeout=10) == {other.name: other.name for other in survivors}
        worker.start(rpc.barrier)
    for worker in survivors:
        worker.result(timeout=10)


def test_a_barrier_honours_its_timeout_and_checks_its_names(caller):
    @caller.do
    def _():
        with pytest.raises(RuntimeError, match="timed out"):
            rpc.barrier(timeout=0.1)
        with pytest.raises(RuntimeError, match="nobody"):
            rpc.barrier(["w0", "nobody"])
        with pytest.raises(RuntimeError, match="cannot take part"):
            rpc.barrier(["w1"])


def observe():
    rpc.on_membership_change(lambda _: 1 / 0)
    rpc.on_membership_change(lambda event: events.append((event.worker.name, event.kind)))


def seen():
    return events


def test_a_callback_hears_of_each_change_in_order_even_if_another_raises(cluster, transport):
    hub, first = cluster.group(2, dynamic=True, transport=transport)
    hub.do(observe)
    second, successor = cluster.worker("w2"), cluster.worker("w1")
    expected = []
    for change, event in [
        (lambda: second.do(init, 2, None, transport=transport), ("w2", "joined")),
        (first.kill, ("w1", "lost")),
        (lambda: successor.do(init, 1, None, transport=transport), ("w1", "joined")),
        (lambda: shut_down(second), ("w2", "left")),
    ]:
        change()
        expected.append(event)
        until(lambda: len(hub.do(seen)) >= len(expected), f"word that {event}", timeout=10)
        assert hub.do(seen) == expected
    assert [worker.name for worker in hub.do(rpc.get_worker_infos)] == ["w0", "w1"]
