"""When calls run, and how long a caller waits for them."""

import ctypes
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import rpc

import farcall
from harness import DEADLINE, MIB, peek, ping, post, shut_down, stall, until, wait_for

POOL_SIZE = 16
events = []
pool_is_full = threading.Event()


def note_start_and_end(number, _payload):
    events.append(number)
    time.sleep(0.3 if number == 0 else 0.002)  # a window in which a later call could overtake
    events.append(number)


def test_one_worker_thread_runs_large_and_small_calls_singly_and_in_order(cluster, transport):
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=1)

    @caller.do
    def _():
        big, small = torch.ones(4_000_000), torch.ones(1)
        torch.futures.wait_all(
            [rpc.rpc_async("w1", note_start_and_end, (n, small if n % 4 else big)) for n in range(40)]
        )

    assert callee.do(noted) == [n for n in range(40) for _ in range(2)]
    shut_down(caller, callee)


def noted():
    return events


def thread_after(seconds):
    time.sleep(seconds)
    return threading.get_native_id()


def test_one_worker_thread_is_the_same_thread_for_all_calls_that_do_not_nest(cluster, transport):
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=1)

    @caller.do
    def _():
        threads = set()
        # The pauses let calls find the pool polling, standing by and asleep.
        for pause, work, burst in itertools.product([0, 0.0005, 0.02] * 3, [0, 0.002], [1, 8]):
            time.sleep(pause)
            threads.add(rpc.remote("w1", thread_after, (work,)).to_here())
            threads.update(torch.futures.wait_all([rpc.rpc_async("w1", thread_after, (work,)) for _ in range(burst)]))
        assert len(threads) == 1

    shut_down(caller, callee)


def bounce(left):
    if left == 0:
        return 0
    return 1 + rpc.rpc_sync(1 - rpc.get_worker_info().id, bounce, (left - 1,))


@pytest.mark.parametrize("depth", [10, 40])
def test_a_chain_of_nested_calls_can_be_deeper_than_the_pool(cluster, transport, depth):
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=POOL_SIZE)
    assert caller.do(rpc.rpc_sync, "w1", bounce, (depth,)) == depth
    shut_down(caller, callee)


def ask_back_once_all_have_started(crowd):
    events.append(None)
    if len(events) >= crowd:
        pool_is_full.set()
    pool_is_full.wait()
    return rpc.rpc_sync("w0", abs, (-1,))


@pytest.mark.parametrize("count", [8, 40])
def test_more_calls_can_wait_on_nested_calls_than_there_are_threads(cluster, transport, count):
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=POOL_SIZE)

    @caller.do
    def _():
        futures = [rpc.rpc_async("w1", ask_back_once_all_have_started, (min(count, POOL_SIZE),)) for _ in range(count)]
        assert sum(future.wait() for future in futures) == count

    shut_down(caller, callee)


def test_small_calls_and_a_large_one_share_a_link_intact(caller):
    @caller.do
    def _():
        big = torch.ones(128 * MIB)
        with ThreadPoolExecutor() as threads:
            transfer = threads.submit(rpc.rpc_sync, "w1", len, (big,))
            while not transfer.done():
                ping("w1")
        assert transfer.result() == len(big)


def seconds_until_it_raises(call):
    began = time.monotonic()
    with pytest.raises(RuntimeError):
        call()
    return time.monotonic() - began


WAITS = {
    "rpc_sync": lambda: rpc.rpc_sync("w1", stall, timeout=0.5),
    "to_here": lambda: rpc.remote("w1", stall).to_here(timeout=0.5),
    "remote": lambda: rpc.remote("w1", stall, timeout=0.5).to_here(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_timeout_bounds_the_wait_on_every_path(cluster, transport, wait):
    caller, callee = cluster.group(2, transport=transport)
    caller.start(seconds_until_it_raises, wait)
    assert caller.result(timeout=10) > 0.4
    post("resume")
    shut_down(caller, callee)


@pytest.mark.slow
def test_calls_to_a_stopped_worker_time_out_and_work_again_when_it_resumes(cluster, transport):
    caller, callee = cluster.group(2, transport=transport)
    for elements in (1, 16 * MIB):
        callee.stop()
        caller.start(seconds_until_it_raises, lambda elements=elements: ping("w1", elements=elements, timeout=2))
        assert caller.result(timeout=10) > 1.9
        callee.resume()
        caller.do(ping, "w1", 10)


MOST_PARKED = 1024
gates = []


def open_a_gate():
    gates.append(farcall.rpc.Future())


def park():
    gates[0].wait()


@pytest.mark.slow
def test_calls_past_the_cap_on_parked_threads_fail_clearly_and_the_rest_go_on(cluster):
    caller, callee = cluster.group(2, rpc_timeout=0)
    callee.do(open_a_gate)

    def flood():
        futures = [rpc.rpc_async("w1", park) for _ in range(MOST_PARKED + 100)]
        with pytest.raises(RuntimeError, match=str(MOST_PARKED)):
            next(farcall.rpc.as_completed(futures)).wait()
        post("refused")
        torch.futures.wait_all(futures[:MOST_PARKED])
        ping("w1")

    caller.start(flood)
    until(lambda: caller.done() or peek("refused") is not None, "a call to be refused", timeout=60)
    callee.do(release_the_gate)
    caller.result()


def release_the_gate():
    gates[0].set_result(None)


def test_a_caller_waits_within_its_timeout_once_its_queue_is_full(cluster, transport, monkeypatch):
    monkeypatch.setenv("FARCALL_QUEUE_LIMIT", str(8 * MIB))
    caller, callee = cluster.group(2, transport=transport, num_worker_threads=1)

    @caller.do
    def _():
        futures, payload = [rpc.rpc_async("w1", stall)], torch.ones(MIB, dtype=torch.uint8)
        wait_for("stalled")
        with pytest.raises(RuntimeError, match="timeout"):
            for _ in range(100):
                futures.append(rpc.rpc_async("w1", len, (payload,), timeout=2))
        assert len(futures) > 8
        post("resume")
        ping("w1")

    shut_down(caller, callee)
    until(lambda: "FARCALL_QUEUE_LIMIT" in caller.output())


def openmp_threads():
    """What OpenMP would use on this thread. `torch.get_num_threads` would set it up."""
    return ctypes.CDLL("libgomp.so.1").omp_get_max_threads()


def count_with_others(barrier):
    barrier.local_value().wait(DEADLINE)
    return openmp_threads()


async def count_on_the_loop():
    return openmp_threads()


def test_set_num_threads_governs_functions_and_callbacks_on_every_thread(cluster):
    caller, _ = cluster.group(2)

    @caller.do
    def _():
        barrier = rpc.remote("w1", threading.Barrier, (4,))
        for count in (3, 2):
            rpc.rpc_sync("w1", torch.set_num_threads, (count,))
            assert rpc.wait_all([rpc.rpc_async("w1", count_with_others, (barrier,)) for _ in range(4)]) == [count] * 4
            assert rpc.rpc_sync("w1", count_on_the_loop) == count
            torch.set_num_threads(count)
            future = rpc.Future()
            counted = future.then(lambda _: openmp_threads())
            future.set_result(None)
            assert counted.wait() == count
