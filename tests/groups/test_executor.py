"""`rpc.Executor`: where tasks run, what a lost worker costs, and the contract of `concurrent.futures`."""

import asyncio
import concurrent.futures
import os
import sys
import threading
import weakref

import pytest
import torch

import farcall
from farcall import rpc
from harness import DEADLINE, echo, init, peek, post, shut_down, stall, status, until, wait_for

# What a test's submitter keeps from one command to the next.
kept = {}


def whoami(*_):
    return rpc.get_worker_info().name


def hold(key):
    """A task that says where it runs, and lasts until it is told to end."""
    post(key, whoami())
    wait_for(f"end {key}")
    return whoami()


def die_noting_it():
    post(f"ran on {whoami()}")
    os._exit(1)


def submit_to_new_executor(*tasks, **options):
    kept["pool"] = rpc.Executor(**options)
    kept["futures"] = [kept["pool"].submit(*task) for task in tasks]


def call_kept_executor(method, *args):
    getattr(kept["pool"], method)(*args)


def outcomes():
    return [future.exception(DEADLINE) or future.result() for future in kept["futures"]]


def test_tasks_give_results_and_exceptions_through_the_standard_futures(caller):
    async def double(number):
        return 2 * number

    @caller.do
    def _():
        with rpc.Executor() as pool:
            assert isinstance(pool, concurrent.futures.Executor)
            added = pool.submit(torch.add, torch.ones(2), other=1)
            assert type(added) is concurrent.futures.Future
            assert added.result().tolist() == [2, 2]
            assert pool.submit(dict, fn=1, self=2, timeout=3).result() == {"fn": 1, "self": 2, "timeout": 3}
            assert pool.submit(double, 4).result() == 8
            assert list(pool.map(pow, range(50), [2] * 50)) == [number**2 for number in range(50)]
            with pytest.raises(ZeroDivisionError, match="On w1"):
                pool.submit(divmod, 1, 0).result()
            futures = [pool.submit(abs, -number) for number in range(5)]
            assert {future.result() for future in concurrent.futures.as_completed(futures)} == set(range(5))

            async def through_a_loop():
                return await asyncio.get_running_loop().run_in_executor(pool, whoami)

            assert asyncio.run(through_a_loop()) == "w1"


def test_a_slow_task_holds_up_none_while_another_worker_is_free(cluster):
    submitter, *_ = cluster.group(3)

    @submitter.do
    def _():
        with rpc.Executor() as pool:
            slow = pool.submit(hold, "slow")
            others = set(pool.map(whoami, range(20)))
            post("end slow")
        assert sorted([*others, slow.result()]) == ["w1", "w2"]


def test_a_worker_has_a_place_for_each_time_that_it_is_named(cluster):
    submitter, *_ = cluster.group(3)

    @submitter.do
    def _():
        with rpc.Executor(["w2", 2, rpc.get_worker_info("w0")]) as pool:
            futures = [pool.submit(hold, key) for key in "abcd"]
            assert sorted(wait_for(key) for key in "abc") == ["w0", "w2", "w2"]
            assert futures[3].cancel()
            for key in "abc":
                post(f"end {key}")


def test_a_newcomer_takes_a_task_that_was_waiting(cluster):
    submitter, _ = cluster.group(2, dynamic=True)
    submitter.do(submit_to_new_executor, (hold, "first"), (hold, "second"))
    assert wait_for("first") == "w1"
    cluster.worker().do(init, 2, None)
    assert wait_for("second") == "w2"


def test_with_no_live_worker_tasks_wait_for_one(cluster):
    [submitter] = cluster.group(1, dynamic=True, rpc_timeout=0)
    submitter.do(submit_to_new_executor, (whoami,), workers=["w1"])
    cluster.worker().do(init, 2, None)
    cluster.worker().do(init, 1, None)
    assert submitter.do(outcomes) == ["w1"]


@pytest.mark.parametrize(("workers", "awaited"), [(None, "another Python worker"), (["w7", 8], "w7 or rank 8")])
def test_with_no_live_worker_tasks_fail_after_the_rpc_timeout(cluster, workers, awaited):
    [submitter] = cluster.group(1, rpc_timeout=0.1)
    submitter.do(submit_to_new_executor, (whoami,), (whoami,), workers=workers)
    errors = submitter.do(outcomes)
    assert [type(error) for error in errors] == [rpc.CallTimeoutError] * 2
    assert f"0.1 s (rpc_timeout) for {awaited} to join" in str(errors[0])


