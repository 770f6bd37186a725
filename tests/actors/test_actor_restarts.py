"""What becomes of an actor and its calls when its owner or its creator is lost."""

import gc

import pytest
import torch
from specimens import (
    Log,
    Mortal,
    forget,
    has_lost,
    here,
    keep,
    kept,
    kill,
    occupy,
    release,
    thread_names,
    until_nothing_is_left,
    until_queued,
)

from farcall import autograd, rpc
from harness import MIB, init, peek, post, shut_down, status, until, wait_for


def make(to, cls=Log, *args, **options):
    keep(rpc.actor(to, cls, args, **options))
    return where()


def where():
    return kept().rpc_sync().where()


def give_to(worker):
    rpc.rpc_sync(worker, keep, (kept(),))


def come_back(cluster, rank, size=None):
    worker = cluster.worker(f"w{rank}")
    worker.do(init, rank, size)
    return worker


@pytest.mark.parametrize("name", [None, "log"])
def test_every_handle_follows_and_calls_that_were_sent_are_not_repeated(cluster, transport, name):
    creator, first, second, holder = cluster.group(4, transport=transport)
    assert creator.do(make, ["w1", "w2"], Log, "argument", restarts=1, name=name) == "w1"
    creator.do(give_to, "w3")

    @holder.do
    def _():
        kept().rpc_sync().add("state")
        stream = kept().rpc_stream().count(10**9)
        next(stream)
        keep([occupy(kept()).wait, kept().rpc_async().add("queued").wait, lambda: list(stream)], "sent")

    first.kill()

    @holder.do
    def _():
        for wait in kept("sent"):
            with pytest.raises(rpc.WorkerLostError, match="w1"):
                wait()
        assert kept().rpc_sync().read() == ["argument"]
        assert kept().owner().name == "w2"

    assert creator.do(where) == "w2"
    if name:
        assert holder.do(lambda: rpc.lookup(name) == kept())
        holder.do(lambda: kept().stop())
    for worker in (creator, holder):
        worker.do(forget)
        worker.do(gc.collect)
    until_nothing_is_left(creator, second, holder)


def test_restarts_run_out(cluster):
    creator, first, second, holder = cluster.group(4)
    creator.do(make, ["w1", "w2", "w3"], restarts=1, name="log")
    creator.do(give_to, "w3")
    kill(first, creator)
    assert creator.do(where) == "w2"
    kill(second, creator, holder)
    for worker in (creator, holder):
        with pytest.raises(rpc.WorkerLostError):
            worker.do(where)
    assert holder.do(make, "w3", name="log") == "w3"


def test_the_first_live_candidate_gets_the_actor(cluster):
    creator, first, _ = cluster.group(3)
    kill(first, creator)
    assert creator.do(make, ["w1", "w2", "w0"]) == "w2"
    with pytest.raises(rpc.WorkerLostError, match="w1"):
        creator.do(make, "w1")


def test_later_calls_wait_in_order_for_a_worker_that_comes_back(cluster):
    creator, owner, holder = cluster.group(3, dynamic=True)
    argument = torch.ones(3)
    creator.do(lambda: (make("w1", Log, argument, restarts=2, name="log"), argument.zero_()))
    kill(owner, creator, holder)
    creator.do(give_to, "w2")
    with pytest.raises(rpc.RpcError, match="already taken"):
        holder.do(make, "w2", name="log")

    @holder.do
    def _():
        for proxy in (kept().rpc_sync(0.02), kept().remote(0.02)):
            with pytest.raises(rpc.CallTimeoutError, match="made again"):
                proxy.add("late")
        with pytest.raises(rpc.CallTimeoutError):
            kept().rpc_async(0.02).add("late").wait()
        assert kept().rpc_async().add("cancelled").cancel()
        kept().rpc_stream().add("closed").close()
        entry, futures = torch.zeros(1), []
        for _ in range(50):
            futures.append(kept().rpc_async().add(entry.add_(1)))
        keep((futures, kept().rpc_stream().count(3)), "waiting")

    creator.start(lambda: rpc.lookup("log").remote().where().to_here())
    come_back(cluster, 1)
    assert creator.result() == "w1"

    @holder.do
    def _():
        futures, stream = kept("waiting")
        assert (rpc.wait_all(futures), list(stream)) == (list(range(2, 52)), [0, 1, 2])
        assert [entry.tolist() for entry in kept().rpc_sync().read()] == [[1, 1, 1]] + [[n] for n in range(1, 51)]


