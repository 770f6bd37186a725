"""`rpc.evict`: every member takes a worker that hangs for lost."""

import os

import pytest

from farcall import rpc
from harness import init, shut_down, stall, until, wait_for

KEPT = {}


class Pid:
    def get(self):
        return os.getpid()


def members():
    return [worker.name for worker in rpc.get_worker_infos()]


def make_an_actor():
    KEPT["actor"] = rpc.actor(["w1", "w2"], Pid, name="pid", restarts=1)
    return ask_the_actor()


def ask_the_actor():
    return KEPT["actor"].rpc_sync().get()


def test_a_hung_worker_is_lost_to_all_so_its_calls_fail_and_its_actor_restarts(cluster, transport):
    creator, hung, spare, waiting = cluster.group(4, transport=transport)
    client = cluster.worker("client")
    client.do(lambda: rpc.connect() and None)
    assert creator.do(make_an_actor) == hung.pid
    waiting.start(rpc.rpc_sync, "w1", stall)
    wait_for("stalled")
    hung.stop()

    spare.do(rpc.evict, "w1")
    assert creator.do(members) == spare.do(members) == ["w0", "w2", "w3"]
    error = waiting.error()
    assert (type(error), error.worker, error.cause) == (rpc.WorkerLostError, "w1", "it was evicted by w2")
    assert creator.do(ask_the_actor) == spare.pid
    until(lambda: client.do(members) == ["w0", "w2", "w3"], "the client to be told")

    hung.resume()
    for other in ("w0", "w2", "w3"):
        with pytest.raises(rpc.WorkerLostError):
            hung.do(rpc.rpc_sync, other, abs, (1,))
    shut_down(creator, spare, waiting)


@pytest.mark.parametrize("size", [None, 3], ids=["dynamic", "fixed"])
def test_a_client_can_evict_and_the_worker_can_rejoin(cluster, size):
    workers = cluster.group(3, dynamic=size is None)
    client = cluster.worker("client")
    client.do(lambda: rpc.connect() and None)
    client.do(rpc.evict, 1)
    client.do(rpc.evict, "w1")
    assert workers[0].do(members) == workers[2].do(members) == client.do(members) == ["w0", "w2"]
    workers[1].do(rpc.shutdown, graceful=False)
    workers[1].do(init, 1, size)
    client.do(rpc.wait_for_workers, 3)
    assert client.do(rpc.rpc_sync, "w1", os.getpid) == workers[1].pid
    shut_down(*workers)


def test_a_worker_that_was_evicted_takes_in_no_client(cluster):
    evicted, evictor, _ = cluster.group(3)
    evictor.do(rpc.evict, "w0")
    assert "w0 has been evicted from its group by w1" in until(evicted.output)
    client = cluster.worker("client")
    client.do(lambda: rpc.connect() and None)
    assert client.do(members) == ["w1", "w2"]


def test_a_client_can_evict_the_worker_that_a_shutdown_waits_for(cluster):
    waiting, hung = cluster.group(2)
    client = cluster.worker("client")
    client.do(lambda: rpc.connect() and None)
    waiting.do(lambda: rpc.rpc_async("w1", stall) and None)
    wait_for("stalled")
    waiting.start(rpc.shutdown)
    hung.start(rpc.shutdown)
    until(lambda: isinstance(client.start(rpc.rpc_sync, "w0", abs, (1,)) or client.error(), rpc.WorkerLostError))
    client.do(rpc.evict, "w1")
    waiting.result()


def test_a_second_hung_worker_does_not_keep_the_first_from_being_evicted(cluster):
    evictor, first, second = cluster.group(3)
    first.stop()
    second.stop()
    evictor.do(rpc.evict, "w1")
    second.resume()
    until(lambda: second.do(members) == ["w0", "w2"], "the word to reach the worker that has woken")
    shut_down(evictor, second)


def test_only_another_worker_of_the_group_can_be_evicted(caller):
    for worker, complaint in [("w0", "cannot evict itself"), ("w7", "no worker of this group")]:
        with pytest.raises(RuntimeError, match=complaint):
            caller.do(rpc.evict, worker)