def test_neither_a_running_task_nor_one_behind_it_has_a_timeout(cluster):
    submitter, _ = cluster.group(2, rpc_timeout=0.2)
    submitter.do(submit_to_new_executor, (hold, "long"), (whoami,))
    wait_for("long")
    with pytest.raises(rpc.CallTimeoutError):
        submitter.do(rpc.rpc_sync, "w1", stall)
    # By now an executor's own wait for a worker has run out too.
    assert submitter.do(lambda: type(rpc.Executor(["w7"]).submit(whoami).exception())) is rpc.CallTimeoutError
    post("end long")
    assert submitter.do(outcomes) == ["w1", "w1"]


@pytest.mark.parametrize("retries", [0, 2])
def test_a_task_whose_worker_is_lost_is_repeated_at_most_retries_times(cluster, retries):
    submitter, *workers = cluster.group(5)
    submitter.do(submit_to_new_executor, (die_noting_it,), retries=retries)
    [error] = submitter.do(outcomes)
    assert isinstance(error, rpc.WorkerLostError)
    used = [worker.name for worker in workers if peek(f"ran on {worker.name}") is not None]
    assert (len(used), error.worker) == (retries + 1, used[-1])


def test_a_death_costs_only_the_task_that_ran_there(cluster):
    submitter, first, _ = cluster.group(3)
    submitter.do(submit_to_new_executor, (hold, "a"), (hold, "b"), (whoami,), (whoami,))
    assert (wait_for("a"), wait_for("b")) == ("w1", "w2")
    first.kill()
    post("end b")
    lost, *rest = submitter.do(outcomes)
    assert (lost.worker, rest) == ("w1", ["w2"] * 3)


def test_a_repeated_task_can_go_to_its_workers_successor(cluster):
    submitter, worker = cluster.group(2)
    submitter.do(submit_to_new_executor, (hold, "task"), retries=1)
    wait_for("task")
    worker.kill()
    post("end task")
    cluster.worker().do(init, 1, 2)
    assert submitter.do(outcomes) == ["w1"]


@pytest.mark.parametrize("about", ["w2", "w1"], ids=["a third worker", "its own worker"])
def test_a_task_that_raises_worker_lost_error_is_not_repeated(cluster, about):
    def fail():
        post("runs", (peek("runs") or "") + "x")
        if about == "w1":
            raise rpc.WorkerLostError("w1", "made up")
        rpc.rpc_sync("w2", os._exit, (1,))

    submitter, *_ = cluster.group(3)
    submitter.do(submit_to_new_executor, (fail,), workers=["w1"], retries=3)
    [error] = submitter.do(outcomes)
    assert (error.worker, peek("runs")) == (about, "x")


def start_stalling(worker):
    rpc.rpc_async(worker, stall)


def refuses_calls(worker):
    try:
        rpc.rpc_sync(worker, whoami)
    except rpc.WorkerLostError:
        return True
    return False


def test_a_worker_that_is_leaving_costs_no_task(cluster):
    submitter, leaving, _ = cluster.group(3, dynamic=True)
    submitter.do(start_stalling, "w1")
    wait_for("stalled")
    leaving.start(rpc.shutdown)
    until(lambda: submitter.do(refuses_calls, "w1"))
    submitter.do(submit_to_new_executor, *[(whoami,)] * 10)
    assert submitter.do(outcomes) == ["w2"] * 10
    assert not leaving.done()


def test_what_will_not_pickle_fails_only_its_own_future(caller):
    caller.do(lambda: submit_to_new_executor((echo, 1), (echo, threading.Lock()), (threading.Lock,), (echo, 2)))
    first, argument, result, last = caller.do(outcomes)
    assert (first, type(argument), type(result), last) == (1, TypeError, TypeError, 2)


def test_a_waiting_task_can_be_cancelled_and_a_running_one_cannot(caller):
    @caller.do
    def _():
        with rpc.Executor() as pool:
            running, waiting, last = pool.submit(stall, 1), pool.submit(post, "ran"), pool.submit(echo, 3)
            wait_for("stalled")
            assert (running.running(), running.cancel(), waiting.cancel()) == (True, False, True)
            assert concurrent.futures.wait([running, waiting], timeout=0).done == {waiting}
            post("resume")
        assert (running.result(0), last.result(0), peek("ran")) == (1, 3, None)