def test_a_call_that_has_waited_carries_gradients(cluster):
    creator, owner = cluster.group(2, dynamic=True)
    creator.do(make, "w1", restarts=1)
    kill(owner, creator)

    def train():
        x = torch.ones(2, requires_grad=True)
        with autograd.context() as context:
            future = kept().rpc_async().run(torch.mul, x, 3)
            post("waiting")
            autograd.backward(context, [future.wait().sum()])
            return autograd.get_gradients(context)[x].tolist()

    creator.start(train)
    wait_for("waiting")
    owner = come_back(cluster, 1)
    assert creator.result() == [3, 3]
    until(lambda: owner.do(status)["contexts"] == 0)


def test_the_calls_that_wait_are_bounded_by_the_queue_limit(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_QUEUE_LIMIT", str(MIB))
    creator, owner = cluster.group(2)
    creator.do(make, "w1", restarts=1)
    kill(owner, creator)

    @creator.do
    def _():
        large = kept().rpc_async().add(torch.zeros(MIB))
        with pytest.raises(rpc.CallTimeoutError, match="made again"):
            kept().rpc_async(0.02).add("no room")
        assert large.cancel()
        small = kept().rpc_async().add("room again")
        kept().stop()
        with pytest.raises(rpc.WorkerLostError):
            small.wait()


class StallsOnW2(Log):
    def __init__(self):
        super().__init__()
        if here() == "w2":
            self.hold("constructor")


@pytest.mark.parametrize("name", [None, "log"])
def test_an_owner_may_die_during_a_restart(cluster, name):
    creator, first, second, _ = cluster.group(4)
    creator.do(make, ["w1", "w2", "w3"], StallsOnW2, restarts=2, name=name)
    first.kill()
    wait_for("constructor began")
    kill(second, creator)
    assert creator.do(where) == "w3"


def test_calls_go_on_waiting_if_the_next_owner_dies_before_it_has_the_actor(cluster):
    creator, first, second, _ = cluster.group(4)
    creator.do(make, ["w1", "w2", "w3"], restarts=2)
    assert not creator.do(has_lost, "w2")
    second.stop()
    kill(first, creator)
    creator.do(lambda: keep(kept().rpc_async().where(), "future"))
    second.kill()
    assert creator.do(lambda: kept("future").wait()) == "w3"


def test_an_owner_that_leaves_gracefully_is_replaced(cluster):
    creator, first, second = cluster.group(3, dynamic=True)
    creator.do(make, ["w1", "w2"], restarts=1, name="log")
    first.do(rpc.shutdown)
    creator.do(until, lambda: kept().owner().name == "w2")
    assert second.do(lambda: rpc.lookup("log").rpc_sync().where()) == "w2"


@pytest.mark.parametrize("name", [None, "log"])
@pytest.mark.parametrize("end", ["dies", "leaves"])
def test_without_its_creator_an_actor_lives_on_but_is_not_restarted(cluster, name, end):
    holder, owner, creator, other = cluster.group(4, dynamic=True)
    creator.do(make, ["w1", "w3"], restarts=3, name=name)
    creator.do(give_to, "w0")
    if end == "leaves":
        creator.do(rpc.shutdown)
    creator.kill()
    holder.do(give_to, "w3")
    assert (holder.do(where), other.do(where)) == ("w1", "w1")
    if name:
        assert other.do(lambda: rpc.lookup(name).rpc_sync().where()) == "w1"
    kill(owner, holder)
    with pytest.raises(rpc.WorkerLostError):
        holder.do(where)


def test_calls_that_wait_fail_when_the_creator_dies(cluster):
    holder, owner, creator = cluster.group(3)
    creator.do(make, "w1", restarts=1)
    creator.do(give_to, "w0")
    kill(owner, holder)
    holder.do(lambda: keep(kept().rpc_async(0).where(), "future"))
    creator.kill()
    with pytest.raises(rpc.WorkerLostError):
        holder.do(lambda: kept("future").wait())


def test_a_stopped_actor_is_not_made_again(cluster):
    creator, first, second = cluster.group(3)
    creator.do(make, ["w1", "w2"], restarts=1, name="log")
    second.do(lambda: rpc.lookup("log").stop())
    kill(first, creator)
    with pytest.raises(rpc.WorkerLostError):
        creator.do(where)
    assert second.do(status)["actors"] == []


class Dependent(Log):
    def __init__(self, other, weights):
        super().__init__(other.rpc_sync().where(), weights.to_here())


def test_the_arguments_may_hold_references_and_actors_that_restart_too(cluster):
    creator, first, second = cluster.group(3)
    creator.do(lambda: make([1, 2], Dependent, rpc.actor([1, 2], Log, restarts=1), rpc.RRef(7), restarts=1))
    kill(first, creator)
    assert creator.do(lambda: kept().rpc_sync().read()) == ["w2", 7]
    creator.do(forget)
    until_nothing_is_left(creator, second)


def test_a_creator_that_waits_in_shutdown_still_restarts(cluster):
    creator, first, second = cluster.group(3)
    creator.do(make, ["w1", "w2"], restarts=1, name="log")
    creator.start(rpc.shutdown)
    kill(first, second)
    assert second.do(lambda: rpc.lookup("log").rpc_sync().where()) == "w2"


class Placed(Mortal):
    def __init__(self):
        super().__init__(f"freed on {here()}")


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "log"])
def test_an_owner_that_only_the_creator_has_lost_stops_its_instance(cluster, name):
    hosts = cluster.hosts(4)
    creator, first, _, holder = cluster.group(4, hosts=hosts, peer_timeout=2)
    creator.do(make, ["w1", "w2"], Placed, restarts=1, name=name)
    creator.do(give_to, "w3")
    holder.do(lambda: keep([occupy(kept()), kept().rpc_async().add("queued")], "sent"))
    holder.do(until_queued, "w1", 1)
    hosts[1].drop(f"ip saddr {hosts[0].address}")
    with pytest.raises(rpc.WorkerLostError, match="made again elsewhere"):
        holder.do(lambda: kept("sent")[1].wait())
    assert holder.do(where) == "w2"
    release()
    wait_for("freed on w1")
    assert first.do(status)["actors"] == []
    assert creator.do(where) == "w2"
    if name:
        assert first.do(lambda: rpc.lookup(name).rpc_sync().where()) == "w2"


