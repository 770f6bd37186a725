"""How an actor begins and ends, and what a handle is."""

import asyncio
import copy
import functools
import gc
import pickle
import sys

import pytest
from specimens import (
    AsyncLog,
    Log,
    Mortal,
    forget,
    has_begun,
    keep,
    kept,
    marked,
    occupy,
    release,
    set_default_timeout,
    thread_names,
    until_nothing_is_left,
    until_queued,
)

from farcall import autograd, rpc
from harness import echo, peek, post, shut_down, status, until, wait_for


def test_bad_arguments_are_refused_at_once(user):
    @user.do
    def _():
        for error, text, to, cls, options in [
            (ValueError, "concurrency must be at least 1", "w1", Log, {"concurrency": 0}),
            (TypeError, "concurrency must be an int", "w1", Log, {"concurrency": 1.5}),
            (ValueError, "restarts must be at least 0", "w1", Log, {"restarts": -1}),
            (ValueError, "from 1 to 255 bytes", "w1", Log, {"name": ""}),
            (TypeError, "must be a string", "w1", Log, {"name": 1}),
            (TypeError, "must be a class", "w1", Log(), {}),
            (ValueError, "worker", [], Log, {}),
            (RuntimeError, "nobody", "nobody", Log, {}),
        ]:
            with pytest.raises(error, match=text):
                rpc.actor(to, cls, **options)


def test_a_handle_travels_and_stays_equal_to_itself(user):
    @user.do
    def _():
        for to, restarts in [(1, 0), (rpc.get_worker_info("w1"), 0), (("w1", "w2"), 1)]:
            handle = rpc.actor(to, Log, ("first",), restarts=restarts)
            assert handle.owner() == rpc.get_worker_info("w1")
            assert repr(handle) == "ActorRef(Log, owner=w1)"
            assert rpc.rpc_sync("w2", lambda handle=handle: handle.rpc_sync().add("second")) == 2
            arrivals = [rpc.rpc_sync(worker, echo, (handle,)) for worker in range(3)]
            arrivals += [rpc.share([handle]).to_here()[0], copy.copy(handle), copy.deepcopy([handle])[0]]
            assert set(arrivals) == {handle}
            assert handle != rpc.actor(to, Log)
            with pytest.raises(rpc.RpcError, match="can only travel in a call"):
                pickle.dumps(handle)


def test_a_method_that_is_called_on_the_handle_itself_names_the_way_to_call_it(user):
    @user.do
    def _():
        with pytest.raises(AttributeError, match=r"handle\.rpc_sync\(\)\.read\(\.\.\.\)"):
            rpc.actor("w1", Log, restarts=sys.maxsize).read()


def test_a_methods_error_leaves_the_actor_as_it_was(user):
    @user.do
    def _():
        handle = rpc.actor("w1", Log, (1,))
        with pytest.raises(ZeroDivisionError):
            handle.rpc_sync().run(divmod, 1, 0)
        with pytest.raises(AttributeError, match="missing"):
            handle.rpc_sync().missing()
        assert handle.rpc_sync().read() == [1]


class Unhurried(Log):
    def __init__(self):
        super().__init__(self.hold("constructor"))


def test_calls_wait_for_a_constructor_that_outlasts_the_default_timeout(cluster):
    workers = cluster.group(2, rpc_timeout=20)

    @workers[0].do
    def _():
        set_default_timeout(0.05)
        handle = rpc.actor("w1", Unhurried)
        wait_for("constructor began")
        with pytest.raises(rpc.CallTimeoutError):
            handle.rpc_sync().add("too early")
        set_default_timeout(20)
        future = handle.rpc_async().read()
        rpc.rpc_sync("w1", release, ("constructor",))
        assert future.wait() == ["constructor"]

    shut_down(*workers)


class Broken(Log):
    def __init__(self):
        raise KeyError("no such checkpoint")


class AsyncBroken(AsyncLog):
    def __init__(self):
        self.task = asyncio.create_task(self.hold("orphan"))
        raise KeyError("no such checkpoint")