def test_a_map_that_times_out_cancels_the_rest(caller):
    @caller.do
    def _():
        with rpc.Executor() as pool:
            results = pool.map(hold, "ab", timeout=0.01)
            with pytest.raises(TimeoutError):
                next(results)
            post("end a")
        assert (peek("a"), peek("b")) == ("w1", None)


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown_takes_no_more_tasks_and_may_cancel_those_that_wait(caller, cancel_futures):
    @caller.do
    def _():
        pool, called_back = rpc.Executor(), []
        futures = [pool.submit(stall), pool.submit(whoami)]
        for future in futures:
            future.add_done_callback(called_back.append)
        pool.shutdown(wait=False, cancel_futures=cancel_futures)
        with pytest.raises(RuntimeError, match="executor has been shut down"):
            pool.submit(whoami)
        post("resume")
        pool.shutdown()
        assert set(called_back) == concurrent.futures.wait(futures, timeout=0).done == set(futures)
        assert [future.cancelled() for future in futures] == [False, cancel_futures]


def test_a_callback_can_use_its_executor_but_not_wait_for_its_end(caller):
    @caller.do
    def _():
        def callback(_):
            post("second", pool.submit(whoami).result())
            try:
                pool.shutdown()
            except RuntimeError as error:
                post("refused", str(error))

        with rpc.Executor() as pool:
            pool.submit(stall).add_done_callback(callback)
            post("resume")
            assert wait_for("second") == "w1"
            assert "cannot wait for its own executor" in wait_for("refused")


def test_a_task_belongs_to_no_autograd_context(caller):
    @caller.do
    def _():
        with rpc.Executor() as pool, farcall.autograd.context():
            assert pool.submit(status).result()["contexts"] == 0
            assert rpc.rpc_sync("w1", status)["contexts"] == 1


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_a_graceful_end_of_the_group_finishes_the_tasks(cluster, dynamic):
    submitter, worker = cluster.group(2, dynamic=dynamic)
    submitter.do(submit_to_new_executor, *[(echo, number) for number in range(200)])
    shut_down(*([submitter] if dynamic else [submitter, worker]))
    assert submitter.do(outcomes) == list(range(200))


@pytest.mark.parametrize("workers", [None, ["w7"]], ids=["running and queued", "waiting for a worker"])
def test_an_abrupt_end_of_the_group_fails_the_tasks(cluster, workers):
    submitter, _ = cluster.group(2, rpc_timeout=0)
    submitter.do(submit_to_new_executor, (stall,), (stall,), workers=workers, retries=1)
    submitter.do(rpc.shutdown, graceful=False)
    assert [type(error) for error in submitter.do(outcomes)] == [rpc.RpcError] * 2
    with pytest.raises(rpc.RpcError, match="RPC has been shut down"):
        submitter.do(call_kept_executor, "submit", whoami)
    submitter.do(call_kept_executor, "shutdown")


def test_executors_and_arguments_are_freed_whether_or_not_they_were_shut_down(caller):
    @caller.do
    def _():
        watched, futures = [], []
        for number in range(20):
            pool, argument = rpc.Executor(), torch.ones(1)
            pool.submit(whoami, argument).result()
            watched += [weakref.ref(pool), weakref.ref(argument)]
            if number % 2:
                pool.shutdown()
        with rpc.Executor() as pool:
            argument = torch.ones(1)
            futures += [pool.submit(whoami, argument), pool.submit(divmod, argument)]
            watched.append(weakref.ref(argument))
        del argument
        until(lambda: all(thread.name != "farcall-executor" for thread in threading.enumerate()))
        until(lambda: all(reference() is None for reference in watched))


@pytest.mark.slow
def test_a_program_does_not_exit_before_its_tasks_have_ended(cluster):
    program = """if True:
        from farcall import rpc
        import threading
        rpc.init_rpc("alone", backend=rpc.BackendType.LOCAL)
        pool = rpc.Executor(["alone"])
        pool.submit(lambda: threading.main_thread().join())
        pool.submit(print, "the last task ran")
    """
    assert "the last task ran" in cluster.run(sys.executable, "-c", program)


def test_bad_arguments_are_named(cluster):
    with pytest.raises(rpc.RpcError, match="not been initialized"):
        rpc.Executor()
    [worker] = cluster.group(1)
    for arguments, kind, text in [
        ((4,), TypeError, "workers must be a list"),
        (("w1",), TypeError, "workers must be a list"),
        (([],), ValueError, "workers is empty"),
        (([1.5],), TypeError, "workers holds 1.5"),
        (([-1],), ValueError, "rank -1 is not valid"),
        ((None, -1), ValueError, "retries must be at least 0"),
        ((None, "3"), TypeError, "retries must be an int"),
    ]:
        with pytest.raises(kind, match=text):
            worker.do(rpc.Executor, *arguments)
