"""Finding an actor by its name, and keeping names unique."""

import gc

import pytest
from specimens import Log, Mortal, has_lost, keep, kept, kill, set_default_timeout, until_nothing_is_left

from farcall import rpc
from harness import init, peek, ping, shut_down, wait_for


def make(to, name, *entries, **options):
    rpc.actor(to, Log, entries, name=name, **options)


def read(name):
    return rpc.lookup(name).rpc_sync().read()


def test_a_named_actor_lives_without_handles_until_it_is_stopped(trio):
    trio[0].do(lambda: rpc.actor("w1", Mortal, ("freed",), name="log").rpc_sync().add(1))
    assert [worker.do(read, "log") for worker in trio] == [[1]] * 3
    assert peek("freed") is None
    trio[2].do(lambda: rpc.lookup("log").stop())
    wait_for("freed")
    until_nothing_is_left(*trio)


def test_lookup_waits_for_the_name_and_says_which_one_is_missing(trio):
    trio[2].start(read, "late")
    with pytest.raises(rpc.CallTimeoutError, match='"late": no live actor has that name'):
        trio[0].do(rpc.lookup, "late", 0.05)
    assert not trio[2].done()
    trio[0].do(make, "w1", "late", "found")
    assert trio[2].result() == ["found"]


def test_a_taken_name_is_refused_and_no_constructor_runs(trio):
    trio[0].do(make, "w1", "log", "first")
    for worker in trio:
        for to in ("w1", "w2"):
            with pytest.raises(rpc.RpcError, match='"log" is already taken'):
                worker.do(rpc.actor, to, Mortal, ("second",), name="log", restarts=1)
        assert worker.do(read, "log") == ["first"]
        worker.do(ping, "w1")
    trio[0].do(lambda: rpc.lookup("log").stop())
    for worker in trio:
        worker.do(gc.collect)
    until_nothing_is_left(*trio)
    assert peek("second") is None


def test_a_name_is_free_once_stop_returns(user):
    @user.do
    def _():
        for number in range(60):
            handle = rpc.actor(number % 3, Log, (number,), name="log", restarts=number % 2)
            assert rpc.rpc_sync("w2", read, ("log",)) == [number]
            rpc.rpc_sync(number // 20, rpc.ActorRef.stop, (handle,))


def claim_all(names):
    won = []
    for name in names:
        try:
            rpc.actor(rpc.get_worker_info(), Log, name=name)
            won.append(name)
        except rpc.RpcError as error:
            assert "already taken" in str(error)
    return won


def test_of_workers_that_race_for_a_name_exactly_one_gets_it(trio):
    names = [f"name {number:03}" for number in range(200)]
    for worker in trio:
        worker.start(claim_all, names)
    assert sorted(name for worker in trio for name in worker.result()) == names


def test_names_need_neither_rank_zero_nor_its_store(cluster, transport):
    first, second, third = cluster.group(3, transport=transport)
    first.do(make, "w1", "before", 1, restarts=1)
    first.kill()
    third.do(make, "w1", "after", 2)
    assert [worker.do(read, name) for worker in (second, third) for name in ("before", "after")] == [[1], [2]] * 2
    with pytest.raises(rpc.RpcError, match="already taken"):
        third.do(make, "w2", "before")
    third.do(lambda: rpc.lookup("before").stop())
    third.do(make, "w2", "before")


def test_a_name_dies_with_its_owner(cluster):
    user, owner, other = cluster.group(3)
    user.do(lambda: keep(rpc.actor("w1", Log, name="log")))
    kill(owner, user)
    with pytest.raises(rpc.WorkerLostError, match="w1"):
        user.do(lambda: kept().rpc_sync().read())
    other.do(make, "w2", "log", "second")
    user.do(lambda: kept().stop())
    assert user.do(read, "log") == ["second"]


def test_a_newcomer_finds_names_and_cannot_take_them(cluster):
    workers = cluster.group(2, dynamic=True)
    workers[0].do(make, "w1", "log", "old")
    newcomer = cluster.worker("w2")
    newcomer.do(init, 2, None)
    with pytest.raises(rpc.RpcError, match="already taken"):
        newcomer.do(make, "w2", "log")
    assert newcomer.do(read, "log") == ["old"]


def test_a_name_waits_for_a_member_that_hangs_and_is_not_kept_after_a_timeout(cluster):
    workers = user, _, hung = cluster.group(3)
    assert not user.do(has_lost, "w1")
    hung.stop()
    user.do(set_default_timeout, 0.1)
    with pytest.raises(rpc.CallTimeoutError, match="every member to grant the name"):
        user.do(make, "w1", "log", "first")
    user.do(set_default_timeout, 20)
    assert user.do(lambda: rpc.actor("w1", Log).rpc_sync().add("unnamed")) == 1
    hung.resume()
    user.do(gc.collect)
    until_nothing_is_left(*workers)
    user.do(make, "w1", "log", "second")
    assert hung.do(read, "log") == ["second"]
    shut_down(*workers)
