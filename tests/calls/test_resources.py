"""What a worker costs: CPU when idle, and memory, threads and descriptors under load."""

import mmap
import time
from statistics import median

import pytest
import torch
from torch.distributed import rpc

from harness import MIB, echo, ping, until
from harness.build import IS_FREE_THREADED

# Mapped before any fork, so the test can read it while the callee is swamped.
served = memoryview(mmap.mmap(-1, 8)).cast("q")
futures = []


def cpu_seconds(worker):
    times = worker.process.cpu_times()
    return times.user + times.system


@pytest.mark.slow
def test_idle_workers_use_at_most_one_percent_of_a_core(cluster, transport):
    workers, window = cluster.group(2, transport=transport), 4
    workers[0].do(ping, "w1", 100)
    before = [cpu_seconds(worker) for worker in workers]
    time.sleep(window)
    for worker, earlier in zip(workers, before, strict=True):
        assert (cpu_seconds(worker) - earlier) / window <= 0.01


def serve_slowly(_payload):
    time.sleep(0.05)
    served[0] += 1


def flood(seconds):
    payload, end = torch.ones(2048), time.monotonic() + seconds
    while len(futures) < 200_000 and time.monotonic() < end:
        futures.append(rpc.rpc_async("w1", serve_slowly, (payload,), timeout=0))


@pytest.mark.slow
def test_a_flooded_callee_keeps_serving_in_bounded_memory(cluster, transport):
    caller, callee = cluster.group(2, transport=transport)
    before = callee.rss()
    caller.start(flood, 15)

    def watch(seconds, ended=lambda: False):
        end = time.monotonic() + seconds
        while time.monotonic() < end and not ended():
            assert callee.rss() - before < 256 * MIB
            time.sleep(0.05)

    watch(15, caller.done)
    watch(2)  # a backlog can still move to the callee after the last call is issued
    if caller.done():  # the caller may be made to wait, but not to fail
        caller.result()
    so_far = served[0]
    until(lambda: served[0] > so_far, "the callee to serve another call")


def churn(rounds):
    payload = torch.ones(256)
    for _ in range(rounds):
        torch.futures.wait_all([rpc.rpc_async("w1", echo, (payload,)) for _ in range(100)])
        references = [rpc.remote("w1", echo, (payload,)) for _ in range(20)]
        assert all(torch.equal(reference.to_here(), payload) for reference in references)


def private_bytes_and_descriptors(worker):
    memory = worker.process.memory_info()  # a ring's pages raise RSS as they are first touched, and are no leak
    # Nor is the heap that free-threaded Python gives each thread. One of the pool's takes 0.8 MiB.
    heaps = worker.process.num_threads() * MIB if IS_FREE_THREADED else 0
    return memory.rss - memory.shared - heaps, worker.process.num_fds()


@pytest.mark.slow
def test_calls_and_references_leak_neither_memory_nor_descriptors(cluster, transport):
    workers = cluster.group(2, transport=transport)
    workers[0].do(churn, 10)
    before = [private_bytes_and_descriptors(worker) for worker in workers]
    for _ in range(5):
        workers[0].do(churn, 100)
    for worker, (old_bytes, old_descriptors) in zip(workers, before, strict=True):
        new_bytes, new_descriptors = private_bytes_and_descriptors(worker)
        assert new_bytes - old_bytes < 5 * MIB
        assert new_descriptors <= old_descriptors


def call_everyone(size):
    assert torch.futures.wait_all([rpc.rpc_async(rank, echo, (rank,)) for rank in range(size)]) == list(range(size))


def test_each_of_24_workers_stays_small_when_all_call_all(cluster, transport):
    workers = cluster.group(24, transport=transport)
    for worker in workers:
        worker.start(call_everyone, len(workers))
    for worker in workers:
        worker.result()
    assert median(worker.process.num_threads() for worker in workers) <= 24
    assert median(worker.process.num_fds() for worker in workers) <= 300
    assert median(worker.process.memory_full_info().uss for worker in workers) <= 100 * MIB
