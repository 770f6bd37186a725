"""A worker that is drained, or that one of its own functions ends."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from farcall import rpc
from harness import DEADLINE, echo, init, post, shut_down, stall, status, until, wait_for
from harness.paths import PROGRAMS

RUNS = []  # on a worker


@pytest.fixture(params=[False, True], ids=["fixed", "dynamic"])
def dynamic(request):
    return request.param


def run(number):
    RUNS.append(number)


def runs():
    return sorted(RUNS)


def is_refused(function, *args):
    with pytest.raises(rpc.WorkerLostError) as raised:
        function(*args)
    return raised.value.refused


def has_left():
    try:
        rpc.get_rpc_timeout()
    except rpc.RpcError:
        return True
    return False


def test_leave_finishes_running_calls_and_refuses_the_others(cluster, transport, dynamic):
    caller, server = cluster.group(2, dynamic=dynamic, transport=transport, num_worker_threads=1)

    @caller.start
    def _():
        running, queued = rpc.rpc_async("w1", stall, (7,)), rpc.rpc_async("w1", run, (1,))
        assert is_refused(queued.wait)
        assert is_refused(rpc.rpc_sync, "w1", run, (2,))
        post("resume")
        assert running.wait() == 7

    wait_for("stalled")
    until(lambda: server.do(status)["queued"])
    server.do(rpc.leave)
    caller.result()
    assert caller.do(is_refused, rpc.rpc_sync, "w1", run, (3,))
    assert server.do(runs) == []
    shut_down(caller)


def test_a_call_that_outlasts_the_timeout_of_leave_is_not_said_to_be_refused(cluster, transport):
    caller, server = cluster.group(2, transport=transport)
    caller.start(is_refused, rpc.rpc_sync, "w1", stall)
    wait_for("stalled")
    with pytest.raises(rpc.CallTimeoutError):
        server.do(rpc.leave, 0.05)
    assert caller.result() is False
    assert server.do(has_left)


def call_until_refused(function):
    """The numbers whose calls were answered."""

    def call(first):
        answered = []
        for number in range(first, 1 << 40, 8):
            try:
                rpc.rpc_sync("w1", function, (number,))
            except rpc.WorkerLostError as error:
                if not error.refused:
                    raise
                return answered
            answered.append(number)

    with ThreadPoolExecutor(8) as pool:
        return sorted(number for answered in pool.map(call, range(8)) for number in answered)


def run_and_call_back(number):
    run(rpc.rpc_sync("w0", echo, (number,)))


async def run_later(number):
    run(await rpc.rpc_async("w0", echo, (number,)))


@pytest.mark.parametrize("function", [run, run_and_call_back, run_later])
@pytest.mark.parametrize("go", [rpc.leave, rpc.shutdown])
@pytest.mark.slow
def test_under_load_a_dynamic_worker_goes_and_each_call_runs_once_or_is_refused(cluster, transport, function, go):
    caller, server = cluster.group(2, dynamic=True, transport=transport)
    caller.start(call_until_refused, function)
    until(lambda: len(server.do(runs)) > 100)
    server.do(go)
    assert caller.result() == server.do(runs)


def test_a_refusal_that_is_passed_on_is_none_of_the_outer_call(cluster):
    caller, _, leaver = cluster.group(3)
    leaver.do(rpc.leave)

    @caller.do
    def _():
        assert is_refused(rpc.rpc_sync, "w2", abs, (1,))
        assert not is_refused(rpc.rpc_sync, "w1", rpc.rpc_sync, ("w2", abs, (1,)))
        assert not is_refused(rpc.remote("w1", rpc.rpc_sync, ("w2", abs, (1,))).to_here)
        assert not is_refused(rpc.rpc_async("w1", abs, (1,)).then(lambda _: rpc.rpc_sync("w2", abs, (1,))).wait)


class CallsWhenUnpickled:
    def __reduce__(self):
        return rpc.rpc_sync, ("w2", abs, (1,))


def raise_in_a_group():
    try:
        rpc.rpc_sync("w2", abs, (1,))
    except rpc.WorkerLostError as error:
        raise ExceptionGroup("of one", [error]) from None


def test_nor_is_one_that_comes_of_its_result_or_in_a_group(cluster):
    caller, _, leaver = cluster.group(3)
    leaver.do(rpc.leave)

    @caller.do
    def _():
        assert not is_refused(rpc.rpc_sync, "w1", CallsWhenUnpickled)
        with pytest.raises(ExceptionGroup) as raised:
            rpc.rpc_sync("w1", raise_in_a_group)
        assert [member.refused for member in raised.value.exceptions] == [False]


def call_back(count):
    for number in range(count):
        yield rpc.rpc_sync("w0", echo, (number,))
        post("streaming")


def read_until_lost(count):
    def read(_):
        with pytest.raises(rpc.WorkerLostError):
            any(sum(rpc.rpc_stream("w1", call_back, (count,))) for _ in itertools.count())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, range(8)))


def test_a_dynamic_shutdown_ends_under_a_load_of_streams_that_make_calls(cluster):
    reader, writer = cluster.group(2, dynamic=True)
    reader.start(read_until_lost, 1)
    wait_for("streaming")
    writer.do(rpc.shutdown)
    reader.result()


def test_leave_closes_endless_streams_that_make_calls(cluster):
    # With no limit to the whole, the streams get half of the timeout of calls.
    reader, writer = cluster.group(2, rpc_timeout=4)
    reader.start(read_until_lost, 1 << 60)
    wait_for("streaming")
    writer.do(rpc.leave, 0)
    reader.result()


def go(way):
    {"leave": rpc.leave, "shutdown": rpc.shutdown, "stop": lambda: rpc.shutdown(graceful=False)}[way]()
    return "goodbye"


async def go_later(way):
    return go(way)


@pytest.mark.parametrize("function", [go, go_later])
@pytest.mark.parametrize("way", ["leave", "shutdown", "stop"])
def test_a_function_that_ends_its_own_worker_still_answers(cluster, dynamic, function, way):
    caller, server = cluster.group(2, dynamic=dynamic, num_worker_threads=1)
    assert caller.do(rpc.rpc_sync, "w1", function, (way,)) == "goodbye"
    shut_down(caller)
    until(lambda: server.do(has_left))


@pytest.mark.parametrize("through", ["w1", "w0"])
def test_a_worker_can_be_told_to_leave_by_a_call_of_its_own(cluster, through):
    _, server = cluster.group(2)
    call = ("w1", go, ("leave",))
    assert server.do(rpc.rpc_sync, *(call if through == "w1" else ("w0", rpc.rpc_sync, call))) == "goodbye"
    until(lambda: server.do(has_left))


def test_a_worker_that_its_function_has_ended_can_join_again_at_once(cluster):
    caller, server = cluster.group(2, dynamic=True)
    server.start(lambda: (wait_for("gone"), init(1, None)))
    caller.do(rpc.rpc_sync, "w1", lambda: (rpc.shutdown(), post("gone")))
    server.result()
    assert server.do(rpc.rpc_sync, "w0", abs, (-1,)) == 1


@pytest.mark.slow
def test_a_process_outlives_the_answer_of_the_function_that_has_ended_it(cluster):
    (caller,) = cluster.group(1, dynamic=True)
    server = cluster.launch(sys.executable, PROGRAMS / "ended_by_a_call.py")
    caller.do(rpc.wait_for_workers, ["server"], DEADLINE)
    assert caller.do(rpc.rpc_sync, "server", "quit") == "goodbye"
    assert server.wait(DEADLINE) == 0