def test_the_constructors_exception_reaches_every_use(trio):
    @trio[0].do
    def _():
        def check(handle):
            for use in (
                lambda: handle.rpc_sync().read(),
                lambda: handle.rpc_async().read().wait(),
                lambda: handle.remote().read().to_here(),
                lambda: next(handle.rpc_stream().count(1)),
                lambda: rpc.rpc_sync("w2", lambda: rpc.lookup("broken").rpc_sync().read()),
            ):
                with pytest.raises(KeyError, match="no such checkpoint"):
                    use()
            handle.stop()

        for cls, own_thread in [(Broken, False), (Broken, True), (AsyncBroken, False)]:
            check(rpc.actor("w1", cls, name="broken", own_thread=own_thread))
        assert not has_begun("orphan")

    trio[0].do(gc.collect)  # A caught exception keeps the frames that have the handles.
    until_nothing_is_left(*trio)


class Batcher:
    def __init__(self, key):
        self.requests = asyncio.Queue()
        self.task = asyncio.get_running_loop().create_task(self.serve(key))
        self.is_complete = True

    async def serve(self, key):
        assert self.is_complete
        post(f"{key} began")
        try:
            while True:
                number, answer = await self.requests.get()
                answer.set_result(await rpc.rpc_async("w2", abs, (number,)))
        finally:
            post(f"{key} cancelled")

    async def submit(self, number):
        answer = asyncio.get_running_loop().create_future()
        self.requests.put_nowait((number, answer))
        return await answer


def test_a_constructors_tasks_run_until_the_actor_ends(user):
    @user.do
    def _():
        stopped = rpc.actor("w1", Batcher, ("stopped",), concurrency=4)
        with autograd.context():
            dropped = rpc.actor("w1", functools.partial(Batcher, "dropped"), own_thread=True)
        for handle in (stopped, dropped):
            assert rpc.wait_all([handle.rpc_async().submit(-number) for number in range(9)]) == list(range(9))
        stopped.stop()
        wait_for("stopped cancelled")
        assert peek("dropped cancelled") is None
        del handle, dropped
        wait_for("dropped cancelled")


class Timed:
    def __init__(self):
        loop = asyncio.get_running_loop()
        self.rung = asyncio.Event()
        loop.call_later(0, self.rung.set)
        self.both = asyncio.gather(asyncio.sleep(0, 1), marked("go"))
        self.asked = rpc.rpc_sync("w1", asyncio.sleep, (0, "the loop is free"))

    async def outcome(self):
        await self.rung.wait()
        return await self.both, self.asked


def test_a_constructor_may_use_the_event_loop_and_does_not_block_it(user):
    post("go")
    assert user.do(lambda: rpc.actor("w1", Timed).rpc_sync().outcome()) == ([1, None], "the loop is free")


@pytest.mark.parametrize("options", [{}, {"own_thread": True}, {"restarts": 1}], ids=str)
def test_an_unnamed_actor_lives_while_a_handle_does(trio, options):
    @trio[0].do
    def _():
        rpc.rpc_sync("w2", keep, (rpc.actor("w1", Mortal, ("freed",), **options),))

    assert trio[2].do(lambda: kept().rpc_sync().add(1)) == 1
    assert peek("freed") is None
    trio[2].do(forget)
    was_on_its_thread = wait_for("freed")
    if options.get("own_thread"):
        assert was_on_its_thread == "True"
    until_nothing_is_left(*trio)


def test_calls_outlive_the_last_handle(trio):
    @trio[0].do
    def _():
        for restarts in (0, 1):
            handle, key = rpc.actor("w1", Log, restarts=restarts), str(restarts)
            held, added, stream = occupy(handle, key), handle.rpc_async().add(1), handle.rpc_stream().count(500)
            del handle
            release(key)
            assert (held.wait(), added.wait(), list(stream)) == (key, 1, list(range(500)))

    until_nothing_is_left(*trio)