@pytest.mark.slow
def test_across_a_partition_both_instances_run(cluster):
    hosts = cluster.hosts(3)
    creator, first, _ = cluster.group(3, hosts=hosts, peer_timeout=2)
    creator.do(make, ["w1", "w2"], Placed, restarts=1, name="log")
    creator.do(give_to, "w1")
    hosts[1].isolate()
    assert creator.do(has_lost, "w1")
    assert (creator.do(where), first.do(where)) == ("w2", "w1")
    assert peek("freed on w1") is None


@pytest.mark.slow
def test_ten_thousand_actors_restart_without_a_thread_each(cluster):
    creator, first = cluster.group(2, dynamic=True, num_worker_threads=4)
    creator.do(lambda: keep([rpc.actor("w1", Log, restarts=1) for _ in range(10_000)]))
    before = len(creator.do(thread_names))
    kill(first, creator)
    creator.do(lambda: keep([handle.rpc_async().add(1) for handle in kept()], "futures"))
    second = come_back(cluster, 1)
    assert creator.do(lambda: rpc.wait_all(kept("futures"))) == [1] * 10_000
    threads = len(creator.do(thread_names))
    print(f"threads: {before} to {threads}")
    assert threads <= before + 8
    creator.do(forget)
    until_nothing_is_left(creator, second)
    shut_down(creator, second)
