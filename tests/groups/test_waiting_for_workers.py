"""`rpc.wait_for_workers`."""

import signal
import sys
import threading

import pytest

from farcall import rpc
from harness import init, post, status, until, wait_for


def wait_and_list(wanted):
    post("waiting")
    rpc.wait_for_workers(wanted, timeout=0)
    return [info.name for info in rpc.get_worker_infos()]


@pytest.mark.parametrize("wanted", [3, ["w1", "w2"]], ids=["count", "names"])
def test_it_returns_once_the_workers_have_joined(cluster, wanted):
    [waiter] = cluster.group(1, dynamic=True)
    waiter.start(wait_and_list, wanted)
    wait_for("waiting")
    cluster.worker().do(init, 1, None)
    assert not waiter.done()
    cluster.worker().do(init, 2, None)
    assert waiter.result() == ["w0", "w1", "w2"]


def test_a_member_counts_itself_and_the_error_says_who_is_missing(cluster):
    waiter, _ = cluster.group(2, rpc_timeout=0.05)
    for present in (0, 2, [], "w1", ["w0", "w1"]):
        waiter.do(rpc.wait_for_workers, present)
    with pytest.raises(rpc.CallTimeoutError, match=r"waited 0.05 s for 1 more of 3 workers to join. Live: w0, w1"):
        waiter.do(rpc.wait_for_workers, 3)
    with pytest.raises(rpc.CallTimeoutError, match=r"waited 0.01 s for w2, w3 to join. Live: w0, w1"):
        waiter.do(rpc.wait_for_workers, ["w3", "w1", "w2"], 0.01)


def test_a_dead_worker_that_was_never_called_does_not_count_and_its_successor_does(cluster):
    _, waiter, victim = cluster.group(3)
    victim.kill()
    with pytest.raises(rpc.CallTimeoutError, match="for w2 to join"):
        waiter.do(rpc.wait_for_workers, ["w2"], 0.01)
    waiter.start(wait_and_list, 3)
    cluster.worker().do(init, 2, 3)
    assert waiter.result() == ["w0", "w1", "w2"]


def test_a_function_that_waits_gives_up_its_place(cluster):
    caller, _ = cluster.group(2, dynamic=True, num_worker_threads=1)

    @caller.do
    def _():
        waiting = rpc.rpc_async("w1", wait_and_list, (3,))
        wait_for("waiting")
        assert rpc.rpc_sync("w1", status)["unanswered"] == 2
        assert not waiting.done()


def is_main_thread_waiting():
    frame = sys._current_frames()[threading.main_thread().ident]
    return frame.f_code is rpc.wait_for_workers.__code__ and "missing" in frame.f_locals


def wait_until_interrupted_by(interrupt):
    threading.Thread(target=lambda: until(is_main_thread_waiting) and interrupt()).start()
    rpc.wait_for_workers(2, timeout=0)


def test_ctrl_c_ends_the_wait(cluster):
    [waiter] = cluster.group(1)
    waiter.start(wait_until_interrupted_by, lambda: post("waiting"))
    wait_for("waiting")
    waiter.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in str(waiter.error())


def test_so_does_a_shutdown(cluster):
    [waiter] = cluster.group(1)
    with pytest.raises(rpc.RpcError, match="shut down during a wait for 1 more of 2 workers"):
        waiter.do(wait_until_interrupted_by, lambda: rpc.shutdown(graceful=False))


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ((1.5,), TypeError, "names_or_count must be"),
        (([1],), TypeError, "name must be a string"),
        ((-1,), ValueError, "count of workers must not be negative"),
        ((1, None), TypeError, "0 for no limit"),
        ((1, -2), ValueError, "timeout must not be negative"),
        ((1,), rpc.RpcError, "not been initialized"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, text):
    with pytest.raises(kind, match=text):
        rpc.wait_for_workers(*arguments)