def test_stop_lets_running_methods_finish_and_fails_the_rest(trio):
    @trio[0].do
    def _():
        for number, options in enumerate([{}, {"own_thread": True}, {"restarts": 1, "name": "log"}]):
            key = str(number)
            handle = rpc.actor("w1", Mortal, (f"{key} freed",), **options)
            stream = handle.rpc_stream().count(10**9)
            assert next(stream) == 0
            held, waiting = occupy(handle, key), handle.rpc_async().add("never")
            rpc.rpc_sync("w1", abs, (1,))
            rpc.rpc_sync("w2", rpc.ActorRef.stop, (handle,))
            for use in (waiting.wait, handle.rpc_sync().read):
                with pytest.raises(rpc.RpcError, match=r"Mortal\)? has been stopped"):
                    use()
            assert peek(f"{key} freed") is None
            release(key)
            assert held.wait() == key
            with pytest.raises(rpc.RpcError, match="has been stopped"):
                list(stream)
            wait_for(f"{key} freed")
            handle.stop()

    trio[0].do(gc.collect)  # A caught exception keeps the frames that have the handles.
    until_nothing_is_left(*trio)


def test_an_actor_may_stop_itself_or_be_stopped_before_it_is_made(user):
    @user.do
    def _():
        handle = rpc.actor("w1", Log, name="log")
        assert handle.rpc_sync().run(rpc.ActorRef.stop, handle) is None
        handle = rpc.actor("w1", Unhurried, name="log")
        future = handle.rpc_async().read()
        until_queued("w1", 1)
        handle.stop()
        with pytest.raises(rpc.RpcError, match="has been stopped"):
            future.wait()
        release("constructor")


def test_shutdown_waits_for_queued_calls_but_not_for_idle_actors(cluster):
    workers = user, owner = cluster.group(2)

    @user.do
    def _():
        keep(rpc.actor(["w1", "w0"], Mortal, ("idle",), name="idle", restarts=1, own_thread=True), "idle")
        keep(rpc.actor("w1", Batcher, ("task",)), "with a task")
        keep(busy := rpc.actor("w1", Log))
        keep([occupy(busy), busy.rpc_async().add(1)], "futures")

    # A task that is cancelled before its first step never hears of it.
    wait_for("task began")
    for worker in workers:
        worker.start(rpc.shutdown)
    release()
    for worker in workers:
        worker.result()
    assert user.do(lambda: [future.wait() for future in kept("futures")]) == ["hold", 1]
    assert wait_for("idle") == "True"
    wait_for("task cancelled")
    until(lambda: "farcall-actor" not in owner.do(thread_names))
    with pytest.raises(rpc.RpcError, match="shut down"):
        user.do(lambda: kept().rpc_sync().read())
    assert (user.output(), owner.output()) == ("", "")


def define_in_main():
    source = "class Local:\n  def twice(self, x): return Result(2 * x)\nclass Result(int): pass"
    exec(source, vars(sys.modules["__main__"]))


def test_a_class_of_main_that_only_the_creator_has_is_made_and_made_again(cluster):
    user, first, _ = cluster.group(3)
    user.do(define_in_main)
    user.do(lambda: keep(rpc.actor(["w1", "w2"], sys.modules["__main__"].Local, restarts=1)))
    assert user.do(lambda: int(kept().rpc_sync().twice(2))) == 4
    first.kill()
    user.do(until, lambda: kept().owner().name == "w2")
    assert user.do(lambda: int(kept().rpc_sync().twice(3))) == 6


@pytest.mark.slow
@pytest.mark.parametrize("are_named", [False, True])
def test_ten_thousand_actors_add_no_thread(cluster, are_named):
    workers = user, owner = cluster.group(2, num_worker_threads=4)
    before, memory = len(owner.do(thread_names)), owner.rss()

    @user.do
    def _():
        keep([rpc.actor("w1", Log, name=f"log {number}" if are_named else None) for number in range(10_000)])
        assert rpc.wait_all([handle.rpc_async().add(1) for handle in kept()]) == [1] * 10_000

    assert owner.do(status)["actors_owned"] == 10_000
    threads = len(owner.do(thread_names))
    print(f"threads: {before} to {threads}; {(owner.rss() - memory) // 10_000} bytes an actor")
    assert threads <= before + 4
    if are_named:
        user.do(lambda: [handle.stop() for handle in kept()])
    user.do(forget)
    until_nothing_is_left(*workers)
    shut_down(*workers)
