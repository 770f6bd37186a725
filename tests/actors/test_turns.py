"""Which of an actor's calls run, when, and on which thread."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from specimens import AsyncLog, Log, has_begun, keep, kept, marked, occupy, release, until_queued

from farcall import autograd, rpc
from harness import MIB, ping, shut_down, until, wait_for

KINDS = [(Log, False), (Log, True), (AsyncLog, False)]


def test_no_more_methods_run_than_the_concurrency_allows(user):
    @user.do
    def _():
        for cls in (Log, AsyncLog):
            handle = rpc.actor("w1", cls, concurrency=3)
            keys = [f"{cls.__name__} {number}" for number in range(5)]
            futures = [handle.rpc_async().hold(key) for key in keys]
            for key in keys[:3]:
                wait_for(f"{key} began")
            until_queued("w1", 2)
            assert not has_begun(keys[3])
            release(keys[1])
            wait_for(f"{keys[3]} began")
            until_queued("w1", 1)
            assert not has_begun(keys[4])
            for key in keys:
                release(key)
            assert rpc.wait_all(futures) == keys


class Mixed(Log):
    async def add_async(self, entry, ballast=None):
        self.entries.append(entry)


def test_each_threads_calls_run_in_order_whatever_their_size_and_kind(caller):
    @caller.do
    def _():
        def send(handle, thread):
            futures = []
            for number in range(60):
                ballast = torch.zeros(MIB // 2) if number % 20 == 0 else None
                proxy = handle.remote() if number % 7 == 0 else handle.rpc_async()
                futures.append((proxy.add if number % 2 else proxy.add_async)((thread, number), ballast))
            handle.rpc_sync().read()

        for owner, own_thread in [("w1", False), ("w1", True), ("w0", False)]:
            handle = rpc.actor(owner, Mixed, own_thread=own_thread)
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(send, [handle] * 3, range(3)))
            entries = handle.rpc_sync().read()
            for thread in range(3):
                assert [number for sender, number in entries if sender == thread] == list(range(60))


def test_async_methods_with_many_turns_start_in_order(user):
    @user.do
    def _():
        handle = rpc.actor("w1", AsyncLog, concurrency=8)
        assert rpc.wait_all([handle.rpc_async().add(number) for number in range(300)]) == list(range(1, 301))


class Waiter(Log):
    def call_out(self, key):
        return rpc.rpc_sync("w2", Log().hold, (key,))

    @rpc.functions.async_execution
    def promise(self, key):
        return rpc.rpc_async("w2", Log().hold, (key,))

    async def await_call(self, key):
        return await rpc.rpc_async("w2", Log().hold, (key,))


def test_a_method_keeps_its_turn_while_it_waits(user):
    @user.do
    def _():
        handle = rpc.actor("w1", Waiter)
        for method in ("call_out", "promise", "await_call"):
            waiting = getattr(handle.rpc_async(), method)(method)
            wait_for(f"{method} began")
            following = handle.rpc_async().read()
            until_queued("w1", 1)
            release(method)
            assert (waiting.wait(), following.wait()) == (method, [])


def test_queued_calls_hold_no_thread_and_hold_up_nothing_else(cluster):
    workers = cluster.group(2, num_worker_threads=2)

    @workers[0].do
    def _():
        busy, other = rpc.actor("w1", Log), rpc.actor("w1", Log)
        futures = [occupy(busy)] + [busy.rpc_async().add(number) for number in range(500)]
        until_queued("w1", 500)
        assert other.rpc_sync().add("served") == 1
        ping("w1")
        release()
        assert rpc.wait_all(futures)[-1] == 500

    shut_down(*workers)


@pytest.mark.parametrize("owner", ["w0", "w1"])
def test_a_full_window_holds_up_only_its_own_senders(cluster, transport, monkeypatch, owner):
    monkeypatch.setenv("FARCALL_QUEUE_LIMIT", str(MIB))
    workers = cluster.group(2, transport=transport)

    @workers[0].do
    def _():
        busy, other, ballast = rpc.actor(owner, Log), rpc.actor(owner, Log), torch.zeros(MIB // 4)
        held = occupy(busy)
        with ThreadPoolExecutor(1) as thread:
            flood = thread.submit(lambda: [busy.rpc_async().add(number, ballast) for number in range(80)])
            until(lambda: "FARCALL_QUEUE_LIMIT" in workers_log(), "the sender to wait")
            assert other.rpc_sync().add("served", ballast) == 1
            ping(owner, elements=MIB)
            assert not flood.done()
            release()
            assert rpc.wait_all(flood.result()) == list(range(1, 81))
        held.wait()

    shut_down(*workers)


def workers_log():
    with open("/proc/self/fd/2") as log:
        return log.read()


def test_a_call_that_is_cancelled_or_times_out_while_queued_never_starts(user):
    @user.do
    def _():
        for number, (cls, own_thread) in enumerate(KINDS):
            handle, key = rpc.actor("w1", cls, own_thread=own_thread), str(number)
            held = occupy(handle, key)
            cancelled, closed = handle.rpc_async().add("cancelled"), handle.rpc_stream().add("closed")
            late, late_value = handle.rpc_async(0.05).add("late"), handle.remote(0.05).add("late value")
            until_queued("w1", 4)
            assert cancelled.cancel()
            closed.close()
            for wait in (late.wait, late_value.to_here, lambda handle=handle: handle.rpc_sync(0.01).add("blocked")):
                with pytest.raises(rpc.CallTimeoutError):
                    wait()
            rpc.rpc_sync("w1", release, (key,))
            held.wait()
            assert handle.rpc_sync().read() == []


def test_cancelling_an_async_method_frees_its_turn(user):
    @user.do
    def _():
        handle = rpc.actor("w1", AsyncLog)
        assert occupy(handle).cancel()
        assert handle.rpc_sync().add("next") == 1
        release()


class Introspective(Log):
    def call(self, me, method):
        return getattr(me.rpc_sync(), method)()

    async def call_from_loop(self, me):
        return me.rpc_sync().where()

    async def call_from_helper(self, me):
        return await asyncio.to_thread(me.rpc_sync().where)

    def call_while_yielding(self, me):
        yield me.rpc_sync().where()

    async def where_async(self):
        return self.where()

    def post_to(self, me):
        me.rpc_async().add("posted")

    def call_through(self, other, me):
        return other.rpc_sync().run(lambda: me.rpc_sync(0.05).where())


def test_a_blocking_call_to_its_own_actor_raises_if_no_turn_is_free(user):
    @user.do
    def _():
        single, bound = rpc.actor("w1", Introspective), rpc.actor("w1", Introspective, concurrency=2, own_thread=True)
        for attempt in (
            lambda: single.rpc_sync().call(single, "where"),
            lambda: single.rpc_sync().call_from_loop(single),
            lambda: single.rpc_sync().call_from_helper(single),
            lambda: next(single.rpc_stream().call_while_yielding(single)),
            lambda: bound.rpc_sync().call(bound, "where"),
        ):
            with pytest.raises(rpc.RpcError, match="Introspective to its own method where would deadlock"):
                attempt()

        double = rpc.actor("w1", Introspective, concurrency=2)
        assert double.rpc_sync().call(double, "where") == "w1"
        assert bound.rpc_sync().call(bound, "where_async") == "w1"
        single.rpc_sync().post_to(single)
        assert single.rpc_sync().read() == ["posted"]


def test_a_longer_cycle_times_out_and_the_actors_go_on(user):
    @user.do
    def _():
        first, second = rpc.actor("w1", Introspective), rpc.actor("w2", Log)
        with pytest.raises(rpc.CallTimeoutError):
            first.rpc_sync().call_through(second, first)
        assert (first.rpc_sync().where(), second.rpc_sync().where()) == ("w1", "w2")


class Caretaker(Log):
    """Its tasks have no turn, so they may wait for one."""

    def __init__(self, name):
        super().__init__()
        self.name, self.tasks = name, [asyncio.create_task(self.call_later("by the constructor"))]

    async def start_task(self):
        self.tasks.append(asyncio.create_task(self.call_later("by a method")))

    async def call_later(self, entry):
        await marked("hold began")
        await asyncio.to_thread(lambda: rpc.lookup(self.name).rpc_sync().add(entry))


def test_a_task_that_outlives_its_method_may_wait_for_a_turn(user):
    @user.do
    def _():
        handle = rpc.actor("w1", Caretaker, ("caretaker",), name="caretaker")
        handle.rpc_sync().start_task()
        held = occupy(handle)
        until_queued("w1", 2)
        release()
        held.wait()
        assert sorted(handle.rpc_sync().read()) == ["by a method", "by the constructor"]


class Database:
    """sqlite refuses any thread but the one that connected."""

    def __init__(self):
        self.connection, self.local = sqlite3.connect(":memory:"), threading.local()
        self.local.mark = "the constructor's"

    def ask(self, size=0):
        return self.connection.execute("select ?", (self.local.mark,)).fetchone()[0], torch.zeros(size)

    def rows(self, count):
        for _ in range(count):
            yield self.ask()[0]

    async def on_loop(self):
        return hasattr(self.local, "mark")


def test_an_own_thread_runs_the_constructor_and_every_plain_method(user):
    @user.do
    def _():
        handle = rpc.actor("w1", Database, own_thread=True, concurrency=4)
        answers = [*rpc.wait_all([handle.rpc_async().ask() for _ in range(50)]), handle.remote().ask().to_here()]
        assert {mark for mark, _ in answers} == {"the constructor's"}
        assert list(handle.rpc_stream().rows(1500)) == ["the constructor's"] * 1500
        assert handle.rpc_sync().on_loop() is False


class Slow(Log):
    def items(self, key):
        yield self.hold(key)

    async def async_items(self, key):
        yield await AsyncLog.hold(self, key)


def test_a_generator_holds_a_turn_only_while_it_makes_an_item(user):
    @user.do
    def _():
        for cls, own_thread in [*KINDS, (AsyncLog, True)]:
            handle = rpc.actor("w1", cls, own_thread=own_thread)
            with handle.rpc_stream().count(10**9) as endless, handle.rpc_stream().count(10**9) as another:
                for number in range(200):
                    assert (next(endless), next(another)) == (number, number)
                    assert handle.rpc_sync().add(number) == number + 1

        for method, own_thread in [("items", False), ("items", True), ("async_items", False), ("async_items", True)]:
            handle, key = rpc.actor("w1", Slow, own_thread=own_thread), f"{method} {own_thread}"
            stream = getattr(handle.rpc_stream(), method)(key)
            wait_for(f"{key} began")
            following = handle.rpc_async().read()
            until_queued("w1", 1)
            release(key)
            assert (list(stream), following.wait()) == ([key], [])


class Scale:
    def __init__(self):
        self.weight = torch.tensor([3.0], requires_grad=True)

    def forward(self, x):
        return x * self.weight

    async def forward_async(self, x):
        return x * self.weight

    def forward_twice(self, x):
        yield x * self.weight
        yield x * self.weight

    def gradient(self, context):
        return autograd.get_gradients(context)[self.weight].item()


def test_methods_carry_gradients(user):
    @user.do
    def _():
        for options in ({}, {"own_thread": True}, {"restarts": 1}):
            handle, x = rpc.actor("w1", Scale, **options), torch.tensor([2.0], requires_grad=True)
            with autograd.context() as context:
                outputs = [
                    handle.rpc_sync().forward(x),
                    handle.rpc_async().forward_async(x).wait(),
                    handle.remote().forward(x).to_here(),
                    *handle.rpc_stream().forward_twice(x),
                ]
                autograd.backward(context, [sum(outputs).sum()])
                assert (autograd.get_gradients(context)[x].item(), handle.rpc_sync().gradient(context)) == (15, 10)


class Archive(Database):
    def __init__(self):
        super().__init__()
        self.served = []

    def hold(self, key):
        return Log().hold(key)

    def fetch(self, number):
        self.served.append(number)
        return self.ask(2 * MIB)[1]

    def history(self):
        return self.served


def test_a_caller_that_reads_no_replies_takes_no_turn_and_keeps_its_order_and_the_thread(cluster, monkeypatch):
    monkeypatch.setenv("FARCALL_QUEUE_LIMIT", str(MIB))
    workers = user, _, stalled = cluster.group(3, rpc_timeout=20)
    user.do(lambda: keep(rpc.actor("w1", Archive, name="archive", own_thread=True)))

    @stalled.do
    def _():
        handle = rpc.lookup("archive")
        keep([occupy(handle)] + [handle.rpc_async().fetch(number) for number in range(6)])
        until_queued("w1", 6)

    stalled.stop()
    release()
    assert user.do(lambda: kept().rpc_sync().history()) == [0]
    stalled.resume()
    assert stalled.do(lambda: len(rpc.wait_all(kept()))) == 7
    assert user.do(lambda: kept().rpc_sync().history()) == list(range(6))
    shut_down(*workers)
