"""Remote references to values that are unfinished, or whose holder dies."""

import asyncio
import os
import pickle
import threading
import weakref

import pytest
from torch.distributed import rpc

import farcall
from harness import echo, init, post, shut_down, stall, until

held = []
blobs = weakref.WeakSet()


class Unfinished:
    def __init__(self):
        stall()

    def answer(self):
        return 42


def ask(reference):
    return reference.to_here().answer()


USES = {
    "passed on": lambda reference: rpc.rpc_async("w2", ask, (reference,)).wait,
    "rpc_async proxy": lambda reference: reference.rpc_async().answer().wait,
    "remote proxy": lambda reference: reference.remote().answer().to_here,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_reference_can_be_used_and_dropped_before_its_value_exists(cluster, transport, use):
    workers = cluster.group(3, transport=transport)

    @workers[0].do
    def _():
        finish = use(rpc.remote("w1", Unfinished))
        post("resume")
        assert finish() == 42

    shut_down(*workers)


class Blob:
    def __init__(self):
        self.data = b"x" * 10_000_000
        blobs.add(self)


def hold_blobs(count):
    held.extend(rpc.remote("w0", Blob) for _ in range(count))


def drop_blobs():
    held.clear()


def live_blobs():
    return len(blobs)


@pytest.mark.parametrize("release", [lambda w: w.do(drop_blobs), lambda w: w.kill()], ids=["dropped", "killed"])
def test_values_are_freed_once_their_holder_lets_go(cluster, transport, release):
    owner, holder = cluster.group(2, transport=transport)
    holder.do(hold_blobs, 20)
    until(lambda: owner.do(live_blobs) == 20, "the values to be made")
    release(holder)
    until(lambda: owner.do(live_blobs) == 0, "the values to be freed", timeout=10)


def wait_until_freed(owner):
    until(lambda: owner.do(live_blobs) == 0, "the values to be freed", timeout=10)


def hand_on(reference, route):
    if route:
        rpc.rpc_async(route[0], hand_on, (reference, route[1:]))
    else:
        held.append(reference)


def held_sizes():
    return [len(reference.to_here().data) for reference in held]


def count_held():
    return len(held)


def test_a_forwarded_reference_keeps_its_value_after_all_earlier_holders_are_gone(cluster, transport):
    owner, creator, middle, last = cluster.group(4, transport=transport)
    creator.do(lambda: hand_on(rpc.remote("w0", Blob), ["w2", "w1", "w2", "w3"]))
    until(lambda: last.do(count_held), "the reference to arrive")
    creator.kill()
    middle.kill()
    until(lambda: len(owner.do(farcall.rpc.get_worker_infos)) == 2, "the deaths to be seen")
    assert last.do(held_sizes) == [10_000_000]
    last.do(drop_blobs)
    wait_until_freed(owner)


def test_a_reference_inside_another_value_lives_as_long_as_that(cluster, transport):
    owner, _, holder = cluster.group(3, transport=transport)
    holder.do(lambda: hand_on(rpc.remote("w1", echo, ([rpc.remote("w0", Blob)],)), []))
    assert holder.do(lambda: len(first_held().to_here()[0].to_here().data)) == 10_000_000
    holder.do(drop_blobs)
    wait_until_freed(owner)


def first_held():
    return held[0]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def blob():
    reference = rpc.remote("w0", Blob)
    reference.rpc_sync().__sizeof__()
    return reference


FAILED_MESSAGES = {
    "request not pickled": lambda: rpc.rpc_sync("w2", echo, ([blob(), threading.Lock()],)),
    "request not unpickled": lambda: rpc.rpc_sync("w2", echo, ([blob(), Unloadable(), blob()],)),
    "reply not pickled": lambda: rpc.rpc_sync("w2", lambda: [blob(), threading.Lock()]),
    "reply not unpickled": lambda: rpc.rpc_async("w2", lambda: [blob(), Unloadable(), blob()]).wait(),
    "reply too late": lambda: rpc.rpc_sync("w2", stall, (blob(),), timeout=0.2),
}


@pytest.mark.parametrize("send", FAILED_MESSAGES.values(), ids=FAILED_MESSAGES)
def test_a_reference_in_a_message_that_fails_is_not_leaked(cluster, send):
    owner, sender, _ = cluster.group(3)
    with pytest.raises(Exception, match=r"cannot pickle|not a number|timeout"):
        sender.do(send)
    post("resume")
    wait_until_freed(owner)


def check_that_every_use_raises(kind, cause):
    reference = held[0]
    for use in (
        reference.to_here,
        lambda: reference.rpc_sync().copy(),
        lambda: reference.rpc_async().copy().wait(),
        lambda: reference.remote().copy().to_here(),
        lambda: rpc.rpc_sync(rpc.get_worker_info(), rpc.PyRRef.to_here, (reference,)),
    ):
        with pytest.raises(kind, match=cause):
            use()


def hold_a_list():
    held.append(rpc.remote("w1", list))
    held[0].to_here()


def test_a_reference_from_an_earlier_group_says_so(cluster):
    workers = cluster.group(2)
    workers[0].do(hold_a_list)
    shut_down(*workers)
    workers[0].do(check_that_every_use_raises, RuntimeError, r"shut (it )?down")
    for rank, worker in enumerate(workers):
        worker.start(init, rank, 2)
    for worker in workers:
        worker.result()
    workers[0].do(check_that_every_use_raises, RuntimeError, "group that this worker has shut down")


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_a_reference_fails_once_its_owner_has_died_and_after_that_restarts(cluster, dynamic):
    holder, owner = cluster.group(2, dynamic=dynamic)
    holder.do(hold_a_list)
    owner.kill()
    holder.do(check_that_every_use_raises, farcall.rpc.WorkerLostError, "w1")
    successor = cluster.worker("w1")
    successor.do(init, 1, None if dynamic else 2)
    assert holder.do(rpc.rpc_sync, "w1", os.getpid) == successor.pid
    holder.do(check_that_every_use_raises, farcall.rpc.WorkerLostError, "w1")


def test_a_reference_knows_its_owner_and_travels_only_in_calls(caller):
    @caller.do
    def _():
        value = []
        own, other = rpc.RRef(value), rpc.remote("w1", list)
        assert rpc.rpc_sync("w1", echo, (own,)).local_value() is value
        assert other.to_here() == []
        assert (other.owner().id, other.owner_name(), other.is_owner()) == (1, "w1", False)
        assert other.confirmed_by_owner()
        with pytest.raises(RuntimeError, match="non-owner"):
            other.local_value()
        with pytest.raises(RuntimeError, match="only travel in a call"):
            pickle.dumps(other)
        with pytest.raises(AttributeError):
            other.rpc_sync().missing()
        with pytest.raises(AttributeError):
            other.remote().missing()


async def fetch(reference):
    return await reference


released = asyncio.Event()


async def make_once_released():
    await released.wait()
    return Blob.__new__(Blob)


async def release_and_compare(reference):
    waiting = asyncio.ensure_future(reference)
    asyncio.get_running_loop().call_soon(released.set)
    return await waiting is reference.local_value()


def test_the_owner_awaits_the_value_itself_and_leaves_the_loop_free_to_make_it(caller):
    assert caller.do(lambda: rpc.rpc_sync("w1", release_and_compare, (rpc.remote("w1", make_once_released),)))


@pytest.mark.parametrize("owner", ["w0", "w1"])
def test_awaiting_a_reference_gives_its_value_or_its_error_and_can_be_given_up(caller, owner):
    @caller.do
    def _():
        with pytest.raises(ZeroDivisionError):
            asyncio.run(fetch(rpc.remote(owner, divmod, (1, 0))))
        with pytest.raises(RuntimeError, match=r"RPC ran for more than|RRef creation"):
            asyncio.run(fetch(rpc.remote(owner, stall, timeout=0.02)))
        reference = rpc.remote(owner, stall, ([5],))
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(reference, 0.01))
        rpc._set_rpc_timeout(0.02)
        with pytest.raises(RuntimeError, match="RPC ran for more than"):
            asyncio.run(fetch(reference))
        rpc._set_rpc_timeout(20)
        post("resume")
        assert asyncio.run(fetch(reference)) == [5]
